"""MQTT streams through real processes: nothing that the broker kept is lost."""

import json
import os
import re
import signal
import threading
from pathlib import Path

import pytest

from tests.support.mosquitto import HOST, Mosquitto
from tests.support.runs import wait_until

RELAY = """
    import os, time
    import iceflow as ice

    def number(message):
        if os.path.exists(trap := f"trap-{message[1]}"):  # dies when this has been read, and not committed
            os.remove(trap)
            time.sleep(0.1)
            os.kill(os.getpid(), 9)
        return message[1]

    def build(url: str):
        flow = ice.Flow("relay")
        numbers = flow.source(ice.io.Mqtt(url, "in/#", format="json"), name="read").map(number)
        numbers.sink(ice.io.Lines("out"), name="write")
        numbers.sink(ice.io.Mqtt(url, "out", format="json"), name="publish")
        return flow
"""


@pytest.fixture
def broker(tmp_path):
    with Mosquitto(tmp_path) as broker:
        yield broker


def start(shell, broker, *arguments):
    shell.write("relay.py", RELAY)
    return shell.run("relay.py", "--workers", 2, "--state", "state", *arguments, params={"url": broker.url})


def written(shell):
    return list(map(int, shell.read("out").split("\n")[:-1]))


def both_nodes(shell):
    status = shell.status("relay", "--state", "state") or {"nodes": {}}
    pids = [node["pid"] for node in status["nodes"].values() if node["alive"]]
    return pids if len(pids) == 2 else None


def check_all_arrive(shell, run, heard, count):
    run.until(lambda: count - 1 in written(shell) and ("out", b"%d" % (count - 1)) in heard)
    run.interrupt()
    run.finish(130)
    for numbers in (written(shell), [int(payload) for _, payload in heard]):
        assert list(dict.fromkeys(numbers)) == list(range(count))


def test_nodes_killed_in_mid_stream_lose_no_message(shell, broker):
    with broker.listening("out") as heard:
        run, count = start(shell, broker), 0
        run.until(lambda: broker.has_subscriber("in/#"))
        for victim in run.until(lambda: both_nodes(shell)):
            stream = threading.Thread(target=broker.publish, args=("in/a", range(count, count + 1500)))
            stream.start()
            run.until(lambda: len(written(shell)) > count + 100)  # noqa: B023
            os.kill(victim, signal.SIGKILL)
            stream.join()
            count += 1500
        shell.write(f"trap-{count + 50}", "")
        broker.publish("in/a", range(count, count + 1500))
        run.until(lambda: written(shell)[-1] > count + 100)
        assert run.err.count("was ended by SIGKILL") == 3
        run.kill_all()
        broker.publish("in/a", range(count + 1500, count + 1600))
        check_all_arrive(shell, start(shell, broker), heard, count + 1600)


def test_a_broker_restarted_in_mid_stream_loses_no_message(shell, broker):
    with broker.listening("out") as heard:
        run = start(shell, broker)
        run.until(lambda: broker.has_subscriber("in/#"))
        for count in (0, 3000):
            os.killpg(run.pid, signal.SIGSTOP)  # so that the broker has a backlog when it stops
            broker.publish("in/a", range(count, count + 3000))
            os.killpg(run.pid, signal.SIGCONT)
            run.until(lambda: len(written(shell)) > count)  # noqa: B023
            broker.stop()
            run.until(lambda: run.err.count(f"read waits for {broker.url}: Connection refused") > count // 3000)  # noqa: B023
            broker.start()
        check_all_arrive(shell, run, heard, 6000)
    assert "forgotten" not in run.err


def test_an_interrupted_run_resumes_without_a_repeat(shell, broker):
    run = start(shell, broker)
    run.until(lambda: broker.has_subscriber("in/#"))
    broker.publish("in/a", range(5000))
    run.until(lambda: written(shell))
    run.interrupt()
    run.finish(130)
    broker.publish("in/a", [5000])
    start(shell, broker).until(lambda: 5000 in written(shell))
    assert written(shell) == list(range(5001))


def test_a_bounded_run_waits_until_its_broker_has_everything_or_it_is_interrupted(shell, broker):
    def is_busy(actor):
        status = shell.status("job", "--state", "state")
        return status and status["actors"][actor]["instances"][0].get("seconds", {}).get("busy", 0) > 0.2

    broker.stop()
    shell.write(
        "job.yaml",
        f"""
        actors:
          read: {{run: "iceflow.io:Lines", with: {{path: in}}}}
          publish: {{run: "iceflow.io:Mqtt", from: read, with: {{url: "{broker.url}", topic: out, retain: true}}}}
        """,
    )
    shell.write("in", "first\nlast\n")
    run = shell.run("job.yaml", "--state", "state")
    run.until(lambda: "publish waits for" in run.err and is_busy("publish"))
    run.interrupt()
    assert "still running" not in run.finish(130).err
    run = shell.run("job.yaml", "--state", "state")
    run.until(lambda: "publish waits for" in run.err)
    broker.start()
    run.finish()
    with broker.listening("out") as heard:
        assert wait_until(lambda: heard) == [("out", b"last")]


def test_a_refused_login_ends_the_run_and_no_password_is_shown_or_stored(shell, tmp_path):
    def start_with(password, user="site"):
        params, env = {"url": f"mqtt://{user}@{HOST}:{broker.port}"}, {"ICEFLOW_MQTT_PASSWORD": password}
        return shell.run("relay.py", "--state", "state", "--report", "report", params=params, env=env)

    shell.write("relay.py", RELAY)
    with Mosquitto(tmp_path, users={"site": "right-secret"}) as broker:
        assert "secret" not in start_with("", "site:right-secret").refusal(2)
        refused = start_with("wrong-secret").finish(2)
        assert re.search("refused the login.*ICEFLOW_MQTT_PASSWORD", refused.err) and "secret" not in refused.err
        run = start_with("right-secret")
        run.until(lambda: broker.has_subscriber("in/#"))
        broker.publish("in/a", [7], login=("site", "right-secret"))
        run.until(lambda: written(shell) == [7])
        run.interrupt()
        run.finish(130)
    for file in filter(Path.is_file, [tmp_path / "report", *(tmp_path / "state").rglob("*")]):
        assert b"-secret" not in file.read_bytes()


def test_bad_payloads_fail_the_flow_or_are_acknowledged_and_counted(shell, broker):
    shell.write("relay.py", RELAY.replace('name="read"', 'name="read", on_error="skip"'))
    run = shell.run("relay.py", "--report", "report", params={"url": broker.url})
    run.until(lambda: broker.has_subscriber("in/#"))
    broker.publish("in/a", ["oops"] * 2500 + ["1"])  # more than the broker sends unacknowledged
    run.until(lambda: written(shell) == [1])
    run.interrupt()
    run.finish(130)
    assert json.loads(shell.read("report"))["actors"]["read"]["instances"][0]["counters"] == {"skipped": 2500}
    broker.publish("in/a", ["oops"], retain=True)
    shell.write("out", "")
    assert "topic 'in/a': the payload b'oops' is not JSON" in start(shell, broker).finish(1).err


def test_a_flow_that_is_slower_than_a_burst_loses_nothing_through_a_default_broker(shell, tmp_path):
    shell.write(
        "slow.py",
        """
        import os, time
        import iceflow as ice

        def when_released(message):
            while not os.path.exists("released"):
                time.sleep(0.05)
            return message[1]

        def build(url: str):
            flow = ice.Flow("slow")
            flow.source(ice.io.Mqtt(url, "in/#")).map(when_released).sink(ice.io.Lines("out"))
            return flow
        """,
    )
    with Mosquitto.with_defaults(tmp_path) as broker:
        run = shell.run("slow.py", params={"url": broker.url})
        run.until(lambda: broker.has_subscriber("in/#"))
        broker.publish("in/a", range(20_000))
        shell.write("released", "")
        run.until(lambda: 19_999 in written(shell) or "being dropped" in broker.log)
    assert written(shell) == list(range(20_000))


def test_records_that_the_broker_refuses_are_diverted(shell, tmp_path):
    shell.write(
        "refused.py",
        """
        import iceflow as ice

        def build(url: str):
            flow = ice.Flow("refused")
            pairs = flow.source(ice.io.Items([("a", "fits"), ("a/#", "wildcard"), ("a", "long" * 100)]))
            pairs.sink(ice.io.Mqtt(url), name="publish", on_error="divert")
            flow.output("publish.errors").map(lambda bad: bad["record"][1][:8]).sink(ice.io.Lines("out"))
            return flow
        """,
    )
    with Mosquitto(tmp_path, max_packet_size=200) as broker:
        shell.run("refused.py", params={"url": broker.url}).finish()
    assert shell.read("out").split() == ["wildcard", "longlong"]


def test_the_report_lists_a_broker_that_is_away_until_it_is_back(shell, broker):
    def disconnected():
        status = shell.status("relay", "--state", "state")
        return status and sorted(p["step"] for p in status["problems"] if p["kind"] == "disconnected")

    run = start(shell, broker)
    run.until(lambda: broker.has_subscriber("in/#"))
    broker.stop()
    run.until(lambda: disconnected() == ["publish", "read"])
    broker.start()
    run.until(lambda: disconnected() == [])
