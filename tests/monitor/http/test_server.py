"""The routes of `--http`, its address, and clients that misbehave."""

import contextlib
import json
import socket

import pytest
from prometheus_client.parser import text_string_to_metric_families

from iceflow.model.errors import ConfigError
from iceflow.monitor.analysis import history
from iceflow.monitor.http.address import listen_at
from iceflow.monitor.http.prometheus import metrics_of
from iceflow.monitor.http.server import MAX_CONNECTIONS
from tests.monitor.reports import slow_chain
from tests.monitor.serving import get, serving
from tests.support.runs import ROOT, wait_until


@pytest.fixture(autouse=True)
def quick_samples(monkeypatch):
    monkeypatch.setattr(history, "SAMPLE_SECONDS", 0.05)


def samples(scene, name):
    families = text_string_to_metric_families(metrics_of(scene.snapshot()).decode())
    return [sample for family in families for sample in family.samples if sample.name == name]


def test_metrics_parse_and_names_stay_label_values():
    name = 'a"} 1 \\ <b>{x="y"}'
    scene = slow_chain(name)
    (_, work, _) = samples(scene, "iceflow_records_in_total")
    assert (work.labels, work.value) == ({"app": "/demo", "actor": name, "number": "1", "node": "b"}, 10100)
    assert [s.labels["actor"] for s in samples(scene, "iceflow_bottleneck") if s.value] == [name]
    assert [s.labels["cause"] for s in samples(scene, "iceflow_diagnosis") if s.value] == ["cpu"]
    assert [s.labels["consumer"] for s in samples(scene, "iceflow_stream_full") if s.value] == [f"{name}/1"]


def test_a_node_that_is_down_has_no_counters_rather_than_zeros():
    scene = slow_chain().node("b", alive=False)
    assert [sample.labels["actor"] for sample in samples(scene, "iceflow_records_out_total")] == ["read", "write"]
    assert {s.labels["node"]: s.value for s in samples(scene, "iceflow_node_up")} == {"a": 1, "b": 0}


def test_the_manual_names_every_metric():
    manual = (ROOT / "docs/monitoring.md").read_text()
    text = metrics_of(slow_chain().node("a", drops={"unsolicited": 1}).snapshot()).decode()
    names = [line.split()[2].removeprefix("iceflow_") for line in text.splitlines() if line.startswith("# TYPE")]
    assert names and [name for name in names if f"`{name}`" not in manual] == []


def test_the_routes_are_read_only_and_health_fails_with_the_flow_alone():
    scene = slow_chain().node("b", alive=False)
    with serving(scene) as port:
        assert json.loads(get(port, "/report.json").text)["diagnosis"]["nodes"] == ["b"]
        assert get(port, "/metrics").getheader("Content-Type").startswith("text/plain; version=0.0.4")
        assert get(port, "/").getheader("Content-Security-Policy").startswith("default-src 'none'; script-src 'self';")
        assert [get(port, "/", method).status for method in ("HEAD", "POST", "PUT", "DELETE")] == [200, 405, 405, 405]
        assert [get(port, path).status for path in ("/server.py", "/../page.css", "/health")] == [404, 404, 200]
        scene.failures = ["it broke"]
        wait_until(lambda: get(port, "/health").status == 503)


def test_clients_that_stall_or_talk_nonsense_hold_nothing_up(caplog):
    with serving(slow_chain()) as port, contextlib.ExitStack() as stack:

        def connect(saying):
            client = stack.enter_context(socket.create_connection(("127.0.0.1", port), timeout=60))
            client.sendall(saying)
            return client

        assert b" 400 " in connect(b"\x16\x03 nonsense\r\n\r\n").recv(100)
        first = connect(b"GET / HT")
        for _ in range(MAX_CONNECTIONS // 8 + 1):
            for _ in range(7):
                connect(b"GET / HT")
            connect(b"GET / HTTP/1.1\r\nHost: here\r\n\r\n" * 20)
            assert get(port, "/health").status == 200
        with contextlib.suppress(ConnectionResetError):
            assert first.recv(100) == b""
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


@pytest.mark.parametrize(
    "address", ["", "8080", ":8080", "127.0.0.1", "127.0.0.1:", "127.0.0.1:65536", "::1:80", "http://127.0.0.1:80"]
)
def test_an_address_needs_a_host_and_a_port(address):
    with pytest.raises(ConfigError, match="--http takes HOST:PORT"):
        listen_at(address)


def test_it_listens_only_where_told_and_not_on_a_busy_port():
    with listen_at("127.0.0.1:0") as listener:
        host, port = listener.getsockname()
        assert host == "127.0.0.1" and port
        with pytest.raises(ConfigError, match=f"cannot listen on 127.0.0.1:{port}: Address already in use"):
            listen_at(f"127.0.0.1:{port}")
