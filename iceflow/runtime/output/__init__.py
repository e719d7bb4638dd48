"""The way of a batch out of an instance: through its fused steps and combiners to the router."""
