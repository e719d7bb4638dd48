"""`iceflow set`, `get` and `drain --to`, on real daemons and on `iceflow run`."""

import json
from pathlib import Path

import pytest

from iceflow.cli.main import cli, execute
from tests.support.daemons import ICEFLOW, Deployment, hosts, until


class Tunable(Deployment):
    def __init__(self, directory, forwarder, capsys):
        super().__init__(directory, forwarder, Path(__file__).with_name("tunable.py"), {"directory": directory})
        self._capsys, self._sent = capsys, 0
        self.access = ["--keys", self.keys("admin", admin=True), "--forwarder", forwarder]
        (directory / "in").touch()

    def send(self, word):
        with (self.directory / "in").open("a") as file:
            print(word, file=file)
        self._sent += 1

    def result(self):
        """Return the line for the word that was sent last."""
        out = self.directory / "out"
        until(lambda: out.exists() and out.read_text().count("\n") == self._sent)
        return out.read_text().splitlines()[-1]

    def result_of(self, word):
        self.send(word)
        return self.result()

    def give(self, verb, *arguments, code=0, access=None):
        """Give a command in this process, and return its output or, if it fails, its error."""
        exit_code = execute(cli, "iceflow", [verb, self.app, *arguments, *map(str, access or self.access)])
        out, error = self._capsys.readouterr()
        assert exit_code == code, error
        return error if code else out


def test_daemons_are_set_read_and_drained_from_the_command_line(tmp_path, uri, capsys):
    with Tunable(tmp_path, uri, capsys) as app:
        app.node("a", "--actors", "read,write")
        b = app.node("b", "--actors", "count")
        viewer = ["--keys", app.keys("viewer"), "--forwarder", uri]
        assert app.result_of("ice") == "1 1 0"
        assert app.give("set", "factor=3", "password=s3cr3t=pass") == 'factor = 3\npassword = "<hidden>"\n'
        assert "setting 'factor': the value must be" in app.give("set", "password=", "factor=x", code=2)
        assert "only an admin key" in app.give("set", "factor=4", code=1, access=viewer)
        assert app.result_of("ice") == "3 3 11"
        assert '\nfactor = 3\npassword = "<hidden>"' in app.give("status", access=viewer)
        assert "s3cr3t" not in b.log

        assert app.give("get", "count", '["ice", 3]', access=viewer) == "2\n"
        assert "'count' keeps no state with the key -3; for the string" in app.give("get", "count", "-3", code=1)
        assert "step 'read' keeps no state by key" in app.give("get", "read", "ice", code=2)
        assert "has no actor 'cont'; did you mean 'count'?" in app.give("get", "cont", "ice", code=2)

        b.kill()
        app.send("ice")
        assert "node 'b' did not confirm" in app.command("set", "factor=5", keys=app.keys("admin")).exits(0).log
        app.node("b", "--actors", "count")
        assert app.result() == "3 5 11"

        app.node("c", "--spare").says("joining")
        app.status(alive="abc")
        assert "has no node 'd'" in app.give("drain", "b", "--to", "d", code=2)
        app.give("drain", "b", "--to", "a")
        app.give("drain", "a", "--to", "c")
        assert app.result_of("ice") == "5 5 11"
        report = json.loads(app.give("status", "--json"))
        assert (set(hosts(report).values()), report["founder"]) == ({"c"}, "c")
        assert app.give("get", "count", '["ice", 3]') == "4\n"


def test_a_run_keeps_its_values_when_it_is_resumed(tmp_path, capsys):
    with Tunable(tmp_path, None, capsys) as app:
        app.app, app.access = "tunable", ["--state", tmp_path / "run"]
        command = [*ICEFLOW, "run", app.target, "-p", f"directory={tmp_path}", "--workers", "2", *app.access]
        run = app.spawn("run", command)
        assert app.result_of("ice") == "1 1 0"
        app.give("set", "factor=3")
        app.give("scale", "count", "3")
        assert app.result_of("ice") == "3 3 0"
        run.popen.terminate()
        run.exits(130)
        app.send("ice")
        app.spawn("resumed", command)
        assert app.result() == "3 3 0"
        assert app.give("get", "count", '["ice", 3]') == "3\n"


def test_a_restored_run_has_the_values_and_the_state_of_its_snapshot(tmp_path, capsys):
    with Tunable(tmp_path, None, capsys) as app:
        app.app, app.access = "tunable", ["--state", tmp_path / "run"]
        command = [*ICEFLOW, "run", app.target, "-p", f"directory={tmp_path}"]
        run = app.spawn("run", [*command, "--workers", "2", *app.access])
        assert app.result_of("ice") == "1 1 0"
        app.give("set", "factor=3")
        app.give("snapshot", str(tmp_path / "snapshot"))
        app.give("set", "factor=4")
        app.give("stop")
        run.exits(0)
        app.access = ["--state", tmp_path / "restored"]
        app.spawn("restored", [*command, "--workers", "3", "--restore", tmp_path / "snapshot", *app.access])
        assert app.result_of("ice") == "3 3 0"
        assert app.give("get", "count", '["ice", 3]') == "2\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["set", "app"], "Missing argument"),
        (["set", "app", "factor"], "'factor' is not NAME=VALUE"),
        (["set", "app", "factor=1", "factor=2"], "factor is given twice"),
        (["set", "app", "label=\udc80"], "the value of 'label' is not UTF-8"),
        (["set", "app", "password=", "s3cr3t-pass"], "'<hidden>' is not NAME=VALUE"),
        (["get", "app", "count", "--jsn"], "No such option: --jsn"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_asked(arguments, message, capsys):
    assert execute(cli, "iceflow", arguments) == 2
    assert message in capsys.readouterr().err
