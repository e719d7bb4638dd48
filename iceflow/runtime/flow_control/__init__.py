"""Backpressure: how much may be buffered between instances, and how much one turn should take."""
