"""Passwords and tokens: recognising them (`patterns`), and keeping them out of text (`redaction`) and `facts`."""
