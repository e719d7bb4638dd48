"""What each step of the API adds to the graph. Most functions take a `FlowPoint`, and return that of the result.

Steps without a name are numbered by one counter, and edges by their order. Stored state refers to both. So changing
the order in which a function here adds actors, fused steps or edges stops existing runs from resuming.
"""
