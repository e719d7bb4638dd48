"""The way of a batch out of an instance: through its fused steps and combiners to the router. Start with `fusion`.

A step may make far more than a turn has room for. `expansion` takes its results a piece at a time, `expander` stops
when the turn is full, and `postponed` keeps what is left for later turns.
`short_cut` takes batches round a simple loop in memory.
"""
