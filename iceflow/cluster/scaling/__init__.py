"""Automatic scaling: `load` measures an actor, `policy` chooses its instance count, and `autoscaler` acts on it."""
