"""The embedded forwarder. It knows NDN, not dataflow."""

from iceflow.forwarder.server import serve

__all__ = ["serve"]
