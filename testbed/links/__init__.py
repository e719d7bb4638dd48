"""The emulated links: their description and shortest paths, a model of one link, and the process that applies it."""
