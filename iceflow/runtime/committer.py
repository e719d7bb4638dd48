"""The committer, which makes a turn's commit durable, on every copy, and only then lets it be released.

A turn writes its commit to the store at once, so the next turn reads what it wrote. Flushing that to the disk takes far
longer. While there is more work, the flush therefore runs on a thread of its own, beside the next turns, and one flush
covers all that they have written by then. Backups are sent what has been flushed, likewise beside the next turns.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Protocol

import msgspec

from iceflow.runtime.actors.worker import Worker
from iceflow.runtime.turn.checkpoint import Checkpoint
from iceflow.store import Store
from iceflow.stream.consuming.inlet import Delivery
from iceflow.stream.producing.writer import Publication

_MOST_UNRELEASED = 8


class Copies(Protocol):
    """The backups of an instance's store, which get its commits by number."""

    safe: int  # the last commit that all of them have

    def last_written(self) -> int:
        """Return the number of the store's last commit, or 0 if no backup needs it. Call it on the worker."""

    def start(self, on_safe: Callable[[], None]) -> None:
        """Begin to copy, and call `on_safe` whenever `safe` has risen."""

    def on_flushed(self, number: int) -> None:
        """The commits up to this one are durable here, and may be sent."""


class WrittenCommit(msgspec.Struct):
    """A commit that is in the store, and all that nobody else may hear of until it is durable."""

    checkpoint: Checkpoint
    publication: Publication
    deliveries: list[Delivery]  # the input that it consumed
    flushed: bool  # by the turn itself
    number: int = 0  # see `Copies.last_written`
    owes_after_commit: bool = False  # the actor must be told once the backups have it, and takes no turn until then


class Committer:
    """Calls `release` for each commit, in order, once it is durable. It runs on the event loop.

    `new_flusher` makes the worker that flushes. If it is None, a flush costs nothing, and each turn does its own.
    `call_after_commit` is called for a commit that owes that, and calls its argument afterwards.
    """

    def __init__(
        self,
        store: Store,
        new_flusher: Callable[[], Worker] | None,
        release: Callable[[WrittenCommit], None],
        on_error: Callable[[BaseException], None],
        copies: Copies | None = None,
        call_after_commit: Callable[[Callable[[], None]], None] = lambda done: done(),
    ) -> None:
        self.unreleased: deque[WrittenCommit] = deque()
        self.has_flusher = new_flusher is not None
        self._store = store
        self._new_flusher = new_flusher
        self._flusher: Worker | None = None
        self._release = release
        self._on_error = on_error
        self._copies, self._call_after_commit = copies, call_after_commit
        self._added = self._durable = 0  # commits
        self.is_holding = self._flushing = self._is_telling_actor = self._closed = False
        self._waiting: deque[tuple[int, Callable[[], None]]] = deque()  # each with the commits that it waits for

    @property
    def can_run_ahead(self) -> bool:
        """Whether the next turn may be followed by another before its commit is released."""
        return len(self.unreleased) < _MOST_UNRELEASED

    @property
    def allows_turn(self) -> bool:
        return not (self.is_holding or (self.unreleased and self.unreleased[-1].owes_after_commit))

    def add(self, commit: WrittenCommit) -> None:
        self.unreleased.append(commit)
        self._added += 1
        if commit.flushed:
            self._on_durable(self._added)
        else:
            self._flush()

    def hold(self, *, holds: bool) -> None:
        """Keep durable commits back, as a snapshot needs, or release them."""
        self.is_holding = holds
        self.release_due()

    def when_released(self, callback: Callable[[], None]) -> None:
        """Call back once the commits that have been added so far are released, unless it is closed before."""
        self._waiting.append((self._added, callback))
        self.release_due()

    def release_due(self) -> None:
        while self._added - len(self.unreleased) < self._durable and not (self._closed or self.is_holding):
            commit = self.unreleased[0]
            if commit.number and not self._is_safe(commit):
                break
            self._release(self.unreleased.popleft())
        while self._waiting and self._waiting[0][0] <= self._added - len(self.unreleased) and not self._closed:
            self._waiting.popleft()[1]()

    def close(self) -> None:
        """Release nothing more. A restart publishes what the store holds."""
        self._closed = True
        if self._flusher is not None:
            self._flusher.close()

    def _is_safe(self, commit: WrittenCommit) -> bool:
        """Whether the backups have a commit, and the actor has been told so if it must."""

        def on_told() -> None:
            commit.owes_after_commit = self._is_telling_actor = False
            self.release_due()

        if self._copies is None or commit.number > self._copies.safe:
            return False
        if not commit.owes_after_commit:
            return True
        if not self._is_telling_actor:
            self._is_telling_actor = True
            self._call_after_commit(on_told)
        return False

    def _flush(self) -> None:
        if self._flushing or self._closed or self._durable == self._added:
            return
        assert self._new_flusher is not None
        self._flushing, self._flusher = True, self._flusher or self._new_flusher()
        self._flusher.submit(self._store.flush, partial(self._on_flushed, self._added), self._on_error)

    def _on_flushed(self, commits: int, _: None) -> None:
        self._flushing = False
        self._on_durable(commits)
        self._flush()

    def _on_durable(self, commits: int) -> None:
        self._durable = max(self._durable, commits)
        durable = islice(self.unreleased, len(self.unreleased) - (self._added - self._durable))
        if self._copies is not None and (number := max((commit.number for commit in durable), default=0)):
            self._copies.on_flushed(number)
        self.release_due()
