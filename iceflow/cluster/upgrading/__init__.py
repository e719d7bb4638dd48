"""Changing the flow of a run, and keeping its state.

A change that keeps the graph's shape takes effect on each node when that starts. A change to the shape needs a stop.
Each node that is then started with the new flow only proposes it. When all that hold state agree, the coordinator
proposes one plan with the next *edition* of the graph, whose choice is the moment of the upgrade. Until then no store
has changed, and from then on every node completes the change by itself, whenever it is killed.

    starting    deciding whether a node may start with its flow
    editions    making the plan of the next edition, and entering it
    programs    fitting a compiled flow to the run that it continues
    stores      taking an instance's store into a new edition
"""
