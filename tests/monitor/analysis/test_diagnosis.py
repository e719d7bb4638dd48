"""The diagnosis, on made-up reports. `test_simulated.py` and `test_processes.py` have real ones."""

from tests.monitor.reports import LIMIT, Scene, slow_chain


def verdict(scene):
    diagnosis = scene.snapshot().diagnosis
    return diagnosis.cause, diagnosis.actor, diagnosis.instance


def test_cpu_is_told_from_waiting():
    assert slow_chain().snapshot().diagnosis.sentence == (
        "work/1 on node b is the bottleneck: it is busy 100% of the time, limited by CPU."
    )
    assert verdict(slow_chain().set("work", cpu=0.02)) == ("waiting", "work", 1)


def test_threads_that_share_an_interpreter_are_limited_by_cpu_but_one_that_sleeps_beside_them_is_not():
    crowded = slow_chain().set("write", node="b", busy=0.7, cpu=0.6).node("b", cpu=1.0)
    assert verdict(crowded.set("work", cpu=0.35)) == ("cpu", "work", 1)
    assert verdict(crowded.set("work", cpu=0.01)) == ("waiting", "work", 1)


def test_an_actor_that_is_always_busy_with_no_queue_before_it_keeps_up():
    assert verdict(Scene("read>work", "work>write").set("work", busy=1.0, cpu=1.0)) == ("none", None, None)


def test_a_slow_actor_is_named_before_its_queue_is_full():
    scene = slow_chain().set("read", busy=1.0, blocked=0, cpu=1.0).stream("read", "work", backlog=LIMIT // 3)
    assert verdict(scene) == ("cpu", "work", 1)


def test_of_two_saturated_actors_the_later_is_named():
    scene = slow_chain().set("write", busy=0.9).stream("work", "write", backlog=LIMIT // 3)
    assert verdict(scene) == ("waiting", "write", 1)


def test_backpressure_is_followed_to_its_end():
    scene = slow_chain().set("work", busy=0.45, blocked=0.55).set("write", busy=0.75, cpu=0.7)
    assert verdict(scene.stream("work", "write", backlog=LIMIT)) == ("cpu", "write", 1)


def test_instances_that_are_alike_are_named_together_and_a_hot_one_alone():
    scene = slow_chain()
    scene.instances |= {("work", n): dict(scene.instances["work", 1]) for n in (2, 3, 4)}
    assert "work is the bottleneck: its 4 instances are busy 100%" in scene.snapshot().diagnosis.sentence
    scene.set("work", busy=0.1, rate=10).stream("read", "work", backlog=0)
    scene.set("work/3", busy=1.0, rate=120).stream("read", "work/3", backlog=LIMIT)
    assert verdict(scene) == ("cpu", "work", 3)
    assert (
        "(the other instances 10%), limited by CPU; the load is skewed, and it gets 80%"
        in scene.snapshot().diagnosis.sentence
    )


def test_a_full_queue_before_a_starved_consumer_is_the_network():
    scene = slow_chain().set("work", busy=0.04, cpu=0.04).stream("read", "work", round_trip=0.25, retries=3)
    diagnosis = scene.snapshot().diagnosis
    assert (diagnosis.cause, diagnosis.edge, diagnosis.nodes) == ("network", ("read", "work"), ("a", "b"))
    assert "from node a to node b" in diagnosis.sentence and "(round trip 250 ms, 3 retries/s)" in diagnosis.sentence
    assert (
        "nothing arrives: timeout"
        in scene.stream("read", "work", rate=0, trouble="timeout").snapshot().diagnosis.sentence
    )


def test_a_long_link_that_keeps_up_is_no_bottleneck():
    scene = Scene("read>work").set("work", node="b").stream("read", "work", round_trip=0.6, backlog=180)
    assert scene.snapshot().diagnosis.sentence == "The flow keeps up with its input of 100 records/s."


def test_work_on_a_complete_epoch_needs_no_queue():
    scene = Scene("read>sort", "sort>write").set("read", done=True).set("sort", busy=1.0, cpu=1.0, frontier=0)
    assert verdict(scene.set("write", frontier=0)) == ("cpu", "sort", 1)


def test_the_members_of_a_loop_take_turns():
    loop = Scene("read>head", "head>body", "head<body", "head>write").set("body", node="b")
    loop.set("head", busy=0.3, cpu=0.3).set("body", busy=0.6, cpu=0.6)
    assert verdict(loop) == ("none", None, None)
    loop.set("head", frontier=3).set("body", frontier=3)
    assert verdict(loop) == ("cpu", "body", 1)
    loop.set("head", busy=0.02).set("body", busy=0.03).stream("body", "head", round_trip=0.2)
    assert (loop.snapshot().diagnosis.cause, loop.snapshot().diagnosis.edge) == ("network", ("body", "head"))


def test_a_source_is_the_limit_only_if_it_computes_or_delivers():
    scene = Scene("read>write").set("read", busy=0.98, cpu=0.9)
    assert verdict(scene) == ("cpu", "read", 1)
    assert verdict(scene.set("read", cpu=0.01)) == ("waiting", "read", 1)
    assert scene.set("read", rate=0).snapshot().diagnosis.sentence == "The flow keeps up; no input is arriving."


def test_a_flow_that_is_blocked_is_never_said_to_keep_up():
    scene = Scene("read>write").set("read", busy=0.82, blocked=0.18, cpu=0.8).set("write", busy=0.85, cpu=0.8)
    assert verdict(scene.stream("read", "write", backlog=LIMIT // 2, rate=1000)) == ("cpu", "write", 1)
    assert verdict(Scene("read>write").set("read", blocked=0.9))[0] == "unknown"


def test_a_node_that_is_down_matters_only_if_the_flow_needs_it():
    assert slow_chain().node("b", alive=False).snapshot().diagnosis.sentence == (
        "Node b is down or out of reach, so the flow waits for work/1."
    )
    assert verdict(slow_chain().node("spare", alive=False).node("old", alive=False, drained=True))[0] == "cpu"
    unread = slow_chain().set("read", node="c", done=True).node("c", alive=False)
    assert (unread.snapshot().diagnosis.cause, unread.snapshot().diagnosis.nodes) == ("down", ("c",))
    assert "No node answers" in slow_chain().node("a", alive=False).node("b", alive=False).snapshot().diagnosis.sentence


def test_the_states_that_need_no_rates():
    scene = slow_chain()
    assert scene.snapshot(samples=1).diagnosis.cause == "unknown"
    assert verdict(scene.set("work", node=None)) == ("unplaced", "work", 1)
    for actor in ("read", "work", "write"):
        scene.set(actor, done=True)
    assert scene.snapshot().diagnosis.sentence == "The flow is done."
    scene.failures = ["actor 'work' failed: KeyError: 3\nTraceback (most recent call last):"]
    assert scene.snapshot().diagnosis.sentence == "The flow has failed: actor 'work' failed: KeyError: 3"
