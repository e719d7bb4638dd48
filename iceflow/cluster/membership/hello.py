"""Finding the run that is under way, or finding that there is none."""

from collections.abc import Callable
from typing import NamedTuple

from iceflow.cluster.flowgraph.identity import NodeIdentity
from iceflow.codec.messages import Count
from iceflow.model.errors import FlowError
from iceflow.net.clock import Alarm
from iceflow.net.security.signing import Trust
from iceflow.net.transport.endpoint import Endpoint
from iceflow.net.transport.registrar import Registrar
from iceflow.stream.discovery import Answer, Questions, answer_questions
from iceflow.stream.protocol.names import AppNames

_SEARCH_SECONDS = 0.25
_SILENT_QUESTIONS = 6  # a node founds a run when this many in a row, since it could be heard itself, went unanswered
_RIVAL_QUESTIONS = 34  # and this many more once it has seen a node before it in rank, which may merely be busy
_WATCH_SECONDS = 3.0


class HelloAnswer(Answer, kw_only=True):
    """The answer to a `hello` question. A node that has no run yet gives None for the run and its coordinator."""

    run: Count | None = None
    founder: str | None = None
    term: Count
    store: str
    published: Count
    done: bool


class Heard(NamedTuple):
    """A member's answer: its run, and the latest state of the flowgraph that it has published."""

    run: int
    founder: str
    term: int
    node: str
    store: str
    published: int
    done: bool


def hello_questions(
    endpoint: Endpoint, trust: Trust, names: AppNames, on_answer: Callable[[Heard | None], None]
) -> Questions[HelloAnswer]:
    """Ask these `(run, node, store)`: the asker's run or None, and its rank if it could found one, or else "", "".

    Members of any other run answer. So do would-be founders of an earlier rank; for those, and for an answer that was
    refused, `on_answer` gets None.
    """

    def on_fields(answer: HelloAnswer | None) -> None:
        if answer is None or answer.run is None or answer.founder is None:
            on_answer(None)
        else:
            on_answer(Heard(*(getattr(answer, key) for key in Heard._fields)))

    return Questions(endpoint, trust, names.hello, HelloAnswer, on_fields)


class Hello:
    """Asks for a run until the node has one, and from then on answers for it and listens for a second one.

    Of several nodes that could found a run, the one with the least name does. That is a guess about silence, and so it
    cannot prevent two runs across a partition; but nothing of one is ever taken by the other, and when they meet they
    both stop.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        registrar: Registrar,
        trust: Trust,
        identity: NodeIdentity,
        *,
        may_found: bool,
        on_heard: Callable[[Heard], None],
        on_silence: Callable[[], None],
        on_conflict: Callable[[FlowError], None],
    ) -> None:
        self.done = False  # a run that is done conflicts with no other
        self._registrar = registrar
        self._trust = trust
        self._identity = identity
        self._rank = (identity.node, identity.store) if may_found else ("", "")
        self._on_heard = on_heard
        self._on_silence = on_silence
        self._on_conflict = on_conflict
        self._silent = 0
        self._asking = False
        self._confirming = False
        self._names = names = AppNames(identity.app)
        self._questions = hello_questions(endpoint, trust, names, self._hear)
        self._alarm = Alarm(endpoint.clock, self._ask)
        answer_questions(endpoint, trust, names.hello, (Count | None, str, str), self._answer)
        endpoint.on_up(self._forget_silence)

    def start(self, *, asking: bool) -> None:
        """A node that is not `asking` only answers."""
        self._registrar.multicast(self._names.sync)
        self._registrar.register(self._names.sync, self._start_asking if asking else None)

    def close(self) -> None:
        self._asking = False
        self._alarm.cancel()
        self._questions.cancel()

    def _start_asking(self) -> None:
        self._asking = True
        self._alarm.within(0)

    def _forget_silence(self) -> None:
        self._silent = min(self._silent, 0)

    @property
    def _has_heard_nothing(self) -> bool:
        return self._identity.run is None and bool(self._rank[0]) and self._silent >= _SILENT_QUESTIONS

    def _ask(self) -> None:
        if self._has_heard_nothing and not self._confirming:
            self._confirming = True  # the silence may be the forwarder's own, so it must answer a command first
            self._registrar.register(self._names.sync, self._on_confirmed)
        self._silent += 1
        self._questions.ask(self._identity.run, *self._rank)
        self._alarm.within(_SEARCH_SECONDS if self._identity.run is None else _WATCH_SECONDS)

    def _on_confirmed(self) -> None:
        self._confirming = False
        if self._has_heard_nothing:
            self._on_silence()

    def _hear(self, heard: Heard | None) -> None:
        identity = self._identity
        self._forget_silence()  # even a forged answer may have taken the place of a true one
        if heard is None:
            return
        if identity.run is None:
            self._on_heard(heard)
        elif heard.run != identity.run and not heard.done and not self.done:
            self._on_conflict(
                FlowError(
                    f"two runs of this application have met: node {identity.node!r} is in the one that "
                    f"{identity.coordinator!r} founded, and node {heard.node!r} in another that {heard.founder!r} "
                    f"founded. Their results cannot be joined. Keep one, and give the other's nodes new state "
                    f"directories"
                )
            )

    def _answer(self, run: int | None, node: str, store: str) -> Answer | None:
        identity = self._identity
        if identity.run is None:
            if run is not None:
                self._forget_silence()  # there is a run, and its answer may be on the way
            elif node and (node, store) < self._rank:
                self._silent = -_RIVAL_QUESTIONS
            if run is not None or not (self._rank[0] and self._rank < (node, store)):
                return None
        elif run == identity.run:
            return None
        elif run is not None and self._asking and not self._questions.open:
            self._alarm.within(0.1)  # the question proves nothing; an answer to our own would
        return HelloAnswer(
            identity.node,
            self._trust.certificate,
            run=identity.run,
            founder=identity.coordinator,
            term=identity.term,
            store=identity.store,
            published=identity.published,
            done=self.done,
        )
