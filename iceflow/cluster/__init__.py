"""The shared flowgraph: membership, grants and placement."""
