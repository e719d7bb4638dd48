"""`KeyedGather`: the values of each key as one list, for more data than fits in memory.

A tag's pairs are kept as chunks, which are encoded batches. When those in memory outweigh half the budget, they are
dealt out by key to parts on disk. A complete tag is sent part by part, and a part that outweighs the other half of the
budget is first dealt out again. Weights estimate the bytes that pairs take once they are decoded.

    row key  the tag, the length of the part's path, the path (a byte for each deal), the chunk's number
    chunk    its weight, its raw size, a payload of pairs
"""

import struct
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any, NamedTuple

from iceflow.codec.keys.groups import KEY_GROUPS, keys_of, split_by_key
from iceflow.codec.payload import compress, decompress
from iceflow.codec.records import TooLarge, decode_records, encode_records
from iceflow.model.kinds import stored_as
from iceflow.model.tags import Tag, at_or_before, tag_words
from iceflow.operators.basic import Operator
from iceflow.store.batch import WriteBatch

_HEADER = struct.Struct(">QI")
_PIECE_BYTES = 4 * 2**20  # the most weight that is dealt out or sent at a time
_FANOUT = 16
_OWNERS = [group % _FANOUT for group in range(KEY_GROUPS)]
_MOST_DEALS = 8  # keys that are still together then have one hash
_CATCH_UP = 3  # work on complete tags for each byte that arrives meanwhile, so that they cannot pile up on disk
_OBJECT_BYTES = 48
_SAMPLES = 8


class _Part(NamedTuple):
    chunks: int = 0
    weight: int = 0
    keys: tuple[Any, ...] = ()  # up to two of them: a part with one key cannot be divided


@stored_as("KeyedGather")
class KeyedGather(Operator):
    """Sends `(key, values)` once for each key and tag. One key's list is one record, so that must fit in memory."""

    per_tag = "keyed_gather"

    def __init__(self, memory_bytes: int) -> None:
        self._budget_bytes = memory_bytes
        self._half_bytes = memory_bytes // 2
        self._piece_bytes = min(memory_bytes // 8 + 1, _PIECE_BYTES)

    def stored_options(self) -> Mapping[str, object]:
        return {"memory_bytes": self._budget_bytes}

    def on_start(self) -> None:
        self._disk = self.state.on_disk("parts")
        self._weights = self.state.as_dict("weights")  # of each tag's chunks in memory
        self._queue = self.state.as_list("queue")  # complete tags; the first is being sent, from its least part
        self._cursor = self.state.as_dict("cursor")  # how many chunks of that part are dealt out, or groups sent
        self._memory_bytes = sum(self._weights.values())
        self._groups: Iterator[tuple[Any, list[Any]]] | None = None  # the rest of that part
        self._value_bytes = 0.0  # their mean weight
        self._arrived_bytes = 0
        if self._queue:
            self.context.wake_after(0)

    def on_recv(self, port: str, records: list[Any], tag: Tag) -> None:
        self.notify_at(tag)
        chunks, name = _encode(records), _name(tag)
        weight = sum(map(_weight, chunks))
        self.state.as_list("chunks", tag=tag).extend(chunks)
        self._weights[name] = self._weights.get(name, 0) + weight
        self._memory_bytes += weight
        self._arrived_bytes += weight if self._queue else 0
        if self._memory_bytes > self._half_bytes:
            queued = set(self._queue)
            for name in [name for name in self._weights if name not in queued]:
                self._spill(Tag(*name))

    def on_notify(self, tag: Tag) -> None:
        if not self._accept(tag):
            self.context.notify_when_first(tag)

    def on_first(self, tag: Tag) -> None:
        if not self._accept(tag):
            self.notify_at(tag)

    def on_wake(self) -> None:
        due: float = self._piece_bytes + _CATCH_UP * self._arrived_bytes
        self._arrived_bytes = 0
        while self._queue and due > 0:
            due -= self._step()
        if self._queue:
            self.context.wake_after(0)

    def _accept(self, tag: Tag) -> bool:
        """Send a complete tag if it is small, or else queue it.

        Only one time can be held, and in a loop the tag's may not be at or after that. Then this helps the queue on
        and refuses, and the caller keeps the right to send by asking for the other kind of notification.
        """
        spilled = bool(self.state.as_dict("parts", tag=tag))
        if not spilled and self._weights[_name(tag)] <= self._piece_bytes:
            self.send_by("out", _group(self._take_from_memory(tag)).items(), tag)
            return True
        if self._queue and not at_or_before(self._earliest().time, tag.time):
            self._step()
            return False
        if spilled and _name(tag) in self._weights:
            self._spill(tag)
        self._queue.append(_name(tag))
        self.context.hold(self._earliest())
        self.context.wake_after(0)
        return True

    def _earliest(self) -> Tag:
        return Tag(min(epoch for epoch, _, _ in self._queue), min(loops for _, loops, _ in self._queue))

    def _step(self) -> float:
        """Deal out or send one piece of the first tag in the queue, and return its weight."""
        tag = Tag(*self._queue[0])
        parts = self.state.as_dict("parts", tag=tag)
        if not parts:
            weight, ended = self._send(tag, self.state.as_list("chunks", tag=tag), self._weights[_name(tag)])
            if ended:
                self._take_from_memory(tag)
        else:
            path = min(parts)  # a part sorts before those that it is dealt out to
            part, rows = _Part(*parts[path]), self._disk.view(_prefix(tag, path))
            if part.weight > self._half_bytes and len(part.keys) > 1 and len(path) < _MOST_DEALS:
                weight, ended = self._divide(tag, path, part)
            else:
                weight, ended = self._send(tag, (chunk for _, chunk in rows.scan(b"")), part.weight)
            if ended:
                batch = WriteBatch()
                batch.delete_prefix(b"")
                rows.commit(batch)
                del parts[path]
        if ended:
            self._cursor.clear()
            if not parts:
                del self._queue[0]
                self.context.hold(self._earliest() if self._queue else None)
        return weight

    def _send(self, tag: Tag, chunks: Iterable[bytes], weight: int) -> tuple[float, bool]:
        """The same chunks give the same groups in the same order, so after a crash a count says where to go on."""
        sent = self._cursor.get("groups", 0)
        if self._groups is None:
            groups = _group(chunks)
            self._value_bytes = weight / sum(map(len, groups.values()))
            self._groups = islice(groups.items(), sent, None)
        piece, piece_bytes = [], 0.0
        for group in self._groups:
            piece.append(group)
            piece_bytes += len(group[1]) * self._value_bytes
            if piece_bytes >= self._piece_bytes:
                break
        else:
            self._groups = None
        self.send_by("out", piece, tag)
        self._cursor["groups"] = sent + len(piece)
        return piece_bytes, self._groups is None

    def _divide(self, tag: Tag, path: bytes, part: _Part) -> tuple[float, bool]:
        rows, done = self._disk.view(_prefix(tag, path)), self._cursor.get("chunks", 0)
        piece = self._piece(rows.get(number.to_bytes(8)) or b"" for number in range(done, part.chunks))
        self._deal(tag, path, piece)
        batch = WriteBatch()
        for number in range(done, done + len(piece)):
            batch.delete(number.to_bytes(8))
        rows.commit(batch)
        self._cursor["chunks"] = done + len(piece)
        return sum(map(_weight, piece)), done + len(piece) == part.chunks

    def _spill(self, tag: Tag) -> None:
        chunks = iter(self._take_from_memory(tag))
        while piece := self._piece(chunks):
            self._deal(tag, b"", piece)
            self.context.count("spilled_bytes", sum(map(len, piece)))

    def _take_from_memory(self, tag: Tag) -> list[bytes]:
        chunks = list(self.state.as_list("chunks", tag=tag))
        self.state.drop("chunks", tag=tag)
        self._memory_bytes -= self._weights.pop(_name(tag))
        return chunks

    def _piece(self, chunks: Iterator[bytes]) -> list[bytes]:
        piece, weight = [], 0
        while weight < self._piece_bytes and (chunk := next(chunks, None)) is not None:
            piece.append(chunk)
            weight += _weight(chunk)
        return piece

    def _deal(self, tag: Tag, path: bytes, chunks: list[bytes]) -> None:
        """Add pairs to the parts below `path`. Keys are hashed with the depth, since they have so far hashed alike."""
        pairs, depth = list(_decode(chunks)), len(path)
        salted = [(depth, *key) if isinstance(key, tuple) else (depth, key) for key in keys_of(pairs)]
        parts, batch = self.state.as_dict("parts", tag=tag), WriteBatch()
        for digit, share in enumerate(split_by_key(list(zip(salted, pairs, strict=True)), _OWNERS, _FANOUT)):
            if not share:
                continue
            below, dealt = path + bytes([digit]), [pair for _, pair in share]
            count, weight, keys = _Part(*parts.get(below, ()))
            for chunk in _encode(dealt):
                batch.put(_prefix(tag, below) + count.to_bytes(8), chunk)
                count, weight = count + 1, weight + _weight(chunk)
            if len(keys) < 2:
                keys = tuple(islice(dict.fromkeys(chain(keys, keys_of(dealt))), 2))
            parts[below] = (count, weight, keys)
        self._disk.commit(batch)


def _name(tag: Tag) -> tuple[Any, ...]:
    """The tag as a record."""
    return tag.epoch, tag.loops, tag.dimensions


def _prefix(tag: Tag, path: bytes) -> bytes:
    return b"/".join(tag_words(tag)) + bytes([0, len(path)]) + path


def _encode(pairs: list[Any]) -> list[bytes]:
    try:
        raw = encode_records(pairs)
    except TooLarge:
        if len(pairs) == 1:
            raise
        return _encode(pairs[: len(pairs) // 2]) + _encode(pairs[len(pairs) // 2 :])
    return [_HEADER.pack(len(raw) + int(_OBJECT_BYTES * _objects(pairs)), len(raw)) + compress(raw)]


def _weight(chunk: bytes) -> int:
    weight: int = _HEADER.unpack_from(chunk)[0]
    return weight


def _decode(chunks: Iterable[bytes]) -> Iterator[Any]:
    return chain.from_iterable(
        decode_records(decompress(chunk[_HEADER.size :], _HEADER.unpack_from(chunk)[1])) for chunk in chunks
    )


def _group(chunks: Iterable[bytes]) -> dict[Any, list[Any]]:
    groups: dict[Any, list[Any]] = {}
    for key, value in _decode(chunks):
        if key in groups:
            groups[key].append(value)
        else:
            groups[key] = [value]
    return groups


def _objects(value: Any, depth: int = 4) -> float:
    """Roughly how many Python objects a value is made of, judged by the first few at each level."""
    items = getattr(value, "__dict__", value)
    if not (depth and isinstance(items, tuple | list | set | frozenset | dict) and items):
        return 1
    sample = list(islice(items.items() if isinstance(items, dict) else items, _SAMPLES))
    return 1 + sum(_objects(item, depth - 1) for item in sample) * len(items) / len(sample)
