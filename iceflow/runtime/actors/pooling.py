"""An actor in a cycle that handles all the batches of a turn at once."""

from collections import defaultdict
from typing import Any

from iceflow.codec.copying import Sharing
from iceflow.model.tags import Tag
from iceflow.runtime.actors.actor import Actor

Pool = dict[Any, list[Any]]


class Pooling(Actor):
    """Collects records under keys, and passes them to `on_pool` before the turn is committed.

    Every shuffle divides a batch among the instances. So in a cycle without a barrier the batches get smaller with
    each round, unless the actors join them again. This one waits for nothing: it joins only what has already arrived.
    """

    sends_as = Sharing.OWNED  # it never changes what it has sent, so that need not be copied

    def __init__(self) -> None:
        self._pool: Pool = defaultdict(list)
        self._latest: Tag | None = None

    def on_pool(self, pool: Pool, tag: Tag) -> None:
        """Handle records of one epoch. `tag` has the latest of their rounds, and the default dimensions."""
        raise NotImplementedError

    def pool(self, key: Any, records: list[Any], tag: Tag) -> None:
        if self._latest is not None and self._latest.epoch != tag.epoch:
            self.before_commit()
        if self._latest is None or self._latest.loops < tag.loops:
            self._latest = self.context.first_tag().with_(epoch=tag.epoch, loops=tag.loops)
            self.context.hold(self._latest)
        self._pool[key] += records

    def before_commit(self) -> None:
        if self._latest is not None:
            self.on_pool(self._pool, self._latest)
            self._pool, self._latest = defaultdict(list), None
            self.context.hold(None)
