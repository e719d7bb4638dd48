"""Converting the state of the bundled apps whose steps have changed since format 1."""
