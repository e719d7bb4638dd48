"""The document that all nodes of a run share, how it is replicated, and what each node stores about itself."""
