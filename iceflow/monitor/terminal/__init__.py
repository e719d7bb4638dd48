"""The display of `iceflow top`: `frame` makes the lines of text, and `screen` shows them on a terminal."""
