"""NDN's type-length-value (TLV) encoding. Every packet is a TLV element whose value is a sequence of elements."""

from iceflow.model.errors import Malformed

_BYTE = [bytes((n,)) for n in range(253)]


def varnum(n: int) -> bytes:
    """Encode a type or a length. Up to 252 it takes one byte, and above that a marker byte and 2, 4 or 8 more."""
    if n < 253:
        return _BYTE[n]
    if n < 1 << 16:
        return b"\xfd" + n.to_bytes(2)
    return b"\xfe" + n.to_bytes(4) if n < 1 << 32 else b"\xff" + n.to_bytes(8)


def tlv(kind: int, value: bytes) -> bytes:
    size = len(value)
    if kind < 253 and size < 253:
        return _BYTE[kind] + _BYTE[size] + value
    return varnum(kind) + varnum(size) + value


def nni(n: int) -> bytes:
    """Encode a non-negative integer (NNI) in the shortest of 1, 2, 4 and 8 bytes."""
    return n.to_bytes(1 if n < 1 << 8 else 2 if n < 1 << 16 else 4 if n < 1 << 32 else 8)


def read_nni(value: bytes) -> int:
    if len(value) not in (1, 2, 4, 8):
        raise Malformed(f"an integer of {len(value)} bytes")
    return int.from_bytes(value)


def read(wire: bytes, at: int, limit: int) -> tuple[int, int, int]:
    """Return the type of the element at offset `at`, and the start and end of its value. It must end by `limit`."""
    try:
        kind = wire[at]
        if kind >= 253:
            start, at = at + 1, at + (2 << (kind - 253))
            kind = int.from_bytes(wire[start : at + 1])
        size = wire[at + 1]
        at += 2
        if size == 253:
            size = wire[at] << 8 | wire[at + 1]
            at += 2
        elif size > 253:
            start, at = at, at + (2 << (size - 253))
            size = int.from_bytes(wire[start:at])
    except IndexError:
        raise Malformed("a truncated element") from None
    end = at + size
    if end > limit:
        raise Malformed("an element longer than its container")
    return kind, at, end


def elements(wire: bytes) -> list[tuple[int, bytes]]:
    """Return the type and value of each element in `wire`."""
    found = []
    at, limit = 0, len(wire)
    while at < limit:
        kind, start, at = read(wire, at, limit)
        found.append((kind, wire[start:at]))
    return found
