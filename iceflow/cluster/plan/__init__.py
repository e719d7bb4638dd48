"""The plan that assigns instances to nodes: its format, the first placement, and how a node keeps track of it."""
