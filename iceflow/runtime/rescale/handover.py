"""Moving key groups between two instances of an actor that is being rescaled.

State travels on an ordinary stream from the old owner to the new one. So it leaves the first in one commit and enters
the second in another, exactly once. After the state comes one last row with the old owner's pending work.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple, Protocol

import msgspec

from iceflow.codec.batch import RecordBatch
from iceflow.codec.keys.groups import group_owners
from iceflow.model.errors import GraphError
from iceflow.model.graph import Graph, InstanceId
from iceflow.model.tags import LogicalTime, Tag, parse_tag, tag_words
from iceflow.runtime.actors.program import Program
from iceflow.runtime.callbacks.caller import CallbackCaller
from iceflow.runtime.callbacks.context import RunningContext
from iceflow.runtime.progress.notifications import NotificationKind
from iceflow.runtime.progress.watermarks import SavedWatermarks, Watermarks
from iceflow.runtime.rescale.key_usage import KeyUsageCheck
from iceflow.runtime.rescale.own_state import MovesOwnState
from iceflow.runtime.rescale.stored_batches import StoredBatches, unpack_batch
from iceflow.state.disk import DiskRows, StagedRows
from iceflow.state.moves import Row, put_in, take_out
from iceflow.store import Store
from iceflow.store.batch import WriteBatch
from iceflow.stream.producing.layout import LogId
from iceflow.stream.producing.writer import Writer
from iceflow.stream.protocol.rescaling import Rescale

_PENDING_WORK = b""  # the last row has this where the others name their table
_WAITING = b"waiting"  # and a row with records that wait for a table has this
_OWN_STATE = b"own"  # and a row with a part of the state of a `MovesOwnState` has this
_EARLY_RECORDS, _GIVEN_HOLDS = "\0early", "\0holds"  # names of on-disk state that no actor can use


class _PendingWork(NamedTuple):
    notifications: list[tuple[list[bytes], NotificationKind]]  # each with the words of its tag
    held: LogicalTime | None
    watermarks: SavedWatermarks


class WaitingRecords(Protocol):
    """The records that wait for an instance's tables. They move with their keys."""

    def keep(self, port: str, batch: RecordBatch) -> None: ...

    def take_out(self, owners: Sequence[int], own_index: int) -> Iterator[dict[int, bytes]]: ...


def state_edge(graph: Graph) -> int:
    """Return the edge number under which a manifest lists moved state. No real edge has it."""
    return len(graph.edges)


class Handover:
    """Gives and takes key groups for one instance."""

    def __init__(
        self,
        program: Program,
        instance: InstanceId,
        store: Store,
        context: RunningContext,
        caller: CallbackCaller,
        watermarks: Watermarks,
        writer: Writer,
        key_usage: KeyUsageCheck,
        tables: WaitingRecords | None,
    ) -> None:
        self._id = instance
        self._edge = state_edge(program.graph)
        keyed = [edge.link == "keyed_partition" for edge in program.graph.edges_into(instance.actor).values()]
        self._all_input_keyed, self._some_input_keyed = all(keyed), any(keyed)
        self._context = context
        self._caller = caller
        self._watermarks = watermarks
        self._writer = writer
        self._key_usage = key_usage
        self._tables = tables
        self._state_stays = program.actors[instance.actor].state_stays
        self._fixed_by_graph = program.graph.actors[instance.actor].fixed
        self.state_has_moved = False  # some has come or gone, so what the actor derived from it in `on_start` is stale
        self._leaving: Iterator[dict[int, list[Row]]] | None = None  # the state that `give` has yet to send
        self._store = store
        self._staged: list[StagedRows | StoredBatches] = []

    # Most instances are never rescaled, so these two read the store only when they are first needed.

    @cached_property
    def _early(self) -> StoredBatches:
        self._staged.append(batches := StoredBatches(self._store, _EARLY_RECORDS))
        return batches

    @cached_property
    def _holds(self) -> DiskRows:
        self._staged.append(staged := StagedRows(self._store, _GIVEN_HOLDS))
        return staged.rows

    def save(self, writes: WriteBatch) -> None:
        for staged in self._staged:
            staged.save(writes)

    # State that cannot move

    def why_fixed(self) -> str | None:
        """Say what the actor has ever done with its state that rules out a rescale.

        If the graph rules one out too, as for a source, give that reason: no change to the state would help.
        """
        state = self._context.state
        reason = self._explain(state.first_unkeyed_name, state.first_keyed_name, self._key_usage.stray)
        return reason and (self._fixed_by_graph or reason)

    def would_strand_state(self) -> bool:
        """Whether this instance, whose input is not keyed, holds state that no other instance could use."""
        has_partial_results = self._state_stays and bool(self._context.notifications)
        return not self._some_input_keyed and (has_partial_results or self._why_stuck() is not None)

    def check_giving(self, rescale: Rescale) -> None:
        """Raise `GraphError` if state must move and cannot.

        The coordinator refuses to rescale such an actor, but the actor may have begun to keep that state since.
        It can stay behind if no later record needs it, and this instance either goes on or has no more to send.
        """
        if self._some_input_keyed:
            must_move = bool(rescale.takers(self._id.number))
        else:
            has_more_to_send = bool(self._context.notifications) or self._context.held is not None
            must_move = self._id.number > rescale.new and has_more_to_send
        if must_move and (reason := self._why_stuck()):
            raise GraphError(
                f"it was rescaled just as it began to keep state that cannot move: {reason}. To resume this run, have "
                f"its on_start move or drop that state"
            )

    def _why_stuck(self) -> str | None:
        """Like `why_fixed`, but only for the state that the actor has now, committed or not."""
        self._key_usage.review(self._context.instances)
        unkeyed, keyed = self._context.state.names_in_use()
        stray = self._key_usage.stray if self._key_usage.stray in keyed else None
        return self._explain(next(iter(unkeyed), None), next(iter(keyed), None), stray)

    def _explain(self, unkeyed: str | None, keyed: str | None, stray: str | None) -> str | None:
        if self._state_stays:
            return None
        if unkeyed is not None:
            return f"it keeps its state {unkeyed!r} under no key; give that a `key`"
        if keyed is not None and not self._all_input_keyed:
            return f"it keeps its state {keyed!r} by key, but its input is not a keyed_partition"
        if stray is not None:
            return (
                f"it keeps its state {stray!r} under a key that none of its records had, so that state would not "
                f"follow the records; use the record's own key, and make any other before the keyed_partition"
            )
        return None

    # The old owner's side

    def give(self, rescale: Rescale, deadline: float) -> bool:
        """Send state to its new owners until the deadline. Return True once all of it has gone."""
        takers = rescale.takers(self._id.number)
        if self._leaving is None:
            self._leaving = self._take_out(rescale, takers) if self._all_input_keyed and takers else iter(())
        for rows_by_owner in self._leaving:
            for owner, rows in rows_by_owner.items():
                self.state_has_moved = True
                self._send(InstanceId(rescale.actor, owner + 1), rows)
            if self._context.now() > deadline:
                return False
        self._leaving = None
        notifications = [(tag_words(tag), kind) for tag, kind in self._context.notifications.requests]
        pending = _PendingWork(notifications, self._context.held, self._watermarks.saved(with_spans=True))
        for taker in takers:
            self._send(taker, [(_PENDING_WORK, None, msgspec.to_builtins(pending, builtin_types=[bytes]))])
        return True

    def retire(self) -> None:
        """Drop the pending work of an instance that was scaled away. The new owners have taken it over."""
        self._context.held = None
        for tag, kind in self._context.notifications.requests:
            self._context.notifications.done(tag, kind)

    def _take_out(self, rescale: Rescale, takers: list[InstanceId]) -> Iterator[dict[int, list[Row]]]:
        """Remove the state that leaves, a part at a time. An owner is given as its instance's number less one.

        An actor may have made up keys in groups that were never routed to it, and whose owners do not read its
        state. Those keys stay if this instance does, and otherwise go to its first taker.
        """
        own_index = self._id.number - 1
        taker_indices = {taker.number - 1 for taker in takers}
        fallback = own_index if self._id.number <= rescale.new else takers[0].number - 1
        owners = [owner if owner in taker_indices else fallback for owner in group_owners(rescale.new)]
        if isinstance(actor := self._caller.actor, MovesOwnState):
            for parts in actor.take_out(owners, own_index):
                yield {owner: [(_OWN_STATE, None, part) for part in records] for owner, records in parts.items()}
        if self._context.has_timers:
            self._context.timers.store_by_key()
        yield from take_out(self._context.state, owners, own_index)
        for batches in self._tables.take_out(owners, own_index) if self._tables else ():
            yield {owner: [(_WAITING, None, packed)] for owner, packed in batches.items()}

    def _send(self, taker: InstanceId, rows: list[Row]) -> None:
        if rows:
            for entry in self._writer.put(f"state.{taker.number}", RecordBatch(rows, Tag())):
                self._writer.add_to_manifest(LogId.of(taker), self._edge, entry)

    # The new owner's side

    def take(self, rows: list[Row]) -> None:
        table, _, value = rows[0]
        if table == _WAITING and self._tables is not None:
            self._tables.keep(*unpack_batch(value))
            return
        if table == _OWN_STATE and isinstance(actor := self._caller.actor, MovesOwnState):
            self.state_has_moved = True
            for _, _, part in rows:
                actor.put_in(part)
            return
        if table != _PENDING_WORK:
            self.state_has_moved = True
            self._key_usage.trust(key for _, key, _ in rows)
            put_in(self._context.state, rows)
            return
        pending = msgspec.convert(value, _PendingWork)
        for words, kind in pending.notifications:
            self._context.notifications.request(parse_tag(words), kind)
        if pending.held is not None:
            writes = WriteBatch()
            writes.put(pending.held[0].to_bytes(8), b"")
            self._holds.commit(writes)
        self._watermarks.adopt(pending.watermarks)

    def adopt_holds(self) -> None:
        """Hold the earliest time that any giver held.

        This waits until all state has come. Before that the actor still runs, and would let go of a hold that is
        only needed by keys that it does not know of yet.
        """
        given: list[LogicalTime] = [(int.from_bytes(epoch), ()) for epoch, _ in self._holds.scan(b"")]
        self._context.held = min(filter(None, (*given, self._context.held)), default=None)
        writes = WriteBatch()
        writes.delete_prefix(b"")
        self._holds.commit(writes)

    def hold_back(self, rescale: Rescale, port: str, batch: RecordBatch) -> RecordBatch:
        """Return the records of the keys that were here before the rescale, and store the others for later."""
        if not self._all_input_keyed or not rescale.givers(self._id.number):
            return batch
        was_elsewhere = [int(owner + 1 != self._id.number) for owner in group_owners(rescale.old)]
        own, early = batch.split_by_key(was_elsewhere, 2)
        if early:
            self._early.append(port, early)
        return own

    def stored_batches(self) -> Iterator[tuple[str, RecordBatch]]:
        """Yield what `hold_back` has stored, in order and with its input's name. Each is deleted as it is yielded."""
        while self._early:
            yield self._early.pop()
