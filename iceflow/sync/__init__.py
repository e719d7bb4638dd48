"""PSync full sync, usable on its own."""

from iceflow.sync.full import FullSync

__all__ = ["FullSync"]
