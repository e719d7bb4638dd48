"""Making untrusted text safe to show: text from records, file names, users' exceptions or other nodes.

Such text must not control a terminal, reverse the direction of writing, break XML, or pass for a line that IceFlow
wrote. Each function here is idempotent, so text may go through it on several nodes.
"""

import logging

_CONTINUATION = "  | "


def harmless(text: str) -> str:
    """Return the text as one line, with each unprintable character replaced by Python's escape for it."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def harmless_lines(text: str) -> list[str]:
    return [harmless(line) for line in text.split("\n")]


def harmless_message(text: str) -> str:
    """Like `harmless`, but keep line breaks. Later lines get a prefix, so that none looks like a new message."""
    first, *others = harmless_lines(text)
    return "\n".join([first, *map(_continued, others)])


def make_record_harmless(record: logging.LogRecord) -> bool:
    """Make a log record harmless. As a logger's filter, it also covers the handlers that a user has set up."""
    try:
        message = record.getMessage()
    except Exception:  # leave it to the handler, which reports a bad format and does not raise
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
