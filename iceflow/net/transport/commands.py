"""The names and TLV types of NFD's management protocol, and the signing of its commands.

A command, such as one that registers a prefix, is a signed Interest (packet format 0.3) under /localhost/nfd.
"""

import hmac
from collections.abc import Callable
from hashlib import sha256
from random import Random
from typing import Self

from iceflow.net.packets.name import PARAMETERS_DIGEST, Name, generic, version
from iceflow.net.packets.packet import NAME
from iceflow.net.packets.tlv import nni, tlv

MANAGEMENT = generic("localhost") + generic("nfd")
STRATEGIES = MANAGEMENT + generic("strategy")
STRATEGY_VERSION = version(5)
# TLV types
CONTROL_RESPONSE, STATUS_CODE, STATUS_TEXT, CONTROL_PARAMETERS, STRATEGY, FLAGS = 101, 102, 103, 104, 107, 108
CHILD_INHERIT, CAPTURE = 1, 2  # the flags of a route

_SIGNATURE_TYPE, _KEY_LOCATOR, _PARAMETERS, _NONCE, _TIME, _INFO, _VALUE = 27, 28, 36, 38, 40, 44, 46
_HMAC_WITH_SHA256 = 4
_LONGEST_LEAD_MS = 60_000  # how far timestamps may run ahead of the clock; NFD refuses a lead of two minutes


class CommandKey:
    """Signs commands with rising timestamps. NFD refuses a command that is not later than the same key's last one."""

    def __init__(self, signature_type: int, name: Name, sign: Callable[[bytes], bytes]) -> None:
        self.name = name
        self._signature_type = signature_type
        self._sign = sign
        self._last_ms = 0

    @classmethod
    def throwaway(cls, random: Random) -> Self:
        """Return a new random key. Nobody can verify it, but no other process shares its sequence of timestamps."""
        name = generic("localhost") + generic("iceflow") + generic("KEY") + generic(random.randbytes(8))
        secret = random.randbytes(32)
        return cls(_HMAC_WITH_SHA256, name, lambda signed: hmac.digest(secret, signed, "sha256"))

    def sign(self, command: Name, wall: float, nonce: bytes) -> tuple[Name, bytes]:
        """Return the name and the trailer of the signed Interest for a command that is sent at Unix time `wall`."""
        now_ms = int(wall * 1000)
        self._last_ms = self._last_ms + 1 if now_ms <= self._last_ms < now_ms + _LONGEST_LEAD_MS else now_ms
        info = tlv(_SIGNATURE_TYPE, nni(self._signature_type)) + tlv(_KEY_LOCATOR, tlv(NAME, self.name))
        info += tlv(_NONCE, nonce) + tlv(_TIME, nni(self._last_ms))
        trailer = tlv(_PARAMETERS, b"") + tlv(_INFO, info)
        trailer += tlv(_VALUE, self._sign(command + trailer))
        return command + tlv(PARAMETERS_DIGEST, sha256(trailer).digest()), trailer
