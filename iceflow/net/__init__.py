"""NDN for one process: names, packets, the face, fetching, signing and trust."""
