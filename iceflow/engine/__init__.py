"""Layer 2: actors, their state and their progress."""
