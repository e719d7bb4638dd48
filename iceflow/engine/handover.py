"""What moves between two instances of an actor that is rescaled, and what waits for it.

It all goes by an ordinary stream from the old owner to the new, so it leaves one in a commit and enters the other in
a commit, exactly once.
"""

from collections.abc import Iterator
from typing import Any

from iceflow.engine.agenda import Agenda, When
from iceflow.engine.context import RunningContext
from iceflow.engine.key_watch import KeyWatch
from iceflow.engine.state_disk import Stage
from iceflow.engine.state_moves import Row, put_in, take_out
from iceflow.engine.watermarks import Watermarks
from iceflow.model.change import Change
from iceflow.model.errors import GraphError
from iceflow.model.graph import Graph, InstanceId
from iceflow.model.keys import group_owners, split_by_key
from iceflow.model.records import pack, unpack
from iceflow.model.tags import Tag, Time, parse_tag, tag_words
from iceflow.store import Batch, Store
from iceflow.stream.layout import LogId
from iceflow.stream.writer import Writer

_CLAIMS = b""  # in place of a table's header: the row that holds notifications and other claims on times
_STASH, _HOLDS = "\0early", "\0holds"


def state_edge(graph: Graph) -> int:
    """What a window gives as the edge of an object that holds moved state."""
    return len(graph.edges)


class Handover:
    def __init__(
        self,
        graph: Graph,
        instance: InstanceId,
        store: Store,
        context: RunningContext,
        agenda: Agenda,
        watermarks: Watermarks,
        writer: Writer,
        keys: KeyWatch,
    ) -> None:
        self.moved = False  # state has come or gone since the actor started, so what it derived from that is stale
        self._id = instance
        self._edge = state_edge(graph)
        self._edges = graph.edges_into(instance.actor).values()
        self._keyed = all(edge.link == "keyed_partition" for edge in self._edges)
        self._context = context
        self._agenda = agenda
        self._watermarks = watermarks
        self._writer = writer
        self._keys = keys
        self._leaving: Iterator[dict[int, list[Row]]] | None = None
        self._stash = Stage(store, _STASH)
        self._holds = Stage(store, _HOLDS)
        self._stashed = max((int.from_bytes(key) for key, _ in self._stash.rows.scan(b"")), default=0)

    def why_fixed(self) -> str | None:
        """What the actor has done with its state that rules out a hand-over."""
        return self._why_fixed(self._context.state.unkeyed, self._context.state.keyed, self._keys.stray)

    def why_stuck(self) -> str | None:
        """Like `why_fixed`, but it counts only the state that the actor has now, committed or not."""
        self._keys.review(self._context.instances)
        unkeyed, keyed = self._context.state.names_in_use()
        stray = self._keys.stray if self._keys.stray in keyed else None
        return self._why_fixed(next(iter(unkeyed), None), next(iter(keyed), None), stray)

    def _why_fixed(self, unkeyed: str | None, keyed: str | None, stray: str | None) -> str | None:
        if unkeyed is not None:
            return f"it keeps its state {unkeyed!r} under no key; give that a `key`"
        if keyed is not None and not self._keyed:
            return f"it keeps its state {keyed!r} by key, but its input is not a keyed_partition"
        if stray is not None:
            return (
                f"it keeps its state {stray!r} under a key that none of its records had, so that state would not "
                f"follow the records; use the record's own key, and make any other before the keyed_partition"
            )
        return None

    def check_giving(self, change: Change) -> None:
        """The founder refuses to rescale an actor with state that cannot move, but the actor may have begun since.

        Such state can stay behind if no later record needs it, and the instance either goes on or has no more to send.
        """
        if any(edge.link == "keyed_partition" for edge in self._edges):
            needed = bool(change.takers(self._id.number))
        else:
            needed = self._id.number > change.new and bool(self._agenda or self._context.held is not None)
        if needed and (reason := self.why_stuck()):
            raise GraphError(
                f"it was rescaled just as it began to keep state that cannot move: {reason}. To resume this run, have "
                f"its on_start move or drop that state"
            )

    def give(self, change: Change, deadline: float) -> bool:
        """Send state until the deadline. Returns whether all has gone, and the claims after it."""
        me, takers = self._id.number, change.takers(self._id.number)
        if self._leaving is None:
            # A key that was never routed here can only be the actor's own invention; it goes where the others do.
            readers, stray = {taker.number for taker in takers}, me if me <= change.new else takers[0].number
            shares = [share if share + 1 in readers else stray - 1 for share in group_owners(change.new)]
            self._leaving = take_out(self._context.state, shares, me - 1) if self._keyed and takers else iter(())
        for rows in self._leaving:
            for share, part in rows.items():
                self.moved = True
                self._send(InstanceId(change.actor, share + 1), part)
            if self._context.now() > deadline:
                return False
        self._leaving = None
        requests = [(tag_words(tag), int(when)) for tag, when in self._agenda.requests]
        for taker in takers:
            self._send(taker, [(_CLAIMS, None, (requests, self._context.held, self._watermarks.saved))])
        return True

    def retire(self) -> None:
        """All its key groups have gone."""
        self._context.held = None
        for tag, when in self._agenda.requests:
            self._agenda.done(tag, when)

    def take(self, rows: list[Row]) -> None:
        if rows[0][0] != _CLAIMS:
            self.moved = True
            self._keys.trust(key for _, key, _ in rows)
            put_in(self._context.state, rows)
            return
        requests, held, watermarks = rows[0][2]
        for words, when in requests:
            self._agenda.request(parse_tag(words), When(when))
        if held is not None:
            batch = Batch()
            batch.put(held[0].to_bytes(8), b"")
            self._holds.rows.commit(batch)
        self._watermarks.adopt(watermarks)

    def adopt_holds(self) -> None:
        """Only once all has come: until it starts again, the actor holds what its own keys need and no more."""
        given: list[Time] = [(int.from_bytes(epoch), ()) for epoch, _ in self._holds.rows.scan(b"")]
        self._context.held = min(filter(None, (*given, self._context.held)), default=None)
        batch = Batch()
        batch.delete_prefix(b"")
        self._holds.rows.commit(batch)

    def sift(self, change: Change, port: str, records: list[Any], tag: Tag) -> list[Any]:
        """The records of the keys that were here before. The others are stored until their state has come."""
        if not self._keyed or not change.givers(self._id.number):
            return records
        sides = [int(share + 1 != self._id.number) for share in group_owners(change.old)]
        own, early = split_by_key(records, sides, 2)
        if early:
            self._stashed += 1
            batch = Batch()
            batch.put(self._stashed.to_bytes(8), pack([port, tag_words(tag), early]))
            self._stash.rows.commit(batch)
        return own

    def replay(self) -> Iterator[tuple[str, list[Any], Tag]]:
        """The batches that were stored, in order. Each is forgotten as it is given."""
        for key, row in self._stash.rows.scan(b""):
            batch = Batch()
            batch.delete(key)
            self._stash.rows.commit(batch)
            port, words, records = unpack(row)
            yield port, records, parse_tag(words)

    def save(self, batch: Batch) -> None:
        self._stash.save(batch)
        self._holds.save(batch)

    def _send(self, taker: InstanceId, rows: list[Row]) -> None:
        for listing in self._writer.put(f"state.{taker.number}", Tag(), rows, shared=False) if rows else ():
            self._writer.list_for(LogId.of(taker), self._edge, listing)
