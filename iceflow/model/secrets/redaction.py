"""Keeping passwords and tokens out of messages, logs and a flow's fingerprint.

Patterns alone are not enough, since a user's code may quote a secret in any context. So the process also remembers the
secrets that it was given, and searches for those.

A fingerprint is stored and sent to other nodes. Nothing that is derived from a secret stays in it, so a flow with a new
password is still the same flow. It holds the `repr` of each value, so that is what `without_secrets` works on.
"""

import ast
import logging
import re
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from iceflow.model.secrets.patterns import (
    MASK,
    is_distinctive,
    is_secret,
    may_hold_secret,
    spans_in_text,
    spans_in_value,
)

_SHORTEST_CHARACTERS = 3  # a shorter secret cannot be told from the rest of a message

_known: set[str] = set()  # it only grows, by a few entries for each flow that this process loads


def remember(secrets: Iterable[str]) -> None:
    """Hide these secrets in all later messages and log records, also where they appear escaped or URL-encoded."""
    for secret in secrets:
        if len(secret) >= _SHORTEST_CHARACTERS and secret != MASK:
            raw = secret.encode(errors="backslashreplace")
            _known.update((secret, repr(secret)[1:-1], repr(raw)[2:-1], unquote(secret), quote(raw), quote_plus(raw)))
            _redact_logs()


def remember_parameters(params: Mapping[str, str]) -> None:
    """Remember the secrets in parameters that are still text, as on the command line."""
    remember(text[start:end] for name, text in params.items() for start, end in spans_in_value(name, text))


def known_secrets() -> list[str]:
    return list(_known)


def redact(text: str) -> str:
    """Hide the secrets in one of IceFlow's own messages. A password that is a plain word stays, as it may be a name."""
    return _masked(text, [*spans_in_text(text), *_occurrences(text, filter(is_distinctive, known_secrets()))])


def redact_quoted(text: str) -> str:
    """Hide the secrets in text that a user wrote or their code raised, where even a plain word may be the password."""
    return _masked(text, [*spans_in_text(text), *_occurrences(text, known_secrets())])


def redact_known(text: str) -> str:
    """Hide only the secrets that the flow was given. This is for text that becomes part of a record."""
    return _masked(text, _occurrences(text, known_secrets())) if _known else text


def _masked(text: str, spans: Iterable[tuple[int, int]]) -> str:
    """Return `text` with one mask in place of each group of overlapping spans."""
    parts, position = [], 0
    for start, end in sorted(spans):
        if start >= position:
            parts += [text[position:start], MASK]
        position = max(position, end)
    return "".join(parts) + text[position:]


def _occurrences(text: str, secrets: Iterable[str]) -> list[tuple[int, int]]:
    """Return the spans of these secrets in `text`. A plain word counts only where it is a whole word."""
    patterns = (
        re.escape(secret) if is_distinctive(secret) else rf"(?<![^\W_]|<){re.escape(secret)}(?![^\W_])"
        for secret in secrets
        if secret and secret in text
    )
    return [match.span() for pattern in patterns for match in re.finditer(pattern, text)]


@cache
def _redact_logs() -> None:
    """Redact each log record as it is made, which covers every logger and handler. It takes effect once."""
    make_record = logging.getLogRecordFactory()

    def make_redacted_record(*arguments: Any, **options: Any) -> logging.LogRecord:
        record = make_record(*arguments, **options)
        try:
            message = record.getMessage()
            trace = logging.Formatter().formatException(record.exc_info) if record.exc_info else ""
        except Exception:  # the handler reports a bad call
            return record
        is_ours = str(record.name).partition(".")[0] == "iceflow"
        if (redacted := redact(message) if is_ours else redact_quoted(message)) != message:
            record.msg, record.args = redacted, None
        if (redacted := redact_quoted(trace)) != trace:
            record.exc_info, record.exc_text = None, redacted
        return record

    logging.setLogRecordFactory(make_redacted_record)


def without_secrets(name: str, written: str, others: Iterable[str] = ()) -> str:
    """Mask the secrets in `written`, the `repr` of the value called `name`, and remember to hide them in messages.

    `others` are secrets from elsewhere that the value may contain.
    """
    hidden, secrets = separate(name, written, others)
    remember(secrets)
    return hidden


def separate(name: str, written: str, others: Iterable[str] = ()) -> tuple[str, list[str]]:
    """Return what `without_secrets` does, and the secrets that it found. They are not remembered."""
    name = name.partition(" of ")[0].rpartition(".")[2]  # of a config's `step.argument` or `epoch of step`
    masker = _Masker([secret for secret in others if repr(secret)[1:-1] in written or secret in written])
    if not masker.others and not may_hold_secret(name + written):
        return written, []
    try:
        tree = masker.mask(name, ast.parse(written, mode="eval").body)
        return (ast.unparse(tree) if masker.found else written), masker.found
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # a `repr` need not be Python
        spans = [(0, len(written))] if is_secret(name, written) else list(spans_in_text(written))
        spans += _occurrences(written, masker.others)
        return _masked(written, spans), [written[start:end] for start, end in spans]


class _Masker:
    """Masks the constants in an expression. Each is judged by the name of the nearest key or keyword that holds it."""

    def __init__(self, others: list[str]) -> None:
        self.others = others
        self.found: list[str] = []

    def mask(self, name: str, node: ast.expr) -> ast.expr:
        match node:
            case ast.Constant(value=value):
                text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
                if spans := [*spans_in_value(name, text), *_occurrences(text, self.others)]:
                    self.found += [text[start:end] for start, end in spans]
                    return ast.Constant(_masked(text, spans))
            case ast.Dict(keys=keys, values=values):
                names = [str(key.value) if isinstance(key, ast.Constant) else "" for key in keys]
                node.values = list(map(self.mask, _names_within(name, names), values))
            case ast.Call(args=arguments, keywords=keywords):
                node.args = [self.mask(name, argument) for argument in arguments]
                for inner, keyword in zip(_names_within(name, [k.arg or "" for k in keywords]), keywords, strict=True):
                    keyword.value = self.mask(inner, keyword.value)
            case ast.List(elts=items) | ast.Tuple(elts=items) | ast.Set(elts=items):
                node.elts = [self.mask(name, item) for item in items]
        return node


def _names_within(outer: str, names: list[str]) -> list[str]:
    """Return the names by which to judge the parts of a container called `outer`, whose own keys are `names`.

    Everything in a container such as `credentials` is secret, unless its keys tell which of its parts are.
    """
    is_all_secret = is_secret(outer, "any") and not any(is_secret(name, "any") for name in names)
    return [outer] * len(names) if is_all_secret else names


def comparable(fact: str | None) -> str | None:
    """Return a value without its masks, so that it makes no difference whether a password is given at all."""
    return "None" if fact == repr(MASK) else fact and fact.replace(f":{MASK}@", "@")
