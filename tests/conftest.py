import contextlib
import gc
import signal

import pytest

from tests.support.runs import Shell


def pytest_configure():
    # A shell starts background jobs with Ctrl-C ignored, and the processes under test would inherit that.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    # Likewise for `nohup`. A handler keeps these tests alive just as well, and is not inherited.
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: None)


def pytest_collection_finish():
    # Simulations make much garbage, and each full collection would look at all the tests and libraries again.
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture
def shell(tmp_path):
    with contextlib.closing(Shell(tmp_path)) as shell:
        yield shell
