"""Changing the number of an actor's instances while it runs. Start with the diagram in `machine.py`."""
