"""A run goes on with its state, and with exact output, through each kind of change."""

import json
import os
import signal

from tests.local.meters import MetersInRun
from tests.local.tally import set_tap


def files_of(directory):
    """Each file and directory, with its time stamps and content."""
    return {
        path: (path.stat().st_mtime_ns, path.stat().st_ctime_ns, path.is_file() and path.read_bytes())
        for path in (directory, *directory.rglob("*"))
    }


def test_code_parameters_options_and_counts_change_after_a_kill(shell):
    def upgrade_to(count):
        meters.params["instances"] = count
        run = meters.start("--upgrade", "--verbose")
        meters.advance()
        meters.until(lambda: run.err.count(f"now has {count} instance") == 4)
        meters.advance()

    meters = MetersInRun(shell)
    meters.start()
    meters.advance()
    meters.kill()
    meters.params |= {"weight": 10, "buffer_seconds": 0.5}
    shell.write("meters.py", shell.read("meters.py").replace("BONUS = 0", "BONUS = 100"))
    refusal = meters.start().refusal(2)
    assert "--upgrade" in refusal and "iceflow check" in refusal
    meters.weights[meters.limit] = 110
    upgrade_to(3)
    meters.kill()
    upgrade_to(1)
    meters.end()


def test_the_graph_changes_after_a_stop_and_state_is_dropped_only_on_request(shell):
    meters = MetersInRun(shell, endless=True)
    meters.start()
    meters.advance()
    meters.stop()
    meters.command("stop").finish()  # again, as after a kill of that command
    meters.params |= {"extra": True, "totals": False}
    stored = files_of(shell.directory / "state")
    assert "--drop totals" in meters.check("state").finish(2).out
    plan = [line.split()[:2] for line in meters.check("state", "--drop", "totals").finish().out.splitlines()]
    assert all(line in plan for line in (["keep", "windows"], ["start", "extra"], ["drop", "totals"]))
    assert files_of(shell.directory / "state") == stored
    assert "--drop totals" in meters.start("--upgrade").finish(2).err
    meters.weights[meters.limit], meters.extra_begins = None, meters.limit
    meters.start("--upgrade", "--drop", "totals")
    meters.advance()


def test_a_changed_graph_needs_a_stop_and_a_changed_window_is_refused_by_name(shell):
    meters = MetersInRun(shell)
    meters.start()
    meters.advance()
    os.killpg(meters.processes["run"].pid, signal.SIGSTOP)  # so that only `check` could change anything
    assert "the graph stays" in meters.check("state", "-p", "weight=2").finish().out
    stored = files_of(shell.directory / "state")
    assert "first stop the run" in meters.check("state", "-p", "extra=true").finish().out
    assert files_of(shell.directory / "state") == stored
    meters.kill()
    assert "iceflow stop" in meters.start("-p", "extra=true", "--upgrade").refusal(2)
    assert "step 'windows' is stored as" in meters.start("-p", "window=5", "--upgrade").finish(2).err
    meters.start()
    meters.end()


def test_a_configs_arguments_change_with_an_upgrade(shell):
    MetersInRun(shell)
    shell.write(
        "steps.py",
        """
        import iceflow as ice

        class Count(ice.Actor):
            def __init__(self, by):
                self.by = by

            def on_recv(self, port, records, tag):
                counts = self.state.as_dict("counts")
                for _ in records:
                    counts["all"] = counts.get("all", 0) + self.by
                    self.send_by("out", [counts["all"]], tag)
        """,
    )
    config = """
        app: counting
        actors:
          read: {run: "taps:Tap", with: {path: tap}}
          count: {run: "steps:Count", from: read, with: {by: %d}}
          write: {run: "iceflow.io:Lines", from: count, with: {path: out}}
        """
    set_tap(shell, 2)
    run = shell.run(shell.write("job.yaml", config % 1), "--state", "state")
    run.until(lambda: shell.read("out") == "1\n2\n")
    run.kill_all()
    set_tap(shell, "4.")
    assert "--upgrade" in shell.run(shell.write("job.yaml", config % 10), "--state", "state").refusal(2)
    shell.run("job.yaml", "--state", "state", "--upgrade").finish()
    assert shell.read("out").split() == ["1", "2", "12", "22"]


SCRIPT = """
    import json, meters
    print(json.dumps(meters.build(%s).run(workers=2, %s)["done"]))
"""


def test_a_script_stops_upgrades_and_restores_with_the_arguments_of_run(shell):
    meters = MetersInRun(shell)

    def start(params, arguments):
        meters.processes["run"] = shell.python(SCRIPT % (params, arguments))
        return meters.processes["run"]

    script = start("", "state='state'")
    meters.advance()
    meters.command("snapshot", "snapshot").finish()
    meters.stop()
    assert json.loads(script.out) is False
    meters.totals_begin.append(meters.limit)
    start("", "state='state', upgrade=True, drop=['totals']")
    meters.end()
    meters.totals_begin.pop()
    meters.weights[25] = 2
    script = start("weight=2", "restore='snapshot', upgrade=True")
    meters.end(0)
    assert json.loads(script.out) is True


def test_collect_raises_at_a_stop_and_the_same_call_resumes(shell):
    meters, script = (
        MetersInRun(shell),
        """
        import iceflow as ice, taps

        def note(n):
            open(f"seen-{n}", "w").close()
            return n

        print(sorted(ice.Flow("meters").source(taps.Tap("tap")).map(note).collect(state="state")))
    """,
    )
    set_tap(shell, 3)
    collecting = shell.python(script)
    collecting.until((shell.directory / "seen-2").exists)
    meters.command("stop").finish()
    assert "the same call resumes it" in collecting.finish(1).err
    set_tap(shell, "5.")
    assert shell.python(script).finish().out == "[0, 1, 2, 3, 4]\n"
