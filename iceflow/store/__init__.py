"""Durable, atomic commits."""
