"""The embedded forwarder. It knows NDN, not dataflow.

Only the names in `__all__` are public. The modules are internal.
"""

from iceflow.forwarder.sockets.server import serve

__all__ = ["serve"]
