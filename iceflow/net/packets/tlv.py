"""NDN's type-length-value encoding, on plain bytes."""

from iceflow.model.errors import Malformed

_BYTE = [bytes((n,)) for n in range(253)]


def varnum(n: int) -> bytes:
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
    """A non-negative integer in the shortest of 1, 2, 4 and 8 bytes."""
    return n.to_bytes(1 if n < 1 << 8 else 2 if n < 1 << 16 else 4 if n < 1 << 32 else 8)


def read_nni(value: bytes) -> int:
    if len(value) not in (1, 2, 4, 8):
        raise Malformed(f"an integer of {len(value)} bytes")
    return int.from_bytes(value)


def read(wire: bytes, at: int, limit: int) -> tuple[int, int, int]:
    """The type of the element at `at`, and where its value starts and ends. It must end by `limit`."""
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
    """The type and value of each of the elements that make up `wire`."""
    found = []
    at, limit = 0, len(wire)
    while at < limit:
        kind, start, at = read(wire, at, limit)
        found.append((kind, wire[start:at]))
    return found
