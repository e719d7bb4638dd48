"""Odd keys, large records, stated limits and slow steps, between real processes."""

import ast
import contextlib
import hashlib
import textwrap
import time
from random import Random

import pytest

from iceflow.codec.keys.groups import MAX_KEY_NESTING
from iceflow.codec.payload import MAX_BATCH_BYTES
from iceflow.codec.records import MAX_NESTING
from iceflow.model.tags import MAX_TAG_BYTES
from tests.support.runs import Shell, total

PRELUDE = """
import functools, hashlib, operator, os, time
from random import Random
import iceflow as ice

flow = ice.Flow("job", dimensions={"note": ""})
out = ice.io.Lines("out")

def items(records, **options):
    return flow.source(ice.io.Items(records), name="items", **options)

def nested(levels):
    return functools.reduce(lambda inner, _: (inner,), range(levels), 1)

def build():
    return flow
"""


def start(shell, code, *arguments):
    return shell.run(shell.write("job.py", PRELUDE + textwrap.dedent(code)), "--workers", 2, *arguments)


def test_keys_that_are_all_false_make_five_groups(shell):
    code = """
        pairs = items([0, "", None, b"", ()] * 4, instances=2).map(lambda key: (key, 1))
        pairs.keyed_reduce(operator.add, instances=3).map(repr).sink(out)
    """
    start(shell, code).finish()
    assert sorted(shell.read("out").splitlines()) == sorted(repr((key, 4)) for key in [0, "", None, b"", ()])


@pytest.mark.parametrize("key", ["[1]", "{1: 2}"])
@pytest.mark.parametrize("step", ["keyed_reduce(operator.add", "stateful(lambda s, v: (s, [v])"])
def test_a_list_or_dict_as_a_key_is_an_error_that_names_the_step_and_the_type(shell, key, step):
    message = start(shell, f"items([({key}, 1)]).{step}, name='tally').sink(out)").finish(1).err
    assert "tally" in message and type(ast.literal_eval(key)).__name__ in message


def test_records_of_up_to_50_megabytes_arrive_whole(shell):
    sizes = [9000, 10**6, 50 * 10**6, 1]
    code = f"""
        large = items({sizes}).map(lambda size: Random(size).randbytes(size))
        large.broadcast().map(lambda data: hashlib.sha256(data).hexdigest(), name="hash", instances=2).sink(out)
    """
    assert start(shell, code).finish().err == ""
    digests = [hashlib.sha256(Random(size).randbytes(size)).hexdigest() for size in sizes]
    assert sorted(shell.read("out").split()) == sorted(digests * 2)


LONG_TAG = """
class Tagger(ice.Actor):
    def on_recv(self, port, records, tag):
        self.send_by("out", records, tag.with_(note="x" * 2000))

items([1]).apply(Tagger(), name="step").sink(out)
"""


@pytest.mark.parametrize(
    ("code", "limit"),
    [
        (f"items([{MAX_BATCH_BYTES}]).map(bytes, name='step').sink(out)", f"{MAX_BATCH_BYTES} bytes"),
        ("items([2000]).map(nested, name='step').sink(out)", f"{MAX_NESTING} levels"),
        ("items([99]).key_by(nested).keyed_reduce(max, name='step').sink(out)", f"{MAX_KEY_NESTING} "),
        (LONG_TAG, f"{MAX_TAG_BYTES} bytes"),
    ],
    ids=["record size", "nesting", "key nesting", "tag size"],
)
def test_what_is_past_a_stated_limit_is_refused_by_name(shell, code, limit):
    message = start(shell, code).finish(1).err
    assert f"limit of {limit}" in message and "step" in message


def test_a_slow_sink_holds_a_fast_source_back_and_loses_nothing(shell):
    code = """
        class Slow(ice.io.Sink):
            def write(self, records, tag):
                while not os.path.exists("go"):
                    time.sleep(0.01)
                with open("out", "a") as file:
                    file.writelines(f"{number}\\n" for number, _ in records)

        padded = items(((n, os.urandom(1000)) for n in range(30_000)), buffer_bytes="256kB")
        padded.map(tuple, name="relay", buffer_bytes="256kB").sink(Slow(), buffer_bytes="256kB")
    """
    run, sent = start(shell, code, "--state", "state"), []

    def has_levelled_off():
        if report := shell.status("job", "--state", "state"):
            sent.append(total(report, "items", "records_out"))
        return len(sent) > 2 and sent[-1] == sent[-3] > 0

    run.until(has_levelled_off)
    assert sent[-1] < 5000  # of a kilobyte each: the buffers, and a batch at each step
    shell.write("go", "")
    run.finish()
    assert shell.read("out").split() == list(map(str, range(30_000)))


@pytest.fixture(scope="module", autouse=True)
def blocked(tmp_path_factory):
    """A run whose callback blocks until there is a file `go`. It waits while the tests above run."""
    code = """
        def slow(n):
            if n == 0:
                with open("calls", "a") as file:
                    file.write("x")
                while not os.path.exists("go"):
                    time.sleep(0.1)
            return n

        items(range(20_000)).map(slow, name="slow").sink(out)
    """
    with contextlib.closing(Shell(tmp_path_factory.mktemp("blocked"))) as shell:
        run = start(shell, code, "--state", "state")
        run.until(lambda: shell.read("calls"))
        yield shell, run, time.monotonic()


def test_a_callback_that_blocks_for_30_seconds_loses_nothing_and_its_node_answers(blocked):
    shell, run, since = blocked
    time.sleep(max(since + 30 - time.monotonic(), 0))
    report = run.until(lambda: shell.status("job", "--state", "state"))
    assert all(node["alive"] for node in report["nodes"].values()) and not report["done"]
    shell.write("go", "")
    (warning,) = run.finish().err.splitlines()
    assert "step 'slow': a call has not returned" in warning
    assert (shell.read("out").split(), shell.read("calls")) == (list(map(str, range(20_000))), "x")
