"""Turning the bytes of one input into lines of text, with a position from which reading can resume."""
