"""The asker's side of `iceflow get`.

It first asks the instance that owns the key by its hash. If that has no state for it, the key may still be elsewhere:
a rescale may be under way, or the real key may be of a type that hashes differently from its JSON. So all instances
are asked then, and only their answers together prove that there is no such key.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeAlias

from iceflow.cluster.access import RunAccess
from iceflow.cluster.inquiries import MAX_TEXT_BYTES, Inquiry
from iceflow.cluster.inspection.answering import TURN_SECONDS
from iceflow.cluster.inspection.messages import KEY_STATE, KeyAnswer, KeyQuestion
from iceflow.cluster.plan.plan import Plan
from iceflow.codec.keys.groups import group_owners, key_group
from iceflow.model.errors import ConfigError, IceFlowError, RecordError
from iceflow.runtime.diagnostics.key_state import KeyReading, as_key
from iceflow.stream.index.keys import read_key

_PATIENCE_SECONDS = TURN_SECONDS + 1.0


class KeyFound(NamedTuple):
    """A key's state as JSON, by the number of each instance that has some. It is empty if there is no such key."""

    shown: dict[int, str]


class KeyUndecided(NamedTuple):
    """The answers prove nothing yet. Ask again, with a current plan."""

    silent: list[str]  # the nodes that did not answer


KeyOutcome: TypeAlias = KeyFound | KeyUndecided | IceFlowError


class KeySearch:
    """One attempt to find a key's state. `members` has the nodes' certificates, and `key` is as the user wrote it."""

    def __init__(
        self,
        access: RunAccess,
        asker: str,
        plan: Plan,
        members: Mapping[str, bytes],
        step: str,
        key: bytes,
        done: Callable[[KeyOutcome], None],
    ) -> None:
        if len(key) > MAX_TEXT_BYTES:
            raise ConfigError(
                f"that key has {len(key):,} bytes, and one of at most {MAX_TEXT_BYTES:,} can be asked for"
            )
        self._inquire = partial(Inquiry, access, asker, KEY_STATE, patience=_PATIENCE_SECONDS)
        self._members = members
        self._step, self._key = step, key
        self._done = done
        self._hosts = {i.number: plan.owners[i].node for i in plan.ids if i.actor == step and i in plan.owners}
        first = list(self._hosts)
        with suppress(RecordError):  # a JSON object has no hash
            first = [group_owners(plan.counts[step])[key_group(as_key(read_key(key)))] + 1]
        self._inquiry = self._ask(first)

    def cancel(self) -> None:
        self._inquiry.cancel()

    def _ask(self, numbers: list[int]) -> Inquiry[KeyQuestion, KeyAnswer]:
        hosts = {self._hosts[number] for number in numbers if number in self._hosts}
        nodes = {node: self._members[node] for node in hosts if node in self._members}
        done = partial(self._on_answers, numbers, hosts)
        return self._inquire(KeyQuestion(self._step, self._key, numbers), nodes, done, is_enough=_is_conclusive)

    def _on_answers(self, asked: list[int], hosts: set[str], answers: dict[str, KeyAnswer]) -> None:
        readings = {number: reading for answer in answers.values() for number, reading in answer.readings.items()}
        found = {number: reading.shown for number, reading in sorted(readings.items()) if reading.shown is not None}
        if why := next(filter(None, (answer.unsuitable for answer in answers.values())), None):
            self._done(_no_keyed_state(why))
        elif why := next(filter(None, (answer.failure for answer in answers.values())), None):
            self._done(IceFlowError(f"step {self._step!r}: {why}"))
        elif sole := [number for number in found if readings[number].is_sole]:
            self._done(KeyFound({sole[0]: found[sole[0]]}))
        elif not _cover_all_keys(readings):
            if self._hosts.keys() - asked:
                self._inquiry = self._ask(list(self._hosts))
            else:
                self._done(KeyUndecided(sorted(hosts - answers.keys())))
        elif any(reading.has_kept_keys for reading in readings.values()):
            self._done(KeyFound(found))
        else:
            self._done(_no_keyed_state(f"step {self._step!r} has kept no state by key"))


def _is_conclusive(answer: KeyAnswer) -> bool:
    has_the_key = any(reading.shown is not None and reading.is_sole for reading in answer.readings.values())
    return has_the_key or answer.unsuitable is not None


def _cover_all_keys(readings: Mapping[int, KeyReading]) -> bool:
    """Whether every key's owner has answered. They answer at different times, so all must go by the same count."""
    count = readings[1].instances if 1 in readings else None
    return count is not None and all(n in readings and readings[n].instances == count for n in range(1, count + 1))


def _no_keyed_state(why: str) -> ConfigError:
    return ConfigError(
        f"{why}; `iceflow get` reads steps such as stateful, process, keyed_reduce, windows and joins, and actors "
        f"that give their state a key. For a step's output, see `iceflow tap` and `iceflow fetch`"
    )
