"""Placement and faults, before and without a network."""

from unittest.mock import Mock

import pytest

from iceflow import ConfigError
from iceflow.testbed import Application, Topology
from iceflow.testbed.running.faults import FaultSchedule, parse_fault

FIRST = {"text-to-lines": "a", "lines-to-words": "b"}

CONFIG = """
app: copy
actors:
  read:  {run: "iceflow.io:Lines", with: {path: in.txt}}
  write: {run: "iceflow.apps.word_count:Collect", from: read}
nodes:
  NODE: {actors: [write]}
"""

FLOW = """
import iceflow as ice

def build() -> ice.Flow:
    flow = ice.Flow("sums")
    pairs = flow.source(ice.io.Items([(1, 2)]), name="read").map(tuple, name="copy", instances=2)
    pairs.stateful(lambda state, value: (state, [value])).sink(ice.io.Jsonl("-"), name="write")
    return flow
"""


def places(target="word-count", params=None, **options):
    params = {"input": "in.txt"} if params is None else params
    return {str(instance): host for instance, host in Application("chain", target, params, **options).places.items()}


def test_instances_go_to_the_hosts_in_turn():
    assert "".join(places().values()) == "abcda"


def test_an_instances_own_place_comes_before_its_actors_and_the_rest_fill_the_gaps():
    requested = {"lines-to-words/2": "D", "lines-to-words": "a,b", "collect-results": "a"}
    assert "".join(places(place=requested).values()) == "badca"


def test_an_unnamed_step_goes_with_its_input(tmp_path):
    (tmp_path / "flow.py").write_text(FLOW)
    placed = list(places(tmp_path / "flow.py", {}, place={"copy": "d,c"}).values())
    assert placed == ["a", "d", "c", "d", "c", "b"]


def test_a_configs_nodes_are_hosts_unless_overridden(tmp_path):
    config = tmp_path / "copy.yaml"
    config.write_text(CONFIG.replace("NODE", "d"))
    assert places(config, {}) == {"read/1": "a", "write/1": "d"}
    config.write_text(CONFIG.replace("NODE", "elsewhere"))
    with pytest.raises(ConfigError, match=r"no host in chain; .* --place write=HOST"):
        places(config, {})
    assert places(config, {}, place={"write": "c"})["write/1"] == "c"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"place": {"word-count": "e"}}, "--place word-count=e: there is no host 'e' in chain"),
        ({"place": {"wordcount": "a"}}, "did you mean 'word-count'"),
        ({"place": {"word-count/3": "a"}}, "does not start with that instance"),
        ({"place": {"lines-to-words": "a,b,c"}}, "too many"),
        ({"place": ["word-count=a"]}, "place must be a dict from actors to hosts"),
        ({"place": {"lines-to-words": ["a", "b"]}}, "'count': 'b,c'"),
        ({"params": ["input=in.txt"]}, "params must be a dict"),
        ({"faults": [("cut", "a:b")]}, "faults must be a list of texts"),
        ({"faults": "cut a:c at=1s"}, "there is no link 'a:c'"),
        ({"faults": ["cut a:c at=1s"]}, "the fault 'cut a:c at=1s': there is no link 'a:c'"),
        ({"faults": ["kill a at=1s"]}, "did you mean 'kill-node'"),
        ({"faults": [""]}, "write KIND TARGET"),
        ({"faults": ["cut a:b"]}, "write KIND TARGET"),
        ({"faults": ["cut a:b at=1s at=2s"]}, "write KIND TARGET"),
        ({"faults": ["cut a:b at=1"]}, "neither a time"),
        ({"faults": ["cut a:b at=1s for=1kB"]}, "not a time"),
        ({"faults": ["set a:b at=1s"]}, "write set LINK OPTION=VALUE"),
        ({"faults": ["set a:b bw=2"]}, "write set LINK OPTION=VALUE"),
        ({"faults": ["set a:b bw=0 at=1s"]}, "bw=0 is not a number of Mbit/s"),
        ({"faults": ["set a:b los=1 at=1s"]}, "did you mean 'loss'"),
        ({"faults": ["cut a:b bw=2 at=1s"]}, "write KIND TARGET"),
        ({"duration": "soon"}, "`duration` must be a time"),
        ({"duration": 0}, "`duration` must be a time"),
        ({"sample": "1ms"}, "`sample` must be a time of 10 ms or more"),
        ({"warm_up": "1s"}, "add --trace FILE"),
        ({"sample_file": "samples.csv"}, "needs the time between samples"),
        ({"faults": ["kill-forwarder e at=1s"]}, "no host 'e'"),
        ({"faults": ["kill-node d at=1s"], "place": {"word-count": "a", "collect-results": "a"} | FIRST}, "no node"),
    ],
)
def test_a_bad_place_or_fault_is_refused(options, words):
    with pytest.raises(ConfigError, match=words):
        places(**options)


LABELLED = "[nodes]\na:\nb: labels=gpu,big\nc: labels=gpu,camera\n[links]\na:b\nb:c\n"


def video_places(topology=LABELLED, requires="gpu", **place):
    app = Application(Topology.parse(topology), "video", {"requires": requires}, place=place)
    return {instance.actor: host for instance, host in app.places.items()}


def test_steps_that_require_labels_share_the_hosts_that_have_them_and_the_others_keep_away():
    detectors = {"faces": "b", "people": "c", "age": "b", "gender": "c"}
    assert video_places() == {"camera": "a", "results": "a", "write": "a"} | detectors
    assert video_places(requires="gpu,camera")["faces"] == "c"


def test_a_star_takes_all_the_rest_that_its_host_can_run():
    assert set(video_places(**{"*": "c"}).values()) == {"c"}
    assert "".join(video_places(**{"*": "a", "write": "c"}).values()) == "abbcbac"


def test_a_configs_nodes_can_give_labels_and_must_have_them(tmp_path):
    config, text = tmp_path / "copy.yaml", CONFIG.replace("from: read}", "from: read, requires: [disk]}")
    config.write_text(text.replace("NODE: {actors: [write]}", "c: {labels: [disk]}"))
    assert places(config, {})["write/1"] == "c"
    config.write_text(text.replace("NODE: {actors: [write]}", "c: {labels: [disk]}\n  d: {actors: [write]}"))
    with pytest.raises(ConfigError, match=r"'write' requires .*disk"):
        places(config, {})


def test_an_unnamed_step_leaves_its_input_for_a_label(tmp_path):
    (tmp_path / "flow.py").write_text(FLOW.replace("[value]))", '[value]), requires=["camera"])'))
    app = Application(Topology.parse(LABELLED), tmp_path / "flow.py", place={"copy": "a"})
    assert list(app.places.values())[1:5] == ["a", "a", "c", "c"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"age": "a"}, "--place age=a: 'age' requires labels=gpu, which the host 'a' lacks; it can run on b and c"),
        ({"requires": "gpus"}, "'faces' requires labels=gpus, and no host in topology has 'gpus' .did you mean 'gpu'"),
        ({"requires": "big,camera"}, "no host in topology has them all"),
        ({"topology": "[nodes]\na:\n"}, "no host in topology has 'gpu'; give a host that option"),
    ],
)
def test_a_place_without_the_labels_is_refused_by_name(options, words):
    with pytest.raises(ConfigError, match=words):
        video_places(**options)


def scheduled(*texts):
    done, chain = [], Topology.load("chain")
    return FaultSchedule([parse_fault(text, chain) for text in texts], lambda f, on: done.append((f.target, on))), done


def test_faults_that_overlap_restore_their_target_once_the_last_has_ended():
    schedule, done = scheduled("cut a:b at=1s for=2s", "cut b:a at=2s for=3s", "cut c:d at=2000ms", "cut b:c at=9s")
    for now in (0.5, 1.0, 2.0, 3.0, 4.0):
        schedule.advance(now, {})
    assert done == [("a:b", True), ("c:d", True)]
    schedule.advance(5.0, {})
    assert done[2:] == [("a:b", False)]
    assert [(row["began"], row["ended"]) for row in schedule.report()] == [(1, 3), (2, 5), (2, None), (None, None)]


def test_a_link_has_the_options_of_the_faults_in_force_and_the_latest_wins():
    schedule, done = scheduled("set a:b bw=1 at=2s for=3s", "set b:a bw=2 loss=5 at=1s for=2s", "cut a:b at=1s")
    seen = []
    for now in (1, 2, 3, 5):
        schedule.advance(now, {})
        seen.append(schedule.options_of("a:b"))
    assert seen == [{"bw": "2", "loss": "5"}, {"bw": "1", "loss": "5"}, {"bw": "1"}, {}]
    assert [begins for _, begins in done] == [True, True, True, False, False]


def test_a_fault_may_wait_for_the_bytes_on_a_hosts_links():
    schedule, done = scheduled("kill-node b at=1.5kB for=1s")
    schedule.advance(1.0, {"a:b": 1000, "b:c": 499, "c:d": 9999})
    assert schedule.watches_traffic and not done
    schedule.advance(2.0, {"a:b": 1000, "b:c": 500})
    schedule.advance(3.0, {})
    assert not schedule.watches_traffic and done == [("b", True), ("b", False)]


def test_every_node_is_given_the_replicas_and_the_failover_time(tmp_path):
    app = Application("pair", "word-count", {"input": "in.txt"}, replicas=2, failover="500ms")
    network = Mock(topology=app.topology, apps=[app.app], **{"home.return_value": tmp_path})
    network.traffic.return_value = {}
    app.start(network)
    commands = [call.args[1] for call in network.start.call_args_list]
    assert len(commands) == 2 and all({"--replicas=2", "--failover=0.5"} <= set(command) for command in commands)
