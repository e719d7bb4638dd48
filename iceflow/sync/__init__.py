"""PSync full sync, usable on its own."""
