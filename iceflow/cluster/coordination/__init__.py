"""What only the coordinator does: it places instances, and serves requests to rescale an actor or drain a node."""
