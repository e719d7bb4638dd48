"""Copying an instance's store and files over the network, for a new backup, a move or a snapshot.

The data goes in parts, numbered from 1. The signed packet `<prefix>/<part>` gives the digest of a part, and the part's
segments are named under it. A part has the same content whenever it is made. The encryption is deterministic too, under
a key that only the receiver is given.

    parts       what a part holds
    serving     the sender's side
    fetching    the receiver's side
"""
