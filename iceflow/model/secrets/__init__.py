"""Passwords and tokens: recognising them (`patterns`), and keeping them out of text and state (`redaction`)."""
