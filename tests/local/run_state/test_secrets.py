"""Passwords and tokens, as seen from the command line: in state directories, output and reports."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import iceflow as ice
from iceflow.model.errors import FlowError

OLD, NEW = "made-up-word-1", "made-up-word-2"

FLOW = """
import os
import iceflow as ice

def build(url: str, token: str = "", key: str = "user_id", on_error: str = "fail"):
    def load(number):
        if os.path.exists("down"):
            raise ConnectionError(f"{url} refused {token!r}")
        return number

    flow = ice.Flow("load")
    flow.source(ice.io.Items([1, 2])).map(load, name="insert", on_error=on_error).sink(ice.io.Lines("out.txt"))
    return flow
"""

CONFIG = """
params: {token: null, word: null}
actors:
  read: {run: "iceflow.io:Items", with: {iterable: [1]}}
  api:
    run: call.py:Call
    from: read
    with: {line: "use ${token}", url: "pg://etl:${word}@db.example", key: user_id}
"""

ACTOR = """
import iceflow as ice

class Call(ice.Actor):
    def __init__(self, line: str, url: str, key: str):
        self.line = line

    def stored_options(self):
        return {"line": self.line}

    def on_recv(self, port, records, tag):
        pass
"""


@pytest.fixture(autouse=True)
def _flow(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("load.py").write_text(FLOW)


def iceflow(*arguments):
    done = subprocess.run([sys.executable, "-m", "iceflow", *arguments], capture_output=True, text=True, timeout=60)
    assert "made-up-word" not in done.stdout + done.stderr
    return done


def load(word, *more, host="db.example"):
    params = ("-p", f"url=pg://etl:{word}@{host}/sales", "-p", f"token=t-{word}")
    return iceflow("run", "load.py", "--state", "state", "--report", "report.json", *params, *more)


def files_with_a_secret():
    return [path for path in Path().rglob("*") if path.is_file() and b"made-up-word" in path.read_bytes()]


def test_a_failed_run_shows_and_stores_no_secret_and_resumes_with_new_ones():
    Path("down").touch()
    failed = load(OLD)
    assert failed.returncode == 1
    assert "ConnectionError: pg://etl:<hidden>@db.example/sales refused '<hidden>'" in failed.stderr
    assert files_with_a_secret() == []
    Path("down").unlink()
    assert "@other.example/sales' here" in load(NEW, host="other.example").stderr
    assert "parameter key is 'name' here" in load(NEW, "-p", "key=name").stderr
    assert load(NEW).returncode == 0
    assert Path("out.txt").read_text() == "1\n2\n"


def test_the_cause_of_a_skipped_record_has_no_secret():
    Path("down").touch()
    assert "refused '<hidden>'" in load(OLD, "-p", "on_error=skip").stderr
    assert "refused '<hidden>'" in Path("report.json").read_text()
    assert files_with_a_secret() == []


def test_a_secret_is_followed_through_the_references_of_a_config():
    Path("call.yaml").write_text(CONFIG)
    Path("call.py").write_text(ACTOR)
    for word in (OLD, NEW):
        done = iceflow("run", "call.yaml", "--state", "state", "-p", f"token=t-{word}", "-p", f"word={word}")
        assert done.returncode == 0, done.stderr
    assert files_with_a_secret() == []
    assert json.loads(Path("state/run.json").read_text())["fingerprint"]["parameters"]["api.key"] == "'user_id'"


@pytest.mark.parametrize(
    "arguments",
    [
        ("-p", f"token={OLD}", "-p", f"token={NEW}"),
        ("-p", f"pg://etl:{OLD}@db.example"),
        ("-p", "password=", OLD),
        (f"password={OLD}",),
        ("-p", "url=a", "--forwarder", f"tcp://me:{OLD}@127.0.0.1:bad"),
        ("-p", "url=a", "-p", f"token={OLD}", "-p", f"on_error={OLD}"),
    ],
)
def test_a_refusal_does_not_repeat_a_secret(arguments):
    refused = iceflow("run", "load.py", *arguments)
    assert refused.returncode == 2
    assert "<hidden>" in refused.stderr


def test_a_worker_program_resumes_with_a_new_password_and_its_error_has_none():
    @ice.program
    def main(flow, login):
        raise PermissionError(f"{login['password']} is wrong")

    for word in (OLD, NEW):
        with pytest.raises(FlowError, match="PermissionError: <hidden> is wrong") as raised:
            main.run(state="state", login={"user": "etl", "password": word})
        assert repr(raised.value.__cause__) == "PermissionError('<hidden> is wrong')"
    assert files_with_a_secret() == []
