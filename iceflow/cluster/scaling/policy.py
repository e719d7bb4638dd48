"""Deciding how many instances one actor should have, from its load alone. This module uses no clock, network or plan.

An actor grows when it is the bottleneck. Each step out is a trial, which is undone if throughput does not rise. An
actor shrinks only as far as leaves headroom, so under a steady load the count settles.
"""

import math
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from iceflow.cluster.scaling.load import ActorLoad, together
from iceflow.monitor.figures import short_number, short_time

FULL_SECONDS = 2.9  # an actor grows when its input has been full for this long
IDLE_SECONDS = 15.0  # an actor shrinks when it has needed fewer instances for this long
RETRY_SECONDS = 300.0  # the wait before growing again, after more instances did not help
REFUSED_SECONDS = 30.0  # the wait after the coordinator has refused a rescale
TARGET = 0.7  # the share of the time that instances should be busy after a change

_LONGEST_SECONDS = 3600.0  # each wait doubles when it has proved too short, up to this
_LONGEST_IDLE_SECONDS = 600.0
_REGRET_SECONDS = 120.0  # shrinking was a mistake if the actor grows again within this, or within four idle waits
_LEAST_RECORDS = 8  # a span's rate is trusted only if it covers this many records for each instance
_SATURATED = 0.9  # this and the next two are shares of a span
_SELDOM = 0.2
_MOSTLY = 0.5
_COMPUTING = 0.25  # instances that use less than this share of a core are waiting, such as for a server
_WAITING_STEP = 3  # a step at most doubles the count, but may add this many instances if they are waiting
_GAIN = 0.25  # added instances are removed again if they bring less than this share of the ideal gain
_NOTICEABLE = 1.25  # a step by a smaller factor is not judged, since its gain cannot be told from noise


class Decision(NamedTuple):
    """A number of instances, with the reason for the log."""

    instances: int  # may be the current count, if the decision only explains why the actor does not grow
    reason: str


class _Trial(NamedTuple):
    """A step out from `old` to `new` instances."""

    old: int
    new: int
    taken: float  # records a second before the step


class _Cooldown:
    """A wait that doubles each time that it is begun."""

    def __init__(self, seconds: float) -> None:
        self.seconds = self._first = seconds
        self.until = -math.inf

    def begin(self, now: float) -> None:
        self.until, self.seconds = now + self.seconds, min(2 * self.seconds, _LONGEST_SECONDS)

    def reset(self) -> None:
        self.until, self.seconds = -math.inf, self._first


class Policy:
    """The policy for one actor. It learns that a decision has taken effect when a load has that many instances."""

    def __init__(self, least: int, most: int) -> None:
        self._least, self._most = least, most
        self._count = least
        self._loads: deque[ActorLoad] = deque()  # the latest first, going back as far as the longest idle wait
        self._idle_seconds = IDLE_SECONDS
        self._shrank_at = -math.inf
        self._capacity = 0.0  # records a second that one instance took when it was last saturated
        self._trial: _Trial | None = None  # the last step out, until it has been judged
        self._ceiling = most  # the most instances until the `_futile` wait is over
        self._futile = _Cooldown(RETRY_SECONDS)
        self._refused = _Cooldown(REFUSED_SECONDS)

    def forget(self) -> None:
        """Discard the loads so far. They predict nothing after a change or a fault anywhere in the flow."""
        self._loads.clear()

    def refused(self, now: float) -> None:
        self._trial = None
        self._refused.begin(now)

    def try_again(self) -> None:
        """End the waits, because a step that did not help or was refused may work now, as when a node has joined."""
        self._futile.reset()
        self._refused.reset()

    def decide(self, now: float, load: ActorLoad) -> Decision | None:
        """Take the load of the next span, and return a decision if there is one."""
        if len(load.busy) != self._count:
            self._on_count_changed(now, len(load.busy))
        self._loads.appendleft(load)
        while len(self._loads) > _LONGEST_IDLE_SECONDS / load.seconds + 2:
            self._loads.pop()
        if now < self._refused.until:
            return None
        recent = self._latest(FULL_SECONDS, _LEAST_RECORDS * self._count)
        if recent is None or not _is_bottleneck(recent):
            if recent is not None and recent.full < _MOSTLY:
                self._trial = None
            return self._shrink()
        return self._judge(now, recent) or self._grow(now, recent)

    def _on_count_changed(self, now: float, count: int) -> None:
        regretted = now - self._shrank_at < max(_REGRET_SECONDS, 4 * self._idle_seconds)
        if count > self._count and self._shrank_at > -math.inf:
            self._idle_seconds = min(2 * self._idle_seconds, _LONGEST_IDLE_SECONDS) if regretted else IDLE_SECONDS
        if self._trial is not None and self._trial.new != count:
            self._trial = None
        self._shrank_at = now if count < self._count else -math.inf
        self._count = count
        self._refused.reset()
        self.forget()

    def _latest(self, seconds: float, records: float) -> ActorLoad | None:
        """Return the load of the shortest recent span that has at least this many seconds and records."""
        loads = []
        for load in self._loads:
            loads.append(load)
            seconds, records = seconds - load.seconds, records - load.taken * load.seconds
            if seconds <= 0 and records <= 0:
                return together(loads)
        return None

    def _judge(self, now: float, load: ActorLoad) -> Decision | None:
        """Undo the last step out if it brought too little."""
        step, self._trial = self._trial, None
        if step is None or step.new != self._count or step.new < _NOTICEABLE * step.old:
            return None
        if load.taken >= step.taken * (1 + _GAIN * (step.new / step.old - 1)):
            return None
        self._ceiling, pause = step.old, self._futile.seconds
        self._futile.begin(now)
        cause = _skew(load) or "they share a limit, such as the same cores or one server"
        rates = f"{short_number(load.taken)} records/s against {short_number(step.taken)}"
        return Decision(step.old, f"more did not help ({rates}): {cause}; the next try is in {short_time(pause)}")

    def _grow(self, now: float, load: ActorLoad) -> Decision | None:
        count, most = self._count, self._ceiling if now < self._futile.until else self._most
        self._capacity = load.taken / sum(load.busy)
        demand = load.arrived / max(1 - load.held, 0.01)  # what the producers would send if they were never blocked
        if count >= most or demand < 0.95 * load.taken:
            return None
        if skew := _skew(load):
            return Decision(count, f"its input is full, but {skew}")
        step = count if load.cpu >= _COMPUTING else max(count, _WAITING_STEP)
        wanted = min(math.ceil(count * demand / load.taken / TARGET), count + step, most)
        self._trial = _Trial(count, wanted, load.taken)
        return Decision(
            wanted,
            f"its input has been full for {short_time(load.seconds)}, and it is busy {sum(load.busy) / count:.0%} of "
            f"the time with {short_number(load.taken)} records/s",
        )

    def _shrink(self) -> Decision | None:
        """Size the actor for the busiest few seconds of the idle wait. Time under backpressure is not idle time."""
        spans: list[ActorLoad] = []
        for span in self._spans():
            held_up = span.blocked > _SELDOM or (span.full > _MOSTLY and span.held > _SELDOM)
            if held_up or self._needed(span) >= self._count:
                return None
            spans.append(span)
            if len(spans) > 1 and sum(span.seconds for span in spans) >= self._idle_seconds - 0.1:
                break
        else:
            return None
        peak = max(spans[:-1], key=self._work)  # the load may have fallen in the middle of the earliest
        return Decision(
            self._needed(peak),
            f"it has needed fewer for {short_time(together(spans).seconds)}, and its {short_number(peak.taken)} "
            f"records/s are {self._work(peak) / self._count:.0%} of what {self._count} can do",
        )

    def _spans(self) -> Iterator[ActorLoad]:
        """Yield the loads combined into spans of a few seconds each, the latest first."""
        loads: list[ActorLoad] = []
        for load in self._loads:
            loads.append(load)
            if sum(load.seconds for load in loads) >= FULL_SECONDS:
                yield together(loads)
                loads = []

    def _needed(self, load: ActorLoad) -> int:
        return max(math.ceil(self._work(load) / TARGET), self._least)

    def _work(self, load: ActorLoad) -> float:
        """Return how many fully busy instances the load amounts to.

        The busy share overstates that, since a light load makes many small turns, so a measured capacity is preferred.
        """
        known = self._capacity and load.full < _MOSTLY
        return min(sum(load.busy), load.taken / self._capacity if known else math.inf)


def _is_bottleneck(load: ActorLoad) -> bool:
    """An actor must be busy too: if it is idle although its input queue is full, the network is the bottleneck."""
    return load.full >= 0.8 and max(load.busy) >= _SATURATED and load.blocked < _SELDOM and load.crowded < _MOSTLY


def _skew(load: ActorLoad) -> str | None:
    busiest, others = max(load.busy), len(load.busy) - 1
    if others and (sum(load.busy) - busiest) / others < _MOSTLY * busiest:
        return f"instance {load.busy.index(busiest) + 1} has far more work than the others, as with a hot key"
    return None
