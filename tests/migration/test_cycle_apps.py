"""The bundled apps with cycles resume the state and the backlogs that 0.1.0 left when it was killed."""

from iceflow.config.target import load_target
from iceflow.migration.format_1.apps.cycles import convert_cycle_app
from iceflow.model.tags import Tag
from iceflow.state.actor_state import State
from iceflow.state.disk_list import DiskList
from iceflow.store import Batch, MemoryStore
from tests.apps import references as ref
from tests.apps.test_components import from_scratch
from tests.migration.stored import app_arguments, count, unpack


def resume(shell, app):
    shell.run(*app_arguments(app)).finish()
    return shell.read("results.tsv")


def edges_of(shell):
    return [tuple(line.split()) for line in shell.read("input").splitlines()]


def test_closure_resumes(shell, tmp_path):
    unpack("closure", tmp_path)
    assert 600 < count(tmp_path, "join", "records_in") < 80 * 81 // 2
    ref.check_closure(resume(shell, "closure"), edges_of(shell))


def test_reach_resumes(shell, tmp_path):
    unpack("reach", tmp_path)
    assert 30 < count(tmp_path, "join", "records_out") < 150
    ref.check_reach(resume(shell, "reach"), edges_of(shell), ["n0", "n9"])


def test_merge_sort_resumes(shell, tmp_path):
    unpack("merge_sort", tmp_path)
    assert count(tmp_path, "merge", "records_in") > 2 * count(tmp_path, "merge", "records_out")  # some halves wait
    assert resume(shell, "merge-sort").splitlines() == sorted(shell.read("input").splitlines())


def test_components_resumes_with_epochs_that_wait_for_its_loop(shell, tmp_path):
    unpack("components", tmp_path)
    assert count(tmp_path, "nodes", "records_out") > 60 and "\n10\t" not in shell.read("results.tsv")
    changes = [(int(epoch), sign, int(a), int(b)) for epoch, sign, a, b in edges_of(shell)]
    assert resume(shell, "components").splitlines() == from_scratch(changes)


def test_reach_keeps_the_nodes_that_wait_for_edges():
    state, writes = State(store := MemoryStore()), Batch()
    state.by_key("early").update({"a": [("a", 0, (0,), 1)], "b": [("a", 0, (1,), 1), ("b", 2, (0,), 2)]})
    state.save(writes)
    store.commit(writes)
    convert_cycle_app(
        store, load_target("reach", {"edges": "x", "starts": "a"}).program.actors["join"], writes := Batch()
    )
    store.commit(writes)
    assert list(DiskList(State(store), "early")) == [((0, 1, "a"), ["a", "b"]), ((2, 2, "b"), ["b"])]


def test_reach_keeps_the_nodes_that_each_query_has_seen():
    state, writes = State(store := MemoryStore()), Batch()
    end = Tag(2, (0,), (("query", 0),)).after_rounds()
    state.by_key("seen", tag=end.with_(query=1)).update(dict.fromkeys("ab"))
    state.by_key("seen", tag=end.with_(query=2)).update(dict.fromkeys("b"))
    state.save(writes)
    store.commit(writes)
    actor = load_target("reach", {"edges": "x", "starts": "a"}).program.actors["dup-elim"]
    convert_cycle_app(store, actor, writes := Batch())
    store.commit(writes)
    assert sorted(State(store).as_list("visits", tag=end)) == [(1, "a", "b"), (2, "b")]
