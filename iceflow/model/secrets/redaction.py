"""Keeping passwords and tokens out of messages and logs.

Patterns alone are not enough, since a user's code may quote a secret in any context. So the process also remembers the
secrets that it was given, and searches for those.
"""

import logging
import re
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from iceflow.model.secrets.patterns import MASK, is_distinctive, spans_in_text, spans_in_value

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
    return _redact(text, filter(is_distinctive, known_secrets()))


def redact_quoted(text: str) -> str:
    """Hide the secrets in text that a user wrote or their code raised, where even a plain word may be the password."""
    return _redact(text, known_secrets())


def redact_known(text: str) -> str:
    """Hide only the secrets that the flow was given. This is for text that becomes part of a record."""
    return masked(text, occurrences(text, known_secrets())) if _known else text


def masked(text: str, spans: Iterable[tuple[int, int]]) -> str:
    """Return `text` with one mask in place of each group of overlapping spans."""
    parts, position = [], 0
    for start, end in sorted(spans):
        if start >= position:
            parts += [text[position:start], MASK]
        position = max(position, end)
    return "".join(parts) + text[position:]


def occurrences(text: str, secrets: Iterable[str]) -> list[tuple[int, int]]:
    """Return the spans of these secrets in `text`. A plain word counts only where it is a whole word."""
    patterns = (
        re.escape(secret) if is_distinctive(secret) else rf"(?<![^\W_]|<){re.escape(secret)}(?![^\W_])"
        for secret in secrets
        if secret and secret in text
    )
    return [match.span() for pattern in patterns for match in re.finditer(pattern, text)]


def _redact(text: str, secrets: Iterable[str]) -> str:
    return masked(text, [*spans_in_text(text), *occurrences(text, secrets)])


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
