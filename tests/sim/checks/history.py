"""The invariants about time, judged on the callbacks that were committed."""

import copy
from collections import defaultdict
from functools import cache

from msgspec.structs import replace

from iceflow.model.graph import InstanceId
from iceflow.model.tags import at_or_before
from iceflow.runtime.actors.actor import Actor
from tests.sim.process import SimWorker, Violation, check_labels


class Journal:
    """The callbacks of one start of an actor that no commit holds yet, and how many of its commits do not count yet."""

    def __init__(self):
        self.events = []
        self.unflushed = 0


class History:
    """One instance's callbacks. They wait in a journal for their commit, and are judged once that counts."""

    def __init__(self, instance, all_of_them):
        self.asked = set()  # all that was ever requested
        self._all = all_of_them
        self.journals = defaultdict(Journal)  # by node, since an old owner may run on beside the new one
        self.pending = set()  # (callback, tag)
        self._instance = instance
        self._complete = []  # the latest times that on_notify has been called for
        self._first = []  # and on_first
        self._frontier = None

    def go_on_as(self, instance, *, keeps_frontier):
        """Go on in the next edition."""
        self._instance = instance
        self.journals.clear()
        if not keeps_frontier:
            self._frontier = None

    @property
    def unflushed(self):
        return sum(journal.unflushed for journal in self.journals.values())

    def write(self, node):
        """Take the events of the commit that is being written, and return the function that judges them."""
        journal = self.journals[node]
        events, journal.events[:] = list(journal.events), []
        journal.unflushed += 1

        def commit():
            journal.unflushed -= 1
            for event, value in events:
                getattr(self, f"_{event}")(value)

        return commit

    def _received(self, time):
        early = [t for t in self._complete if at_or_before(time, t)]
        early += [t for t in self._first if t != time and at_or_before(time, t)]
        if early:
            raise Violation(f"early: {self._instance} got records of {time} after it was notified of {early[0]}")

    def _requested(self, request):
        self.pending.add(request)
        self.asked.add(request)

    def _notified(self, request):
        actor = self._instance.actor
        siblings = (
            history for instance, history in self._all.items() if instance.actor == actor and history is not self
        )
        inherited = actor in self._all.rescaled and any(request in sibling.asked for sibling in siblings)
        inherited |= request in self._all.restored.get(actor, ())
        if request not in self.pending and not inherited:
            raise Violation(f"{self._instance} got {request} twice, or without asking")
        self.pending.discard(request)
        time, latest = request[1].time, self._complete if request[0] == "on_notify" else self._first
        if not any(at_or_before(time, other) for other in latest):
            latest[:] = [*(other for other in latest if not at_or_before(other, time)), time]

    def _reached(self, frontier):
        before, self._frontier = self._frontier, frontier
        if before is not None and not all(any(at_or_before(old, new) for old in before) for new in frontier):
            raise Violation(f"the frontier of {self._instance} fell from {before} to {frontier}")


class Histories(dict):
    def __init__(self):
        self.started = set()  # the instances that have ever run on_start
        self.rescaled = set()  # the actors whose instances have handed each other notifications
        self.restored = {}  # by actor, the notifications that a snapshot may have brought

    def __missing__(self, instance):
        return self.setdefault(instance, History(instance, self))


class _Journalled:
    """Mixed into an actor's class, to write down what it is called with and what it asks for."""

    def check(self):
        check_labels(self._spec_.requires, f"the check of {self._spec_.name}")
        return super().check()

    def on_start(self):
        context = self.context
        check_labels(self._spec_.requires, f"{context.name}/{context.instance}")
        self._check_start_("was opened", [spec for spec in self._specs_() if not spec.starts_when_ready])
        self._histories_().started.add(InstanceId(context.name, context.instance))
        history = self._histories_()[InstanceId(context.name, context.instance)]
        self._own_ = history.journals[SimWorker.running_on and SimWorker.running_on.name] = Journal()
        self._journal_ = self._own_.events
        self._running_ = None
        context.notify_at = self._requesting_(context.notify_at, "on_notify")
        context.notify_when_first = self._requesting_(context.notify_when_first, "on_first")
        return super().on_start()

    def on_wake(self):
        self._check_start_("was read", self._specs_())
        return super().on_wake()

    def _check_start_(self, event, awaited):
        histories = self._histories_()
        for spec in awaited if self._spec_.starts_when_ready else ():
            if spec.name not in histories.rescaled and (late := set(spec.ids) - histories.started):
                raise Violation(f"too soon: {self._spec_.name} {event} before {min(late)} had run on_start")

    def _requesting_(self, request, callback):
        def requesting(tag):
            request(tag)
            first = self.context.first_tag()
            tag = first.with_(epoch=tag.epoch, loops=tuple(tag.loops) or first.loops, **dict(tag.dimensions))
            if (callback, tag) != self._running_ and not self.context.muted:
                self._journal_.append(("requested", (callback, tag)))

        return requesting

    def on_recv(self, port, records, tag):
        self._running_ = None
        if port in self.inputs:  # and not one of its own, for `take_later`
            self._journal_.append(("received", tag.time))
        return super().on_recv(port, records, tag)

    def on_batch(self, port, batch):
        self._running_ = None
        if port in self.inputs:  # on any other comes work that the actor itself has left for later
            self._journal_.append(("received", batch.tag.time))
        return super().on_batch(port, batch)

    def on_notify(self, tag):
        self._running_ = ("on_notify", tag)
        self._journal_.append(("notified", self._running_))
        return super().on_notify(tag)

    def on_first(self, tag):
        self._running_ = ("on_first", tag)
        self._journal_.append(("notified", self._running_))
        return super().on_first(tag)

    def before_commit(self):
        self._running_ = None
        self._journal_.append(("reached", self.context.frontier))
        return super().before_commit()


class _JournalledWithCommits(_Journalled):
    """Only for an actor that has `after_commit`, since having it keeps an actor from running ahead."""

    def after_commit(self):
        if self._own_.unflushed:
            raise Violation(f"told too soon: {self.context.name} got after_commit while a commit was not durable")
        return super().after_commit()


@cache
def _journalled_class(kind):
    mixin = _Journalled if kind.after_commit is Actor.after_commit else _JournalledWithCommits
    return type(kind.__name__, (mixin, kind), {"__qualname__": kind.__qualname__})


def journalled(program, histories):
    """The same program, whose actors write to `histories`."""
    actors = {name: copy.copy(actor) for name, actor in program.actors.items()}
    for name, actor in actors.items():
        actor._spec_, actor._specs_ = program.graph.actors[name], lambda: program.graph.actors.values()
        actor.__class__ = _journalled_class(type(actor))
        actor._histories_ = lambda: histories  # a function, so that the actor's copies share it
    return replace(program, actors=actors)
