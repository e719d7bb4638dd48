"""One turn of an instance, and the checkpoint that it commits. Start with `runner.py`."""
