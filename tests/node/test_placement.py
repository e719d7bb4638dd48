"""Who gets which instance, between real daemons."""

import textwrap

from tests.support.daemons import Squares, hosts
from tests.support.runs import total


def test_two_nodes_that_offer_the_same_instance_never_both_run_it(app):
    nodes = [app.node(name, "--actors", "square", "--until-done") for name in "bc"]
    a = app.node("a", "--actors", "read,write", "--until-done")
    for node in nodes:
        node.says("hosting square/1", "does not run here")
    app.ends(1000, a, *nodes)
    assert sorted("hosting square/1" in node.log for node in nodes) == [False, True]
    assert total(a.report, "square", "records_in") == 1000


def test_two_would_be_coordinators_started_together_make_one_run(app):
    nodes = [app.node(name, "--actors", "read,square,write", "--until-done") for name in "ab"]
    for node in nodes:
        node.says("founding", "joining")
    app.status(alive="ab")  # a run that ends at once would not wait for a member that it has not heard of
    app.ends(1000, *nodes)
    assert sorted((node.log.count("founding"), node.log.count("hosting")) for node in nodes) == [(0, 0), (1, 3)]


def test_nodes_without_a_list_take_what_is_left_and_a_spare_gets_none(tmp_path, uri):
    with Squares(tmp_path, uri, instances=2) as app:
        config = tmp_path / "app.yaml"  # keeps b and c from creating a run, so that both are waiting when a does
        config.write_text(
            f"flow: {app.target}\nparams: {{directory: null, instances: 2}}\nnodes: {{a: {{actors: [read]}}}}"
        )
        others = [app.node(name, "--until-done", target=config) for name in "bc"]
        others.append(app.node("spare", "--spare", "--until-done", target=config))
        for node in others:
            node.says("awaiting a run")
        a = app.node("a", "--until-done", target=config).says("hosting")
        app.status(alive=["a", "b", "c", "spare"])
        app.ends(1000, a, *others)
    assert {node for instance, node in hosts(a.report).items() if instance != "read/1"} <= {"b", "c"}


def test_a_spare_takes_what_nobody_offers(app):
    spare = app.node("spare", "--spare", "--until-done")
    a = app.node("a", "--actors", "read,write", "--until-done")
    app.ends(100, a, spare)
    assert hosts(a.report) == {"read/1": "a", "square/1": "spare", "write/1": "a"}


def test_the_configs_nodes_place_instances_and_actors_overrides_them(app):
    config = app.directory / "app.yaml"
    config.write_text(
        textwrap.dedent(f"""
            flow: {app.target}
            params: {{directory: null, instances: 2}}
            nodes:
              a: {{actors: [read]}}
              b: {{actors: [square/2]}}
              c: {{actors: [square/1, write]}}
        """)
    )
    a = app.node("a", "--until-done", target=config)
    b = app.node("b", "--until-done", "--actors", "square/2,write", target=config)
    a.says("square/1 (meant for node 'c')")
    app.ends(100, a, b, app.node("c", "--until-done", target=config))
    assert hosts(a.report) == {"read/1": "a", "square/1": "c", "square/2": "b", "write/1": "b"}
