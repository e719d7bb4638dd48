"""The life of a node in a run: finding the run, joining it, following its plan, and agreeing that it has ended."""
