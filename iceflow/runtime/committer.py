"""The committer, which makes a turn's commit durable and only then lets it be released.

A turn writes its commit to the store at once, so the next turn reads what it wrote. Flushing that to the disk takes far
longer. While there is more work, the flush therefore runs on a thread of its own, beside the next turns, and one flush
covers all that they have written by then.
"""

from collections import deque
from collections.abc import Callable
from functools import partial

import msgspec

from iceflow.runtime.actors.worker import Worker
from iceflow.runtime.turn.checkpoint import Checkpoint
from iceflow.store import Store
from iceflow.stream.consuming.inlet import Delivery
from iceflow.stream.producing.writer import Publication

_MOST_UNRELEASED = 8


class WrittenCommit(msgspec.Struct):
    """A commit that is in the store, and all that nobody else may hear of until it is durable."""

    checkpoint: Checkpoint
    publication: Publication
    deliveries: list[Delivery]  # the input that it consumed
    flushed: bool  # by the turn itself


class Committer:
    """Calls `release` for each commit, in order, once it is durable. It runs on the event loop.

    `new_flusher` makes the worker that flushes. If it is None, a flush costs nothing, and each turn does its own.
    """

    def __init__(
        self,
        store: Store,
        new_flusher: Callable[[], Worker] | None,
        release: Callable[[WrittenCommit], None],
        on_error: Callable[[BaseException], None],
    ) -> None:
        self.unreleased: deque[WrittenCommit] = deque()
        self._store = store
        self._new_flusher = new_flusher
        self._flusher: Worker | None = None
        self._release = release
        self._on_error = on_error
        self._added = self._durable = 0  # commits
        self.is_holding = self._flushing = self._closed = False
        self._waiting: deque[tuple[int, Callable[[], None]]] = deque()  # each with the commits that it waits for

    @property
    def can_flush_later(self) -> bool:
        """Whether the next turn may leave its flush to the committer."""
        return self._new_flusher is not None and len(self.unreleased) < _MOST_UNRELEASED

    def add(self, commit: WrittenCommit) -> None:
        self.unreleased.append(commit)
        self._added += 1
        if commit.flushed:
            self._release_up_to(self._added)
        else:
            self._flush()

    def hold(self, *, holds: bool) -> None:
        """Keep durable commits back, as a snapshot needs, or release them."""
        self.is_holding = holds
        self._release_up_to(self._durable)

    def when_released(self, callback: Callable[[], None]) -> None:
        """Call back once the commits that have been added so far are released, unless it is closed before."""
        self._waiting.append((self._added, callback))
        self._release_up_to(0)

    def close(self) -> None:
        """Release nothing more. A restart publishes what the store holds."""
        self._closed = True
        if self._flusher is not None:
            self._flusher.close()

    def _flush(self) -> None:
        if self._flushing or self._closed or self._durable == self._added:
            return
        assert self._new_flusher is not None
        self._flushing, self._flusher = True, self._flusher or self._new_flusher()
        self._flusher.submit(self._store.flush, partial(self._on_flushed, self._added), self._on_error)

    def _on_flushed(self, commits: int, _: None) -> None:
        self._flushing = False
        self._release_up_to(commits)
        self._flush()

    def _release_up_to(self, commits: int) -> None:
        self._durable = max(self._durable, commits)
        while self._added - len(self.unreleased) < self._durable and not (self._closed or self.is_holding):
            self._release(self.unreleased.popleft())
        while self._waiting and self._waiting[0][0] <= self._added - len(self.unreleased) and not self._closed:
            self._waiting.popleft()[1]()
