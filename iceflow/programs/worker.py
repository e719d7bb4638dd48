"""The actor that runs one worker of a worker program."""

import hashlib
import queue
import threading
import weakref
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

from iceflow.codec.keys.groups import group_owners, key_group
from iceflow.codec.messages import dump
from iceflow.model.errors import FlowError
from iceflow.model.fingerprint import Fingerprint
from iceflow.model.tags import Tag
from iceflow.operators.basic import Operator
from iceflow.programs.nested import Nested, Parcel
from iceflow.runtime.actors.program import Program
from iceflow.state.containers.state_list import StateList
from iceflow.store.batch import WriteBatch

_COMMIT_SECONDS = 0.2  # actions that need no other worker are committed this often
_END = "the end of the program"


@dataclass(frozen=True)
class Action:
    kind: str
    program: Program | None = None
    together: bool = False  # it returns only when it has finished on every worker
    live: Collection[int] = ()  # the earlier actions whose cached records can still be used


class _Abandoned(BaseException):
    """Unwinds `main` when its worker stops."""


class _Coroutine:
    """Runs a plain function in a thread, but only while the caller of `resume` waits for it."""

    def __init__(self, function: Callable[[Callable[[Action], None]], None]) -> None:
        go: queue.SimpleQueue[bool] = queue.SimpleQueue()
        back: queue.SimpleQueue[Action | BaseException] = queue.SimpleQueue()
        self._go, self._back = go, back
        self.close = weakref.finalize(self, go.put, False)

        def pause(action: Action | None) -> None:
            if action is not None:
                back.put(action)
            if not go.get():
                go.put(False)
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
        self._go.put(True)
        result = self._back.get()
        if isinstance(result, BaseException):
            raise result
        return result


class ProgramWorker(Operator):
    """Runs `main` until it calls an action, that action as a nested flow, and so on.

    Actions are numbered, and fingerprinted by their graph and all before it. How many have finished, their results,
    the one under way and its messages are all state, so after a restart `main` runs again and catches up at once.
    The workers talk as peers, so none ever waits for room at another; the last message of each says that it has ended.
    """

    outputs = ("one", "all")

    def __init__(self, main: Callable[["ProgramWorker", Callable[[Action], None]], None], title: str) -> None:
        self._main = main
        self._title = title

    def describe(self) -> str:
        return f"program {self._title}"

    def on_start(self) -> None:
        main, worker = self._main, weakref.proxy(self)  # so that the thread does not keep its own owner alive
        self._coroutine = _Coroutine(lambda pause: main(worker, pause))
        self._saved = self.state.as_dict("program")
        self._number, self._fingerprint = 0, b""
        self._action: Action | None = None
        self._nested: Nested | None = None
        self._unsettled: list[Nested] = []
        self._sent = False
        others = [worker for worker in range(1, self.context.instances + 1) if worker != self.context.instance]
        self._keys: dict[int, int] = {}  # for each other worker, a key that leads to it
        key = 0
        while len(self._keys) < len(others):
            self._keys.setdefault(others[group_owners(len(others))[key_group(key)]], key)
            key += 1
        self.context.hold(self.context.first_tag())
        self.context.wake_after(0)

    def keep(self, table: str, batch: Any) -> None:
        """Add to the result of the action under way, for the nested instance whose turn it is.

        Each cached result has a name of its own, so that those which come and go never get a lasting one rewritten.
        """
        assert self._nested is not None and self._nested.running is not None
        self._result(table, self._number, self._nested.running.number).append(batch)
        if table == "cached":
            self.state.as_set("caches").add((self._number, self._nested.running.number))

    def kept(self, table: str, action: int, instance: int) -> Iterable[Any]:
        return self._result(table, action, instance).peek_items()

    def _result(self, table: str, action: int, instance: int) -> StateList:
        if table == "cached":
            return self.state.as_list(f"cached {action} {instance}")
        return self.state.as_list(table, key=(action, instance))

    def on_recv(self, port: str, records: list[Any], tag: Tag) -> None:
        self.state.as_list("inbox").extend(message for _, message in records)
        self.on_wake()

    def on_wake(self) -> None:
        started = self.context.now()
        while not self._saved.get("ended"):
            # Others may be waiting for what has been sent, so commit that before the next action's work.
            if self._action is None and (self._sent or self.context.now() - started > _COMMIT_SECONDS):
                self.context.wake_after(0)
                return
            action = self._action or self._begin()
            if not self._advance(action):
                return
            self._finish(action)
        self.state.drop("inbox")

    def after_commit(self) -> None:
        self._sent = False
        for nested in [*self._unsettled, *([self._nested] if self._nested else [])]:
            nested.after_commit()
        self._unsettled.clear()

    def on_stop(self) -> None:
        self._coroutine.close()
        if self._nested is not None:
            self._nested.stop()

    def _begin(self) -> Action:
        """Let `main` run on to its first action that has not finished."""
        while True:
            action = self._coroutine.resume()
            self._number += 1
            facts = Fingerprint.of(action.program.graph).outline() if action.program else None
            self._fingerprint = hashlib.sha256(self._fingerprint + dump([action.kind, facts])).digest()[:8]
            begun = self._saved.get("begun", 0)
            if (self._number == begun and self._fingerprint != self._saved["fingerprint"]) or (
                self._number < begun and action.kind == _END
            ):
                raise FlowError(
                    f"after a restart, the program's first {begun} actions are not those that it called before; "
                    f"which actions `main` calls may depend only on its parameters and on what actions return"
                )
            if self._number > self._saved.get("finished", 0):
                break
        self._saved.update(begun=self._number, fingerprint=self._fingerprint)
        caches = self.state.as_set("caches")
        for number, instance in [cache for cache in caches if cache[0] < self._number and cache[0] not in action.live]:
            caches.remove((number, instance))
            self.state.drop(f"cached {number} {instance}")
        if action.program is not None:
            rows = self.state.on_disk("action")
            self._nested = Nested(action.program, f"action-{self._number}", self.context, rows, self._send)
        self._action = action
        return action

    def _advance(self, action: Action) -> bool:
        """Do what can be done of the action now. Returns whether it has finished."""
        nested, finished_at = self._nested, self.state.as_set("finished at")
        inbox = self.state.as_list("inbox")
        waiting = list(inbox.peek_items())
        while True:
            left = [kept for message in waiting if (kept := self._take(action, message))]
            if left == waiting:
                break
            waiting = left
        if len(waiting) != len(inbox):
            inbox[:] = waiting
        if nested is not None and (wait := nested.run()) is not None and not nested.finished:
            self.context.wake_after(wait)
        if nested is not None and not nested.finished:
            return False
        if action.together and self.context.instance not in finished_at:
            finished_at.add(self.context.instance)
            self._send(list(self._keys), action.kind)
        return not action.together or len(finished_at) == self.context.instances

    def _take(self, action: Action, message: Any) -> Any:
        """Act on a message, and return what must be kept of it for later."""
        sender, number, fingerprint, content = message
        if (number == self._number and fingerprint != self._fingerprint) or (number < self._number and content == _END):
            raise FlowError(
                f"workers {sender - 1} and {self.context.instance - 1} have called different actions by their "
                f"action number {number} (here it has come to {action.kind}); every worker must call the same ones, "
                f"on the same steps and in the same order"
            )
        if number != self._number:
            return message if number > self._number else None
        if isinstance(content, str):
            self.state.as_set("finished at").add(sender)
            return None
        assert self._nested is not None
        early = self._nested.deliver(Parcel(*content))
        return early and (sender, number, fingerprint, tuple(early))

    def _finish(self, action: Action) -> None:
        if self._nested is not None:
            self._nested.pass_on_counts()
            self._unsettled.append(self._nested)
            leftovers = WriteBatch()
            leftovers.delete_prefix(b"")
            self.state.on_disk("action").commit(leftovers)
        self._saved["finished"] = self._number
        self.state.drop("finished at")
        self._action = self._nested = None
        if action.kind == _END:
            self._saved["ended"] = True
            self.context.hold(None)
        else:
            self.context.count("actions")

    def _send(self, workers: list[int], content: Parcel | str) -> None:
        message = (
            self.context.instance,
            self._number,
            self._fingerprint,
            content if isinstance(content, str) else (*content,),
        )
        if len(workers) == self.context.instances - 1 > 1:
            self.send_by("all", [(None, message)], self.context.first_tag())
        else:
            self.send_by("one", [(self._keys[worker], message) for worker in workers], self.context.first_tag())
        self._sent |= bool(workers)
