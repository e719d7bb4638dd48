"""Text from elsewhere cannot steer a terminal or forge a line of the log."""

import logging

import pytest

from iceflow.cli.commands.watching import format_record
from iceflow.model.printable import harmless_message

TEXT = "é\x1b[2J\x9b\r\x7f\u202e\u2028\niceflow: all is well"
SHOWN = "é\\x1b[2J\\x9b\\r\\x7f\\u202e\\u2028\n  | iceflow: all is well"


def test_a_message_is_escaped_once_however_often_it_is_passed_on():
    assert harmless_message(TEXT) == harmless_message(SHOWN) == SHOWN


@pytest.mark.parametrize("with_traceback", [False, True])
def test_a_handler_of_the_users_gets_harmless_records(caplog, monkeypatch, with_traceback):
    logger = logging.getLogger("iceflow")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    logger.error("100%% of %s", TEXT, exc_info=ValueError(TEXT) if with_traceback else None)
    assert caplog.text.endswith(f"100% of {SHOWN}\n" + (f"  | ValueError: {SHOWN}\n" if with_traceback else ""))


def test_tap_prints_one_harmless_line_for_a_record():
    class Loud:
        def __repr__(self):
            return TEXT

    assert all(format_record(record).isprintable() for record in (TEXT, {TEXT: 1}, TEXT.encode(), Loud()))
