"""Showing text that came from records, file names, users' exceptions or other nodes.

Such text must not steer a terminal, reverse the direction of writing, break XML, or pass for a line of our own.
Each function here leaves its own results as they are, so text may go through it on several nodes.
"""

import logging

_CONTINUATION = "  | "


def harmless(text: str) -> str:
    """One line, with each character that is not printable written as Python's escape for it."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def harmless_lines(text: str) -> list[str]:
    return [harmless(line) for line in text.split("\n")]


def harmless_message(text: str) -> str:
    """A message that may have several lines. All but the first are marked, so that none looks like a new message."""
    first, *others = harmless_lines(text)
    return "\n".join([first, *map(_continued, others)])


def make_record_harmless(record: logging.LogRecord) -> bool:
    """A filter for a logger, so that it also covers the handlers which a user's program has set up."""
    try:
        message = record.getMessage()
    except Exception:  # a handler reports a message that cannot be formatted, where a filter would raise
        return True
    if not message.isprintable():
        record.msg, record.args = harmless_message(message), None
    if record.exc_info and not record.exc_text:
        record.exc_text = logging.Formatter().formatException(record.exc_info)
    if record.exc_text:
        record.exc_text = "\n".join(map(_continued, harmless_lines(record.exc_text)))
    return True


def _continued(line: str) -> str:
    return line if line.startswith(_CONTINUATION) else _CONTINUATION + line
