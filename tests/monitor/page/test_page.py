"""The live page, in headless Chromium."""

import pytest

from iceflow.monitor.analysis import history
from tests.monitor.reports import Scene, backup, slow_chain, takeover
from tests.monitor.serving import get, serving
from tests.support.runs import wait_until

MARKUP = "<img src=x onerror=alert(1)>"
ERROR = "failed: </pre><script>document.title='taken'</script> &amp; <b>bold</b>\n  second line"


@pytest.fixture(autouse=True)
def quick_samples(monkeypatch):
    monkeypatch.setattr(history, "SAMPLE_SECONDS", 0.1)


def texts(browser, selector):
    return browser.execute_script(
        "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)", selector
    )


def shows(browser, selector, text):
    wait_until(lambda: any(text in found for found in texts(browser, selector)), lambda: texts(browser, selector))


def test_the_page_follows_the_flow_and_markup_stays_text(browser):
    scene = slow_chain(MARKUP, app="/</title><u>app").node('"><u>', drops={"<u>": 1})
    with serving(scene) as port:
        browser.get(f"http://127.0.0.1:{port}/")
        shows(browser, "#diagnosis", f"{MARKUP}/1 on node b is the bottleneck")
        assert texts(browser, ".actor.blamed > title") == [MARKUP]
        assert texts(browser, "#instances tr.blamed td")[:2] == [f"{MARKUP}/1", "b"]
        browser.execute_script("window.kept = document.querySelector('#diagnosis')")

        scene.node("b", alive=False)
        scene.failures = [ERROR]
        shows(browser, ".failure", "second line")
        assert texts(browser, ".failure") == [ERROR] and "b (down)" in texts(browser, ".nodes li")
        assert browser.execute_script("return window.kept.isConnected")
        assert browser.title == "/</title><u>app · IceFlow"
        assert not texts(browser, "u, body script, main :not(header) > img, .failure *")

        loaded = browser.execute_script("return performance.getEntriesByType('resource').map(entry => entry.name)")
        assert loaded and all(address.startswith(f"http://127.0.0.1:{port}/") for address in loaded)
        assert browser.get_log("browser") == []
        assert not browser.find_element("id", "lost").is_displayed()
    wait_until(browser.find_element("id", "lost").is_displayed)


def test_a_fresh_page_has_the_history_and_shows_30_instances_by_node(browser):
    scene = Scene("read>parse", "parse>count", "count>write", "count<count", read=4, parse=12, count=12, write=2)
    for place, figures in enumerate(scene.instances.values()):
        figures["node"] = f"node-{place % 5}"
    with serving(scene.node("node-3", alive=False)) as port:
        wait_until(lambda: "is down" in get(port, "/").text)
        scene.node("node-3", alive=True)
        wait_until(lambda: get(port, "/").text.count("keeps up") == 2)
        browser.get(f"http://127.0.0.1:{port}/")
        now, earlier = texts(browser, ".changes span")
        assert "keeps up" in now and "Node node-3 is down" in earlier
        hosts = [title.split()[2] for title in texts(browser, ".instance title") if title.startswith("parse/")]
        assert len(texts(browser, ".instance")) == 30 and len(hosts) == 12 and hosts == sorted(hosts)
        assert browser.execute_script(
            "return [...document.querySelectorAll('path.rate')].every(p => p.getBBox().width)"
        )
        assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")


def test_problems_are_listed_and_turn_the_verdict_red(browser):
    scene = Scene("read>parse")
    with serving(scene) as port:
        browser.get(f"http://127.0.0.1:{port}/")
        shows(browser, ".verdict.good .badge", "Keeping up")
        scene.problems = [{"kind": "skipped", "step": "parse", "node": "a", "message": MARKUP}]
        shows(browser, ".verdict.bad .badge", "Problem")
        assert texts(browser, "#problems li > *") == ["skipped", f"step 'parse' on node a: {MARKUP}"]


def test_a_takeover_appears_and_the_names_of_nodes_stay_text(browser):
    scene = Scene("read>parse").node(MARKUP).set("parse", backups=[backup(MARKUP, 0.02)])
    scene.replicas = {"parse": 2}
    with serving(scene) as port:
        browser.get(f"http://127.0.0.1:{port}/")
        assert texts(browser, "#instances td")[-3:] == ["2/2", "20 ms", MARKUP] and not texts(browser, "#takeovers")
        scene.takeovers = [takeover("a", {"parse/1": MARKUP})]
        shows(browser, "#takeovers td", MARKUP)
        assert texts(browser, "#takeovers td") == ["parse/1", "a", MARKUP, "2001-09-09 01:46:40 UTC", "failover"]
        assert not texts(browser, "td *")
