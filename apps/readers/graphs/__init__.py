"""The parts of the `Edges` source: plain edge lists, their headers and clean lines, declared formats, and weights."""
