"""The open time windows of an instance's keys, with an accumulator for each.

`base` says what all kinds can do. `fixed` windows are stored window by window, since all keys share their bounds.
`sessions` and `sliding` windows are stored key by key, and for `gather` their `values` are kept apart.
"""
