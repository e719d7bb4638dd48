"""The limits of the forwarding pipelines."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    cache_bytes: int = 32 << 20  # full: the packet used longest ago goes
    pending_bytes_per_face: int = 12 << 20  # full: that face's new Interests get a congestion Nack
    pending_bytes: int = 20 << 20  # full: the same, for all faces beyond a small reserve
    queue_bytes_per_face: int = 8 << 20  # full: packets for that face are dropped
    queue_bytes: int = 16 << 20  # full: the same, for all faces beyond a small reserve
