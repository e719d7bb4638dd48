"""All of the forwarder's I/O: listening, connecting, and a face for each Unix, TCP or UDP link."""
