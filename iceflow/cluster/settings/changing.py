"""The admin's side of `iceflow set`.

The admin has none of the flow's code, so it first proposes the values, and the nodes check them. Only if none objects
does it sign an assignment, and hand that to every node. Its version is the time in microseconds, or more if any node
has a version as high. So neither a wrong clock nor a node that is down keeps a new value from winning.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from iceflow.cluster.access import ONLY_ADMINS, RunAccess
from iceflow.cluster.inquiries import MAX_TEXT_BYTES, Inquiry
from iceflow.cluster.settings.assignments import sign_assignment
from iceflow.cluster.settings.messages import ASSIGN, PROPOSE, Confirmation, Judgement, NewValues, Proposal
from iceflow.codec.messages import encode
from iceflow.model.errors import ConfigError, IceFlowError

_PATIENCE_SECONDS = 3.0  # a node that is silent for this long counts as down
_ATTEMPTS = 4  # to outrank the values that other admins are setting at the same time


class SettingsChanged(NamedTuple):
    """The outcome of a change that at least one node has stored."""

    shown: dict[str, Any]  # the new values as JSON data, with secrets masked
    unconfirmed: list[str]  # the nodes that did not answer; they get the values from the others
    ignoring: list[str]  # the nodes whose code cannot use some of the values


class SettingsChange:
    """Gives settings new values, and calls `done` when the nodes that are up use them, or with the refusal.

    `members` has the certificates of the nodes to begin with, by name. Those nodes name any others.
    """

    def __init__(
        self,
        access: RunAccess,
        admin: str,
        members: Mapping[str, bytes],
        texts: Mapping[str, str],
        done: Callable[[SettingsChanged | IceFlowError], None],
    ) -> None:
        _check_size(texts)
        self._access = access
        self._admin = admin
        self._members = dict(members)
        self._texts = texts
        self._done = done
        self._inquiry: Inquiry[Any, Any] = Inquiry(
            *(access, admin, PROPOSE, Proposal(dict(texts)), members, self._on_judgements),
            patience=_PATIENCE_SECONDS,
            is_enough=lambda judgement: True,
        )

    def cancel(self) -> None:
        self._inquiry.cancel()

    def _on_judgements(self, judgements: dict[str, Judgement]) -> None:
        try:
            values = _agreed_values(self._texts, judgements)
            _check_size(values)
        except IceFlowError as error:
            self._done(error)
            return
        for judgement in judgements.values():
            self._members = judgement.members | self._members
        self._assign(values, max(judgement.version for judgement in judgements.values()), _ATTEMPTS)

    def _assign(self, values: dict[str, tuple[str, str]], highest_version: int, attempts: int) -> None:
        access, admin = self._access, self._admin
        version = max(highest_version + 1, int(access.endpoint.clock.wall() * 1e6))
        given = NewValues(sign_assignment(access, admin, version, values))
        done = partial(self._on_confirmations, values, attempts - 1)
        self._inquiry = Inquiry(access, admin, ASSIGN, given, self._members, done, patience=_PATIENCE_SECONDS)

    def _on_confirmations(
        self, values: dict[str, tuple[str, str]], attempts: int, answers: dict[str, Confirmation]
    ) -> None:
        stored = {node: answer for node, answer in sorted(answers.items()) if answer.refused is None}
        outranked_by = max((answer.outranked_by or 0 for answer in stored.values()), default=0)
        if outranked_by and attempts:
            self._assign(values, outranked_by, attempts)
        elif outranked_by:
            self._done(IceFlowError("another admin keeps changing the same settings; see `iceflow status`"))
        elif stored:
            shown = {name: value for answer in stored.values() for name, value in answer.shown.items()}
            ignoring = [node for node, answer in stored.items() if answer.shown.keys() != values.keys()]
            self._done(SettingsChanged(shown, sorted(self._members.keys() - stored.keys()), ignoring))
        elif answers:
            self._done(IceFlowError(f"refused: {next(iter(answers.values())).refused}"))
        else:
            self._done(IceFlowError("no node confirmed the new values, though one may have them; set them again"))


def _check_size(values: Mapping[str, object]) -> None:
    if (size := len(encode(values))) > MAX_TEXT_BYTES:
        longest = max(values, key=lambda name: len(encode(values[name])))
        raise ConfigError(
            f"these settings have {size:,} bytes, and one command takes at most {MAX_TEXT_BYTES:,}; set "
            f"{longest[:100]!r} by itself, or give the flow such a value as a table for `lookup`"
        )


def _agreed_values(texts: Mapping[str, str], judgements: dict[str, Judgement]) -> dict[str, tuple[str, str]]:
    """Return the text and the type's name of each value, or raise why nothing is set."""
    if not judgements:
        raise IceFlowError("no node answered, so nothing was set; see `iceflow status`")
    refusals = {node: judgement.refused for node, judgement in sorted(judgements.items()) if judgement.refused}
    for node, reason in refusals.items():
        if reason == ONLY_ADMINS:
            raise IceFlowError(f"refused: {reason}")
        raise ConfigError(reason if len(refusals) == len(judgements) else f"on node {node!r}, {reason}")
    values = {}
    for name, text in texts.items():
        types = {judgement.type_names.get(name, ""): node for node, judgement in sorted(judgements.items())}
        if len(types) > 1:
            found = " and ".join(f"{kind} on node {node!r}" for kind, node in types.items())
            raise ConfigError(f"setting {name!r} has the type {found}; set it when all nodes run the same code")
        values[name] = (text, next(iter(types)))
    return values
