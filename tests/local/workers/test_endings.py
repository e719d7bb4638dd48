"""How a run ends. `finish` and `refusal` also check that no process, socket or temporary file is left."""

import json
import os
import signal
import subprocess
import sys
import uuid

import pytest

from tests.local.tally import FLOWS, Tally, set_tap
from tests.support.forwarders import forwarder_uri
from tests.support.runs import ROOT

CONFIG = (ROOT / "configs/word-count.yaml").read_text()

MISTAKES = {
    "missing input": (["word-count", "-p", "input=boook"], "there is no file boook; did you mean 'book'?"),
    "missing target": (["nothing.yaml"], "there is no file nothing.yaml"),
    "unknown app": (["wordcount"], "did you mean 'word-count'?"),
    "missing parameter": (["word-count"], "the parameter 'input' is missing; add -p input=..."),
    "unknown parameter": (["word-count", "-p", "imput=book"], "did you mean 'input'?"),
    "unknown key": (["key.yaml", "-p", "input=book"], r"key.yaml:7:|'instanzes'|did you mean 'instances'?"),
    "unknown actor": (["actor.yaml", "-p", "input=book"], "actor.yaml:7:|did you mean 'text-to-lines'?"),
    "no output directory": (["word-count", "-p", "input=book", "-p", "output=no/out"], "there is no directory no"),
    "no report directory": (["word-count", "-p", "input=book", "--report", "no/report"], "report cannot be written"),
    "bad forwarder": (["word-count", "-p", "input=book", "--forwarder", "smoke://signals"], "smoke://signals"),
    "output over input": (["word-count", "-p", "input=book", "-p", "output=./book"], "would write over ./book"),
    "report over input": (["word-count", "-p", "input=book", "--report", "book"], "--report|book"),
}


@pytest.mark.parametrize(("arguments", "words"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_gets_one_message_and_exit_code_2(shell, arguments, words):
    shell.write("book", "text")
    shell.write("key.yaml", CONFIG.replace("instances: 2", "instanzes: 2"))
    shell.write("actor.yaml", CONFIG.replace("from: text-to-lines", "from: text-to-line"))
    run = shell.run(*arguments)
    message = run.refusal(2)
    assert [part for part in words.split("|") if part not in message] == [], message
    assert (run.out, shell.read("book")) == ("", "text")


def job(shell, statement):
    code = f"""
        import os, signal, subprocess
        import iceflow as ice

        class Fragile(ice.Actor):
            def on_recv(self, port, records, tag):
                {statement}

        def build():
            flow = ice.Flow("job")
            flow.source(ice.io.Items([0])).apply(Fragile(), name="fragile").sink(ice.io.Lines("-"))
            return flow
    """
    return shell.run(shell.write("job.py", code), "--workers", 2, "--report", "report")


def test_an_exception_gets_exit_code_1_with_the_actors_name_and_only_the_users_traceback(shell):
    message = job(shell, "1 / records[0]").finish(1).err
    assert message.startswith("iceflow: actor 'fragile'") and message.count("Traceback") == 1
    assert 'job.py", line 7, in on_recv' in message and message.count('File "') == 1
    assert message.endswith("ZeroDivisionError: division by zero\n")
    assert json.loads(shell.read("report"))["done"] is False


@pytest.mark.parametrize(
    ("statement", "how"),
    [("os._exit(7)", "exited with code 7"), ("os.kill(os.getpid(), signal.SIGUSR1)", "was ended by SIGUSR1")],
)
def test_a_node_that_keeps_dying_fails_the_run(shell, statement, how):
    last = job(shell, statement).finish(1).err.splitlines()[-1]
    assert f"{how}, 3 times in a row" in last and "fragile/1" in last


def test_ctrl_c_reaches_a_users_subprocess_too(shell):
    run = job(shell, "subprocess.run(['sh', '-c', 'echo > started; exec sleep 600'])")
    run.until(lambda: shell.read("started"))
    run.interrupt()
    run.finish(130)


def test_a_second_ctrl_c_is_as_clean_as_the_first(shell):
    run = job(shell, "open('started', 'w').close(); import time; time.sleep(600)")
    run.until((shell.directory / "started").exists)
    run.interrupt()
    run.until(lambda: len(run.children()) < 3)  # the idle node has stopped
    run.interrupt()
    assert run.finish(130).err == ""


@pytest.mark.parametrize(("name", "code"), [("INT", 130), ("TERM", 130), ("HUP", 130), ("KILL", -9)])
def test_a_signal_to_the_run_alone_leaves_nothing_behind(shell, name, code):
    tally = Tally(shell, state=None)
    run = tally.reach(tally.start(), 100)
    set_tap(shell, 10**9)
    run.until(lambda: tally.rows() > 100)
    os.kill(run.pid, signal.Signals[f"SIG{name}"])
    assert run.finish(code).err == ""


def test_a_run_that_is_killed_leaves_nothing_behind_on_another_forwarder_either_and_resumes(shell):
    with forwarder_uri() as uri:
        tally = Tally(shell)
        tally.arguments += ["--forwarder", uri, "--app", f"/killed/{uuid.uuid4().hex}"]
        run = tally.reach(tally.start(), 100)
        os.kill(run.pid, signal.SIGKILL)
        run.finish(-9)
        tally.complete(200)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends a child with its parent")
def test_a_run_that_is_killed_ends_a_node_that_is_stuck_in_native_code(shell):
    run = job(shell, "open('started', 'w').close(); sum(range(10**15))")
    run.until((shell.directory / "started").exists)
    os.kill(run.pid, signal.SIGKILL)
    run.finish(-9)


def test_a_forwarder_that_is_not_there_is_named_while_the_run_waits(shell):
    run = shell.run(FLOWS / "tally.py", "--workers", 2, "--forwarder", uri := f"unix:///tmp/{uuid.uuid4().hex}.sock")
    run.until(lambda: uri in run.err)
    run.interrupt()
    run.finish(130)


def test_an_open_standard_input_does_not_delay_ctrl_c(shell):
    run = shell.run("word-count", params={"input": "-"}, stdin=subprocess.PIPE)
    run.popen.stdin.write(b"word\n" * 100_000)
    run.interrupt()
    assert (run.finish(130).out, run.err) == ("", "")
