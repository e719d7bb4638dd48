"""Calling an instance's actor, and passing on what it sends."""

import copy
from collections.abc import Callable, Collection
from typing import Any

from iceflow.engine import randomness
from iceflow.engine.actor import Actor
from iceflow.engine.agenda import When
from iceflow.engine.context import RunningContext
from iceflow.engine.failure import StepError
from iceflow.engine.fusion import Fusion
from iceflow.engine.watermarks import Watermarks
from iceflow.model.copying import Sharing
from iceflow.model.errors import GraphError
from iceflow.model.splits import SPLITS, SplitNews
from iceflow.model.tags import Tag
from iceflow.model.times import Timed, moments


class Callbacks:
    """`timed` are the outputs on which records need their event times."""

    def __init__(
        self, prototype: Actor, context: RunningContext, fusion: Fusion, watermarks: Watermarks, timed: Collection[str]
    ) -> None:
        self.sends = 0  # batches, since it was made
        self._prototype = prototype
        self._context = context
        self._fusion = fusion
        self._watermarks = watermarks
        self._timed = timed
        self._actor: Actor | None = None

    @property
    def actor(self) -> Actor:
        assert self._actor is not None
        return self._actor

    def start(self, *, muted: bool) -> None:
        """Unless it is running. If it is `muted`, what `on_start` sends or requests has no effect."""
        if self._actor is not None:
            return
        copies: dict[int, Any] = {}
        try:
            actor = copy.deepcopy(self._prototype, copies)
        except Exception as error:
            raise GraphError(
                f"each instance runs a copy of the actor, and it cannot be copied ({error}); "
                f"create such things in on_start"
            ) from None
        context = actor._iceflow_context = self._context
        context.muted, context.copies_sends = muted, actor.sends_as is None
        self.call(context.first_tag(), actor.on_start)
        context.muted = False
        # Instances may set themselves up alike from a seed, but must not then draw the same numbers for their records.
        for generator in randomness.generators_among(copies.values()) if context.instance > 1 else ():
            randomness.branch(generator, f"instance {context.instance}")
        self._actor = actor

    def after_commit(self) -> None:
        if self._actor is not None:
            self._call_without_rights(self._actor.after_commit)

    def stop(self) -> None:
        actor, self._actor = self._actor, None
        if actor is not None:
            self._call_without_rights(actor.on_stop)
            self._context.resumed = True
            self._context.wake_ups.clear()

    def receive(self, port: str, records: list[Any], tag: Tag) -> None:
        actor = self.actor
        if port == SPLITS:
            self._fusion.announce(SplitNews.from_batch(records), tag)
            return
        if type(records) is Timed:
            self._watermarks.received(records.times, tag)
            if not actor.handles_time:
                for time, run in moments(records):
                    self.call(tag, actor.on_recv, port, run, tag, time=time)
                return
        self.call(tag, actor.on_recv, port, records, tag)

    def notify(self, tag: Tag, when: When) -> None:
        self.call(tag, self.actor.on_first if when is When.FIRST else self.actor.on_notify, tag)

    def call(self, tag: Tag | None, callback: Callable[..., Any], *arguments: Any, time: int | None = None) -> None:
        context = self._context
        context.current = tag
        try:
            if (result := callback(*arguments)) is not None and hasattr(result, "__await__"):
                context.wait_for(result)
        except StepError:  # of a nested instance
            raise
        except BaseException as error:
            raise StepError(context.name, error) from None
        while context.sends:
            sends, context.sends = context.sends, []
            for port, records, sent_at in sends:
                if isinstance(records, SplitNews):
                    self._fusion.announce(records, sent_at)
                    continue
                self.sends += 1
                if port in self._timed:
                    records = self._watermarks.stamped(records, time, tag)
                elif type(records) is Timed:
                    records = list(records)
                self._fusion.send(port, records, sent_at, self._prototype.sends_as or Sharing.OWNED)

    def _call_without_rights(self, callback: Callable[[], Any]) -> None:
        context = self._context
        held, floor, context.held, context.floor = context.held, context.floor, None, None
        self.call(None, callback)
        context.held, context.floor = held, floor
