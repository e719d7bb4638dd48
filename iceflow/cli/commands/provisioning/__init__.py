"""The commands that prepare hosts by writing files: `iceflow keys` and `iceflow site`."""
