"""Flows as users write them, and `Flow.run` wherever they call it."""

import json
import textwrap
from collections import Counter

import pytest

from tests.local.tally import FLOWS
from tests.support.runs import ROOT, counts_in

DEMO = ROOT / "apps/demo.txt"
COUNTS = Counter(DEMO.read_text(encoding="utf-8").split())

SQUARES = """
import asyncio, threading, time
import iceflow as ice

def squares(output="-", fn=lambda n: n * n):
    flow = ice.Flow("squares")
    flow.source(ice.io.Items(range(100))).map(fn, name="square", instances=2).sink(ice.io.Lines(output))
    return flow
"""


def script(shell, code):
    return shell.python(SQUARES + textwrap.dedent(code)).finish()


def are_squares(text):
    return sorted(map(int, text.split())) == [n * n for n in range(100)]


def test_the_python_example_counts_words(shell):
    run = shell.run(FLOWS / "count_words.py", "--workers", 2, params={"input": DEMO}).finish()
    assert sorted(map(json.loads, run.out.splitlines())) == sorted(map(list, COUNTS.items()))


def test_the_yaml_example_counts_words(shell):
    assert counts_in(shell.run(FLOWS / "count_words.yaml", params={"input": DEMO}).finish().out) == COUNTS


def test_a_script_without_a_main_guard_runs_lambdas_twice_and_gets_reports(shell):
    code = """
        print("before")
        flow = squares("out")
        print([len(flow.run(workers=workers)["nodes"]) for workers in (1, 3)])
    """
    run = script(shell, code)
    assert (run.out, run.err) == ("before\n[1, 3]\n", "")
    assert are_squares(shell.read("out"))


def test_several_threads_run_flows_at_once(shell):
    code = """
        threads = [threading.Thread(target=squares(name).run, args=(2,)) for name in "abc"]
        for thread in threads:
            thread.start()
    """
    assert script(shell, code).err == ""
    assert all(are_squares(shell.read(name)) for name in "abc")


def test_a_flow_runs_under_an_event_loop_as_in_a_notebook_and_leaves_it_working(shell):
    code = """
        async def cell():
            squares().run(workers=2)
            process = await asyncio.create_subprocess_exec("true")
            assert await process.wait() == await asyncio.to_thread(int) == 0

        asyncio.run(cell())
    """
    run = script(shell, code)
    assert are_squares(run.out) and run.err == ""


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        ("Mine('seven', 7)", "Mine('seven', 7)"),
        ("Fussy('seven', code=7)", "RuntimeError('Fussy: seven')"),
        ("Mine(threading.Lock())", "RuntimeError('Mine: <unlocked"),
        ("SystemExit(3)", "SystemExit(3)"),
    ],
    ids=["plain", "cannot be unpickled", "cannot be pickled", "exit"],
)
def test_flow_error_comes_from_the_users_exception(shell, error, cause):
    code = f"""
        class Mine(Exception): ...

        class Fussy(Exception):
            def __init__(self, text, *, code):
                super().__init__(text)

        def fail(n):
            raise {error}

        try:
            squares(fn=fail).run(workers=2)
        except ice.FlowError as error:
            print(repr(error.__cause__), error, sep="\\n")
    """
    run = script(shell, code)
    assert run.out.startswith(cause) and "'square'" in run.out and "in fail" in run.out
    assert run.err == ""


def test_a_timeout_ends_a_flow_even_in_a_callback_that_never_returns(shell):
    code = """
        try:
            squares(fn=lambda n: time.sleep(3600)).run(workers=2, timeout=0.5)
        except ice.FlowError as error:
            print(type(error.__cause__).__name__, error)
    """
    assert script(shell, code).out == "TimeoutError the flow did not finish within its timeout of 0.5 s\n"


def test_functions_callbacks_sources_and_sinks_may_be_async(shell):
    code = """
        async def later(value):
            await asyncio.sleep(0)
            return value

        async def add(a, b):
            return await later(a + b)

        class Once(ice.io.Source):
            records = list(range(100))

            async def read(self):
                records, self.records = self.records, None
                return await later(records)

        class Sum(ice.Actor):
            async def on_recv(self, port, records, tag):
                self.state.as_list("all", tag=tag).extend(await later(records))
                self.notify_at(tag)

            async def on_notify(self, tag):
                self.send_by("out", await later([sorted(self.state.as_list("all", tag=tag))]), tag)

        class Show(ice.io.Sink):
            async def write(self, records, tag):
                print(*await later(records))

        flow = ice.Flow("async")
        pairs = flow.source(Once()).map(later, instances=2).key_by(lambda n: n % 2)
        pairs.keyed_reduce(add).apply(Sum()).sink(Show())
        flow.run(workers=2)
    """
    assert script(shell, code).out == "[(0, 2450), (1, 2500)]\n"


@pytest.mark.parametrize("arguments", ["workers=0", "workers='2'", "timeout='soon'"])
def test_bad_arguments_are_refused_by_name(shell, arguments):
    code = f"""
        try:
            squares().run({arguments})
        except ice.ConfigError as error:
            print(error)
    """
    assert script(shell, code).out.startswith(arguments.partition("=")[0] + " is a number")


def test_the_example_in_the_manual_runs(shell):
    example = (ROOT / "docs/running.md").read_text().partition("```python\n")[2].partition("```")[0]
    shell.python(example).finish()
    assert sorted(shell.read("squares.txt").split()) == ["0", "1", "4", "9"]


def test_a_failed_run_resumes_once_its_code_is_corrected(shell):
    code = """
        try:
            squares("out", lambda n: n * n // (n != 70)).run(workers=2, state="state")
        except ice.FlowError:
            print(squares("out").run(workers=2, state="state")["done"])
    """
    assert script(shell, code).out == "True\n"
    assert are_squares(shell.read("out"))


def test_a_step_may_use_a_process_pool(shell):
    code = """
        import multiprocessing

        def square(n):
            if n < 2:
                with multiprocessing.get_context("fork").Pool(2) as pool:
                    pool.apply_async(time.sleep, (600,))  # leaving the block sends SIGTERM to this one
                    return pool.apply(pow, (n, 2))
            return n * n

        squares(fn=square).run(workers=2)
    """
    run = script(shell, code)
    assert are_squares(run.out) and run.err == ""


def test_the_report_of_a_finished_run_has_its_problems_also_when_it_is_asked_for_again(shell):
    code = """
        flow = ice.Flow("skips")
        numbers = flow.source(ice.io.Items(range(4)))
        numbers.map(lambda n: 1 // n, name="divide", on_error="skip").sink(ice.io.Lines("out"))
        for _ in range(2):
            print([(problem["kind"], problem["step"]) for problem in flow.run(workers=2, state="state")["problems"]])
    """
    assert script(shell, code).out == "[('skipped', 'divide')]\n" * 2
