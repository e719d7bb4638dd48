"""The parts of the `Edges` source: plain edge lists, their headers, declared formats, and weights."""
