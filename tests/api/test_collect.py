"""`collect`, `cache` and lazy evaluation, in real processes."""

import asyncio
import operator
import os
import random
import signal
import subprocess
import sys

import pytest

import iceflow as ice
from iceflow.config.target import load_target


def test_collect_runs_only_what_it_needs_and_the_sinks(tmp_path):
    flow = ice.Flow("test")
    numbers = flow.source(ice.io.Items(range(5)))
    numbers.map(lambda n: 1 / 0)
    numbers.map(lambda n: 1 / 0, name="unused", instances=2)
    numbers.reduce(operator.add).sink(ice.io.Lines(tmp_path / "sum"))
    squares = numbers.map(lambda n: (n, {n * n}), instances=3)
    assert list(tmp_path.iterdir()) == []
    assert sorted(squares.collect(workers=2)) == [(n, {n * n}) for n in range(5)]
    assert (tmp_path / "sum").read_text() == "10\n"
    assert numbers.filter(lambda n: n > 9).collect() == []


def test_a_cached_tset_is_computed_once_for_all_later_runs_and_keeps_its_epochs():
    flow = ice.Flow("test")
    drawn = flow.source(ice.io.Items(range(20)), epoch=lambda n: n // 10).map(lambda n: random.random(), instances=2)
    cached = drawn.cache()
    first = sorted(cached.collect(workers=2))
    assert len(first) == 20
    assert sorted(cached.collect()) == first
    assert cached.gather().map(len).collect() == [10, 10]
    assert sorted(drawn.collect()) != first


def test_a_cache_is_replayed_over_several_commits_and_once_through_a_kill(tmp_path, monkeypatch):
    monkeypatch.setattr("iceflow.operators.connectors.spooling._TURN_BYTES", 1)
    calls = tmp_path / "calls"

    def dies_once(n):
        with calls.open("a") as file:
            print(n, file=file)
        if calls.read_text().endswith("\n250\n") and calls.read_text().count("\n250\n") == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return n

    cached = ice.Flow("test").source(ice.io.Items(range(300)), epoch=lambda n: n // 100).cache()
    assert cached.collect() == list(range(300))
    assert cached.map(dies_once).reduce(operator.add).collect() == [4950, 14950, 24950]
    assert 300 < len(calls.read_text().split()) < 500


def test_collect_with_state_gives_the_stored_result_again(tmp_path):
    def drawn():
        flow = ice.Flow("test")
        return flow.source(ice.io.Items(range(3))).map(lambda n: random.random()).cache().collect(state=tmp_path / "s")

    assert drawn() == drawn()


async def test_collect_works_under_a_running_event_loop_as_in_a_notebook():
    await asyncio.sleep(0)
    assert ice.Flow("test").source(ice.io.Items("ab")).gather().map(sorted).collect(timeout=60) == [["a", "b"]]


def test_nothing_runs_in_build(tmp_path):
    (tmp_path / "job.py").write_text(
        "import iceflow as ice\ndef build():\n    return ice.Flow('x').source(ice.io.Items([1])).collect()\n"
    )
    with pytest.raises(ice.ConfigError, match=r"job\.py:3: collect would run the flow"):
        load_target(str(tmp_path / "job.py"), {})


def test_mypy_knows_the_types_of_records(tmp_path, pytestconfig):
    (tmp_path / "typed.py").write_text(
        "from typing import assert_type\n"
        "import iceflow as ice\n"
        "def add(a: int, b: int) -> int: return a + b\n"
        "async def size(word: str) -> int: return len(word)\n"
        "def scale(n: int, by: list[int]) -> float: return n / by[0]\n"
        "words = ice.Flow('x').source(ice.io.Lines('f')).flat_map(lambda line: line.split())\n"
        "counts = words.map(lambda word: (word, 1)).keyed_reduce(add)\n"
        "assert_type(counts.collect(), list[tuple[str, int]])\n"
        "assert_type(words.key_by(len).keyed_gather(), ice.TSet[tuple[int, list[str]]])\n"
        "assert_type(counts.join(counts, 'left'), ice.TSet[tuple[str, tuple[int, int | None]]])\n"
        "sizes = words.map(size).all_reduce(add)\n"
        "assert_type(sizes.map(scale, inputs={'by': sizes.cache()}).gather(), ice.TSet[list[float]])\n"
        "assert_type(sizes.iterate(lambda loop, n: n.map(lambda x: x + 1), 3), ice.TSet[int])\n"
        "words.keyed_reduce(add)  # type: ignore[misc, arg-type, unused-ignore]\n"
        "words.map(lambda word: word + 1)  # type: ignore[operator]\n"
    )
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", tmp_path / "typed.py"]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_named_steps_before_a_filled_cache_do_not_run_again(tmp_path):
    flow = ice.Flow("test")
    cached = flow.source(ice.io.Items([1]), name="read").map(abs, name="costly").cache()
    cached.sink(ice.io.Lines(tmp_path / "out"))
    assert "costly" in flow.run()["actors"]
    assert not {"read", "costly"} & set(flow.run()["actors"])
    assert (tmp_path / "out").read_text() == "1\n"
