"""`KeyedGather`, which collects the values of each key into a list and spills to disk when memory is short.

It is a recursive hash partitioning, as in a database's GROUP BY. The pairs of a tag are kept as *chunks*, which are
encoded batches. A chunk's *weight* estimates the bytes that its pairs take once decoded. When the chunks in memory
weigh more than half the budget, they are partitioned by key into *parts* on disk. A complete tag is then sent one part
at a time. A part that would not fit into the other half of the budget is first partitioned again.

The work is done a *piece* at a time, with commits in between. On disk:

    row key  the tag, the length of the part's path, the path (a byte for each partitioning), the chunk's number
    chunk    its weight, its size before compression, and a payload of pairs
"""

import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any, NamedTuple

from iceflow.codec.keys.groups import ALWAYS_KEYS, hashes_of, hashes_of_tuples, keys_of
from iceflow.codec.payload import compress, decompress
from iceflow.codec.records import TooLarge, decode_records, encode_records
from iceflow.model.kinds import stored_as
from iceflow.model.limits import KEY_GROUPS
from iceflow.model.tags import Tag, at_or_before, tag_fields, tag_words
from iceflow.operators.basic import Operator, group_by_key
from iceflow.runtime.actors.inspected import for_each_tag
from iceflow.store.batch import WriteBatch

_HEADER = struct.Struct(">QI")
_PIECE_BYTES = 4 * 2**20  # the most weight that is partitioned or sent at a time
_FANOUT = 16
_OWNERS = [group % _FANOUT for group in range(KEY_GROUPS)]
_PAIRS_WORTH_PARTITIONING = 4000  # so many go straight to disk if their tag has spilled before
_MAX_DEPTH = 8  # keys that are still in one part at this depth have the same hash
_CATCH_UP = 3  # the bytes of queued work to do for each byte that arrives, so that tags cannot pile up on disk
_OBJECT_BYTES = 48  # about what Python adds to each object
_SAMPLES = 8


class _Part(NamedTuple):
    """What the state records about one part on disk. It is stored as a plain tuple."""

    chunks: int = 0
    weight: int = 0
    keys: tuple[Any, ...] = ()  # at most two of its keys, enough to tell whether partitioning it can help


@stored_as("KeyedGather")
class KeyedGather(Operator):
    """Sends `(key, values)` once for each key and tag. One key's list is one record, so it must fit in memory."""

    per_tag_step = "keyed_gather"
    wakes_for_input = True

    def __init__(self, memory_bytes: int) -> None:
        self._budget_bytes = memory_bytes
        self._half_bytes = memory_bytes // 2
        self._piece_bytes = min(memory_bytes // 8 + 1, _PIECE_BYTES)

    def stored_options(self) -> Mapping[str, object]:
        return {"memory_bytes": self._budget_bytes}

    def on_start(self) -> None:
        self._disk = self.state.on_disk("parts")
        self._weights = self.state.as_dict("weights")  # the weight of each tag's chunks in memory
        self._queue = self.state.as_list("queue")  # complete tags; the first is being sent, by rising path
        self._cursor = self.state.as_dict("cursor")  # how far the current part has been partitioned or sent
        self._memory_bytes = sum(self._weights.values())
        self._groups: Iterator[tuple[Any, list[Any]]] | None = None  # the current part's unsent groups
        self._value_bytes = 0.0  # the mean weight of a value in that part
        self._arrived_bytes = 0
        if self._queue:
            self.context.wake_after(0)

    def on_recv(self, port: str, records: list[Any], tag: Tag) -> None:
        self.notify_at(tag)
        if len(records) >= _PAIRS_WORTH_PARTITIONING and not self._queue and self.state.as_dict("parts", tag=tag):
            if tag_fields(tag) in self._weights:
                self._spill(tag)  # first, so that each key's values stay in order
            self.context.count("spilled_bytes", self._partition(tag, b"", records))
            return
        chunks, name = _encode(records), tag_fields(tag)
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
            due -= self._work_on_queue()
        if self._queue:
            self.context.wake_after(0)

    def search_for_key(self, is_wanted: Callable[[Any], bool]) -> Any:
        """A tag in the queue is complete, and is being sent."""
        state, found = self.state, []
        for tag in {*state.tags("chunks"), *state.tags("parts")}:
            if tag_fields(tag) not in state.as_list("queue").peek_items():
                prefixes = [_prefix(tag, path) for path in state.as_dict("parts", tag=tag)]
                spilled = (chunk for prefix in prefixes for _, chunk in state.on_disk("parts").scan(prefix))
                pairs = _decode(chain(spilled, state.as_list("chunks", tag=tag).peek_items()))
                if values := [value for key, value in pairs if is_wanted(key)]:
                    found.append((tag, values))
        return for_each_tag(found)

    def _accept(self, tag: Tag) -> bool:
        """Send a complete tag if it is small, or else queue it. Return False if it cannot be queued yet.

        An actor can hold only one time open, and in a loop the tag's time may not be at or after the one held for the
        queue. This then works on the queue instead. The caller keeps its right to send at the tag by asking for the
        other kind of notification, and tries again.
        """
        spilled = bool(self.state.as_dict("parts", tag=tag))
        if not spilled and self._weights[tag_fields(tag)] <= self._piece_bytes:
            self.send_by("out", group_by_key(_decode(self._take_from_memory(tag))).items(), tag)
            return True
        if self._queue and not at_or_before(self._earliest().time, tag.time):
            self._work_on_queue()
            return False
        if spilled and tag_fields(tag) in self._weights:
            self._spill(tag)
        self._queue.append(tag_fields(tag))
        self.context.hold(self._earliest())
        self.context.wake_after(0)
        return True

    def _earliest(self) -> Tag:
        """Return the time to hold open, which is at or before that of every queued tag."""
        return Tag(min(epoch for epoch, _, _ in self._queue), min(loops for _, loops, _ in self._queue))

    def _work_on_queue(self) -> float:
        """Partition or send one piece of the first tag in the queue, and return the piece's weight."""
        tag = Tag(*self._queue[0])
        parts = self.state.as_dict("parts", tag=tag)
        if not parts:
            weight, ended = self._send(tag, self.state.as_list("chunks", tag=tag), self._weights[tag_fields(tag)])
            if ended:
                self._take_from_memory(tag)
        else:
            path = min(parts)  # a part sorts before the parts that it is partitioned into
            part, rows = _Part(*parts[path]), self._disk.view(_prefix(tag, path))
            if part.weight > self._half_bytes and len(part.keys) > 1 and len(path) < _MAX_DEPTH:
                weight, ended = self._repartition(tag, path, part)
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
        """Send the next piece of the groups in `chunks`. Return its weight, and whether it was the last.

        The same chunks give the same groups in the same order, so after a crash a count says where to resume.
        """
        sent = self._cursor.get("groups", 0)
        if self._groups is None:
            groups = group_by_key(_decode(chunks))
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

    def _repartition(self, tag: Tag, path: bytes, part: _Part) -> tuple[float, bool]:
        """Partition the next piece of a part that is too heavy. Return its weight, and whether it was the last."""
        rows, done = self._disk.view(_prefix(tag, path)), self._cursor.get("chunks", 0)
        piece = self._piece(rows.get(number.to_bytes(8)) or b"" for number in range(done, part.chunks))
        self._partition(tag, path, list(_decode(piece)))
        batch = WriteBatch()
        for number in range(done, done + len(piece)):
            batch.delete(number.to_bytes(8))
        rows.commit(batch)
        self._cursor["chunks"] = done + len(piece)
        return sum(map(_weight, piece)), done + len(piece) == part.chunks

    def _spill(self, tag: Tag) -> None:
        chunks = iter(self._take_from_memory(tag))
        while piece := self._piece(chunks):
            self.context.count("spilled_bytes", self._partition(tag, b"", list(_decode(piece))))

    def _take_from_memory(self, tag: Tag) -> list[bytes]:
        self._memory_bytes -= self._weights.pop(tag_fields(tag))
        return self.take_list("chunks", tag=tag)

    def _piece(self, chunks: Iterator[bytes]) -> list[bytes]:
        piece, weight = [], 0
        while weight < self._piece_bytes and (chunk := next(chunks, None)) is not None:
            piece.append(chunk)
            weight += _weight(chunk)
        return piece

    def _partition(self, tag: Tag, path: bytes, pairs: list[Any]) -> int:
        """Add pairs to the parts below `path`, and return the bytes that they take there."""
        shares: list[list[Any]] = [[] for _ in range(_FANOUT)]
        for hashed, pair in zip(_salted_hashes(keys_of(pairs), len(path)), pairs, strict=True):
            shares[_OWNERS[hashed % KEY_GROUPS]].append(pair)
        parts, batch, stored_bytes = self.state.as_dict("parts", tag=tag), WriteBatch(), 0
        for digit, part_pairs in enumerate(shares):
            if not part_pairs:
                continue
            below = path + bytes([digit])
            count, weight, keys = _Part(*parts.get(below, ()))
            for chunk in _encode(part_pairs):
                batch.put(_prefix(tag, below) + count.to_bytes(8), chunk)
                count, weight, stored_bytes = count + 1, weight + _weight(chunk), stored_bytes + len(chunk)
            if len(keys) < 2:
                keys = tuple(islice(dict.fromkeys(chain(keys, keys_of(part_pairs))), 2))
            parts[below] = (count, weight, keys)
        self._disk.commit(batch)
        return stored_bytes


def _salted_hashes(keys: list[Any], depth: int) -> Iterable[int]:
    """Hash each key with the depth in front of it, since the keys of a part have hashed alike so far."""
    if set(map(type, keys)) <= ALWAYS_KEYS:
        return hashes_of_tuples([list(hashes_of([depth])) * len(keys), hashes_of(keys)])
    return hashes_of([(depth, *key) if isinstance(key, tuple) else (depth, key) for key in keys])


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


def _objects(value: Any, depth: int = 4) -> float:
    """Estimate how many Python objects a value consists of, from the first few items at each level."""
    items = getattr(value, "__dict__", value)
    if not (depth and isinstance(items, tuple | list | set | frozenset | dict) and items):
        return 1
    sample = list(islice(items.items() if isinstance(items, dict) else items, _SAMPLES))
    return 1 + sum(_objects(item, depth - 1) for item in sample) * len(items) / len(sample)
