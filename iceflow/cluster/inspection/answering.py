"""A node's side of `iceflow get`."""

from collections.abc import Callable, Mapping
from functools import partial

from iceflow.cluster.inspection.messages import KeyAnswer, KeyQuestion
from iceflow.model.errors import IceFlowError, Malformed
from iceflow.model.graph import InstanceId
from iceflow.model.secrets.redaction import redact_quoted
from iceflow.net.clock import Alarm, Clock
from iceflow.net.security.signing import Signer
from iceflow.runtime.actors.failure import headline
from iceflow.runtime.actors.program import Program
from iceflow.runtime.diagnostics.key_state import KeyReading, read_key_state, why_no_keys
from iceflow.runtime.instance import Instance
from iceflow.stream.index.keys import read_key, spell_key

TURN_SECONDS = 2.0  # the wait for the turns that are under way; then the node answers without those instances


class KeyStateServer:
    """Answers questions about the `instances` that the node hosts, which is a live view."""

    def __init__(self, program: Program, instances: Mapping[InstanceId, Instance], clock: Clock) -> None:
        self._program = program
        self._instances = instances
        self._clock = clock

    def on_question(self, question: KeyQuestion, signer: Signer, reply: Callable[[KeyAnswer], None]) -> None:
        graph, step, key = self._program.graph, question.step, read_key(question.key)
        if step not in graph.actors or spell_key(key) is None:
            raise Malformed("a question about an unknown step, or for a key that is nested too deeply")
        prototype = self._program.actors[step]
        if why := why_no_keys(graph, step, prototype):
            reply(KeyAnswer({}, unsuitable=why))
            return
        answer, awaited = KeyAnswer({}), set[int]()
        sending = Alarm(self._clock, lambda: reply(answer))

        def on_outcome(number: int, outcome: KeyReading | BaseException) -> None:
            if isinstance(outcome, KeyReading):
                answer.readings[number] = outcome
            else:
                answer.failure = _explain(outcome)
            awaited.discard(number)
            if not awaited:
                sending.within(0)

        read = partial(read_key_state, graph, prototype, written=key)
        for number in set(question.instances):
            instance = self._instances.get(InstanceId(step, number))
            if instance is not None and instance.read_committed(read, partial(on_outcome, number)):
                awaited.add(number)
        sending.within(TURN_SECONDS if awaited else 0)


def _explain(error: BaseException) -> str:
    if isinstance(error, IceFlowError):
        return str(error)
    return redact_quoted(f"showing the state of that key raised {headline(error)[:1000]}")
