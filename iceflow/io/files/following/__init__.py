"""Following log files as they grow and are rotated, like `tail -F` but without losing or repeating a line.

`follower` scans the directories again and again (`scan`). Each file is read by a `tail`, and `rotation` works out what
has happened to the files of one log between two scans.
"""
