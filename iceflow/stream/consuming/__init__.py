"""The reading side of a stream.

`LogReader` fetches a producer's log in order, and `Inlet` adds the objects that its manifests list. `Observer` uses an
inlet for each instance of an actor, to read that actor's output from outside the flow.
"""
