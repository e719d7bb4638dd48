"""The actor that runs one worker of a worker program.

The user's `main` is ordinary blocking code, while an actor must return from its callbacks in order to commit. So `main`
runs in a thread of its own, which is paused at each action until the actor has finished that action.
"""

import hashlib
import queue
import threading
import weakref
from collections.abc import Callable, Collection
from typing import Any, cast

import msgspec

from iceflow.codec.batch import RecordBatch
from iceflow.codec.keys.groups import group_owners, key_group
from iceflow.codec.messages import encode
from iceflow.model.errors import FlowError
from iceflow.model.graph import InstanceId
from iceflow.model.resuming.fingerprint import Fingerprint
from iceflow.model.tags import Tag
from iceflow.operators.basic import Operator
from iceflow.programs.nested import LogBatch, NestedFlow
from iceflow.runtime.actors.program import Program
from iceflow.state.containers import StateList

CACHED, COLLECTED = "cached", "collected"  # the two tables of actions' results

_COMMIT_SECONDS = 0.2  # a series of actions that need no other worker is committed this often
_END = "the end of the program"


class Action(msgspec.Struct, frozen=True):
    """A call of `cache`, `collect` or `sink`, or the end of `main`, which has no program."""

    kind: str
    program: Program | None = None
    together: bool = False  # it returns only when it has finished on every worker
    live: Collection[int] = ()  # the numbers of the earlier actions whose cached records can still be read


Perform = Callable[[Action], None]  # `main`'s thread calls this, and it returns when the action has finished


class _Abandoned(BaseException):
    """Raised in `main`'s thread, to end it, when its worker stops."""


class _Coroutine:
    """Runs a plain function in a thread, but only while the caller of `resume` waits for it."""

    def __init__(self, function: Callable[[Perform], None]) -> None:
        go: queue.SimpleQueue[bool] = queue.SimpleQueue()  # True to run on, False to end
        back: queue.SimpleQueue[Action | BaseException] = queue.SimpleQueue()
        self._go, self._back = go, back
        self.close = weakref.finalize(self, go.put, False)

        def pause(action: Action | None) -> None:
            if action is not None:
                back.put(action)
            if not go.get():
                go.put(False)  # in case `main` catches the exception and calls another action
                raise _Abandoned

        def run() -> None:
            try:
                pause(None)
                function(pause)
                back.put(Action(_END, together=True))
            except BaseException as error:
                back.put(error)

        threading.Thread(target=run, name="main", daemon=True).start()

    def resume(self) -> Action:
        """Let the function run until its next action, and return that. Raise whatever the function raises."""
        self._go.put(True)
        result = self._back.get()
        if isinstance(result, BaseException):
            raise result
        return result


class ProgramWorker(Operator):
    """Runs `main` until it calls an action, runs that action as a nested flow, and so on until `main` returns.

    Actions are numbered from 1. Each has a fingerprint of its graph and of all earlier actions, which shows when two
    workers, or two starts of one worker, have called different actions.

    The state holds the number of finished actions, their results, the action under way and messages for later ones.
    After a restart `main` runs again from its start, and the finished actions return at once.

    Workers send each other `[sender, action number, fingerprint, content]`. The content is a `LogBatch`, or the kind of
    an action that the sender has finished. They use edges between peers, which have no backpressure and no progress
    tracking, so each worker's last message says that it has ended.
    """

    outputs = ("one", "all")  # to the worker that owns the key, and to all other workers

    def __init__(self, main: Callable[["ProgramWorker", Perform], None], title: str) -> None:
        self._main = main
        self._title = title

    def describe(self) -> str:
        return f"program {self._title}"

    def on_start(self) -> None:
        main, worker = self._main, weakref.proxy(self)  # the thread must not keep this actor alive
        self._coroutine = _Coroutine(lambda pause: main(worker, pause))
        self._saved = self.state.as_dict("program")
        self._inbox = self.state.as_list("inbox")
        # The name of each table of cached records, with the number of the action that made it.
        self._caches = {name: int(name.split()[1]) for name in self.state.names_in_use()[0] if name.startswith(CACHED)}
        self._number, self._fingerprint = 0, b""
        self._action: Action | None = None
        self._nested: NestedFlow | None = None
        self._uncommitted: list[NestedFlow] = []  # finished actions whose last turns are not committed yet
        self._sent = False  # a message was sent since the last commit
        others = [worker for worker in range(1, self.context.instances + 1) if worker != self.context.instance]
        self._keys: dict[int, int] = {}  # for each other worker, a key that the output `one` routes to it
        key = 0
        while len(self._keys) < len(others):
            self._keys.setdefault(others[group_owners(len(others))[key_group(key)]], key)
            key += 1
        self.context.hold(self.context.first_tag())
        self.context.wake_after(0)
        if self.context.taken_over and not self._saved.get("ended"):
            self._open_action()

    @property
    def began_in_format(self) -> int | None:
        """The format of the program's first commit, if that was an earlier one than today's."""
        return cast(int | None, self._saved.get("began in format"))

    def running(self) -> InstanceId:
        """Return the nested instance whose turn it is."""
        assert self._nested is not None and self._nested.running is not None
        return self._nested.running

    def store(self, table: str, batch: RecordBatch) -> None:
        """Add a batch to the result of the action under way, for the nested instance whose turn it is."""
        instance = self.running().number
        value = batch.without_times().to_value()
        self._result(table, self._number, instance).append((batch.tag.epoch, batch.tag.dimensions, value))
        if table == CACHED:
            self._caches[_cache_name(self._number, instance)] = self._number

    def stored(self, table: str, action: int, instance: int) -> list[RecordBatch]:
        """Return what `store` was given for one instance in one action. The records are not copied."""
        rows = self._result(table, action, instance).peek_items()
        return [RecordBatch.from_value(value, Tag(epoch, (), dimensions)) for epoch, dimensions, value in rows]

    def _result(self, table: str, action: int, instance: int) -> StateList:
        # Each cached result is a table of its own, so that dropping short-lived ones never rewrites a long-lived one.
        if table == CACHED:
            return self.state.as_list(_cache_name(action, instance))
        return self.state.as_list(table, key=(action, instance))

    def on_recv(self, port: str, records: list[Any], tag: Tag) -> None:
        self._go_on([message for _, message in records])

    def on_wake(self) -> None:
        self._go_on([])

    def before_commit(self) -> None:
        if self._nested is not None:
            self._nested.save()

    def after_commit(self) -> None:
        self._sent = False
        for nested in [*self._uncommitted, *([self._nested] if self._nested else [])]:
            nested.after_commit()
        self._uncommitted.clear()

    def on_stop(self) -> None:
        self._coroutine.close()
        if self._nested is not None:
            self._nested.stop()

    def _go_on(self, messages: list[Any]) -> None:
        """Run actions until one has to wait or it is time to commit. Keep the messages that are for later actions."""
        started = self.context.now()
        while not self._saved.get("ended"):
            if (action := self._action) is None:
                # Messages leave only with a commit. Other workers may be waiting, so commit before the next action.
                if self._sent or self.context.now() - started > _COMMIT_SECONDS:
                    self.context.wake_after(0)
                    break
                action = self._begin()
            messages = [message for message in messages if not self._take(action, message)]
            if not self._advance(action):
                break
            self._finish(action)
        if messages and not self._saved.get("ended"):
            self._inbox.extend(messages)

    def _begin(self) -> Action:
        """Run `main` up to its first unfinished action, start that, and drop the caches that are no longer used."""
        begun = self._saved.get("begun", 0)
        while True:
            action = self._coroutine.resume()
            self._number += 1
            facts = Fingerprint.of(action.program.graph).outline() if action.program else None
            self._fingerprint = hashlib.sha256(self._fingerprint + encode([action.kind, facts])).digest()[:8]
            differs = self._number == begun and self._fingerprint != self._saved["fingerprint"]
            ends_early = self._number < begun and action.kind == _END
            if differs or ends_early:
                raise FlowError(
                    f"after a restart, the program's first {begun} actions are not those that it called before; "
                    f"which actions `main` calls may depend only on its parameters and on what actions return"
                )
            if self._number > self._saved.get("finished", 0):
                break
        self._saved.update(begun=self._number, fingerprint=self._fingerprint)
        for name, number in list(self._caches.items()):
            if number < self._number and number not in action.live:
                del self._caches[name]
                self.state.drop(name)
        if action.program is not None:
            label, rows, resumed = f"action-{self._number}", self.state.on_disk("action"), self._number == begun
            self._nested = NestedFlow(action.program, label, self.context, rows, self._send, resumed=resumed)
        self._action = action
        kept = [message for message in self._inbox.peek_items() if not self._take(action, message)]
        if len(kept) < len(self._inbox):
            self._inbox[:] = kept
        return action

    def _open_action(self) -> None:
        """Open the connectors of the first unfinished action, since a takeover can wait only in its first turn."""
        try:
            self._begin()
            if self._nested is not None:
                self._nested.open()
        except BaseException:
            self.on_stop()
            raise

    def _advance(self, action: Action) -> bool:
        """Do as much of the action as is possible now, and return whether it has finished."""
        if (nested := self._nested) is not None:
            if (wait := nested.run()) is not None:
                self.context.wake_after(wait)
            if not nested.finished:
                return False
        if not action.together:
            return True
        finished_at = self.state.as_set("finished at")
        if self.context.instance not in finished_at:
            finished_at.add(self.context.instance)
            self._send(list(self._keys), action.kind)
        return len(finished_at) == self.context.instances

    def _take(self, action: Action, message: Any) -> bool:
        """Use a message from another worker, or return False if it is for a later action."""
        sender, number, fingerprint, content = message
        differs = number == self._number and fingerprint != self._fingerprint
        ended_early = number < self._number and content == _END
        if differs or ended_early:
            raise FlowError(
                f"workers {sender - 1} and {self.context.instance - 1} have called different actions by their "
                f"action number {number} (here it has come to {action.kind}); every worker must call the same ones, "
                f"on the same steps and in the same order"
            )
        if number == self._number and isinstance(content, str):
            self.state.as_set("finished at").add(sender)
        elif number == self._number:
            assert self._nested is not None
            self._nested.deliver(LogBatch(*content))
        return bool(number <= self._number)

    def _finish(self, action: Action) -> None:
        if self._nested is not None:
            self._nested.close()
            self._uncommitted.append(self._nested)
        if action.together:
            self.state.drop("finished at")
        self._saved["finished"] = self._number
        self._action = self._nested = None
        if action.kind == _END:
            self._saved["ended"] = True
            self._inbox.clear()
            self.context.hold(None)
        else:
            self.context.count("actions")

    def _send(self, workers: list[int], content: LogBatch | str) -> None:
        context = self.context
        message = [context.instance, self._number, self._fingerprint, content if type(content) is str else [*content]]
        if len(workers) < context.instances - 1:
            context.send_by("one", [(self._keys[worker], message) for worker in workers], context.first_tag())
        elif workers:
            context.send_by("all", [[None, message]], context.first_tag())
        self._sent |= bool(workers)


def _cache_name(action: int, instance: int) -> str:
    return f"{CACHED} {action} {instance}"
