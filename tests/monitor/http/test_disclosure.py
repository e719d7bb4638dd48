"""Whom `--http` answers, and what it withholds."""

import contextlib
import http.client
import json
import socket

import pytest

from iceflow.monitor.http import server
from iceflow.monitor.http.address import listen_at
from iceflow.monitor.http.disclosure import WITHHELD, names_this_host
from tests.monitor.reports import slow_chain, takeover
from tests.monitor.serving import get, serving

ROUTES = ("/", "/report.json", "/health", "/metrics")
PLACE = "actor 'work' (instance 1, on node 'b') failed"


def ask(port, path, **headers):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("GET", path, headers=headers)
        return connection.getresponse()


def test_a_web_site_can_read_nothing_through_the_browser():
    with serving(slow_chain()) as port:
        for host in (f"site.example:{port}", "localhost.site.example", "127.0.0.1.site.example", ""):
            assert {ask(port, path, Host=host).status for path in ROUTES} == {403}
        for host in (f"localhost:{port}", "LOCALHOST.", "[::1]:9000", socket.gethostname()):
            assert ask(port, "/health", Host=host).status == 200
        response = ask(port, "/report.json", Origin="http://site.example")
        assert response.getheader("Access-Control-Allow-Origin") is None
        assert response.getheader("Cross-Origin-Resource-Policy") == "same-origin"


def test_the_name_in_the_option_is_accepted():
    with listen_at("localhost:0") as listener:
        assert listener.host_name == "localhost"
    assert names_this_host("flows.example:80", ["Flows.example"])


@pytest.mark.parametrize("on_loopback", [True, False])
def test_texts_that_may_quote_records_are_shown_only_on_loopback(monkeypatch, on_loopback):
    monkeypatch.setattr(server, "is_loopback", lambda address: on_loopback)
    scene = slow_chain()
    scene.failures = [f"{PLACE}: KeyError: 'patient-7'\nTraceback", "cannot read /data/patient-7"]
    problems = [{"kind": "skipped", "step": "work", "node": "b", "message": "cannot parse 'patient-7'"}]
    scene.takeovers = [takeover("c", {"work/1": "b"}, {"work/1": "/data/patient-7 is missing"})]
    report = scene.report
    scene.report = lambda now: report(now) | {"problems": problems}
    with serving(scene) as port:
        texts = [get(port, path).text for path in ROUTES]
    assert ["patient-7" in text for text in texts] == [on_loopback, on_loopback, on_loopback, False]
    shown = json.loads(texts[1])
    assert shown["failures"] == (scene.failures if on_loopback else [f"{PLACE}: {WITHHELD}", WITHHELD])
    assert [(problem["kind"], problem["step"]) for problem in shown["problems"]] == [("skipped", "work")]
