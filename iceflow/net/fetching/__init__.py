"""Reliable fetching over a network that loses packets: single packets, large objects, documents and content keys."""
