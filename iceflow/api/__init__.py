"""Layer 3: flows of TSets, built on actors."""
