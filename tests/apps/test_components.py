"""`components` against NetworkX, in simulation with faults and through `iceflow run`."""

import queue
import subprocess
import sys
import threading
from itertools import groupby
from random import Random

import networkx as nx
import pytest
from iceflow.apps.components import build, components, drawn_turn, named_by_smallest

import iceflow as ice
from iceflow.state.actor_state import State
from tests.sim.world import Collect, Listed, World, simulate


def random_changes(random, nodes, epochs):
    """Some rows add an edge that is there, or remove one that is not, and either end may come first."""
    rows, epoch = [], random.randrange(2)
    for number in range(epochs):
        for _ in range(random.randint(1, 5) if number else nodes):
            ends = [random.randrange(-2, nodes), random.randrange(-2, nodes)]
            sign = "+" if not number or random.random() < 0.45 else "-"
            if rows and random.random() < (0.8 if sign == "-" else 0.1):
                ends = random.sample(random.choice(rows)[2:], 2)
            rows.append((epoch, sign, *ends))
        epoch += random.choice([1, 1, 1, 10**12])
    return rows


def from_scratch(changes):
    graph, before, lines = nx.Graph(), set(), []
    for epoch, rows in groupby(changes, lambda row: row[0]):
        for _, sign, a, b in rows:
            (graph.add_edges_from if sign == "+" else graph.remove_edges_from)([(a, b)])
        parts = nx.connected_components(nx.Graph(list(graph.edges)))
        after = {(node, min(part)) for part in parts for node in part}
        differing = sorted((node, (node, label) in after, label) for node, label in before ^ after)
        lines += [f"{epoch}\t{'-+'[added]}\t{node}\t{label}" for node, added, label in differing]
        before = after
    return lines


def write(tmp_path, changes):
    (tmp_path / "changes").write_text("# epoch, sign, ends\n\n" + "".join("{} {}\t{} {}\n".format(*c) for c in changes))
    return str(tmp_path / "changes")


def command(changes, workers):
    return [sys.executable, "-m", "iceflow", "run", "components", "--workers", str(workers), "-p", f"changes={changes}"]


@pytest.mark.parametrize("seed", range(3))
def test_every_epoch_equals_networkx_despite_faults(tmp_path, seed):
    changes = random_changes(Random(seed), 10, 5)
    simulate(lambda: build(write(tmp_path, changes), str(tmp_path / "out"), instances=1 + seed % 3), seed)
    assert (tmp_path / "out").read_text().splitlines() == from_scratch(changes)


def test_instances_reach_every_step_that_keeps_state():
    actors = build("-", instances=3).compile().graph.actors
    assert {
        actors[name].instances for name in ("edges", "nodes", "labels", "offers", "least", "smallest", "names")
    } == {3}


@pytest.mark.parametrize("workers", [1, 2, 4])
def test_every_epoch_equals_networkx_in_processes(tmp_path, workers):
    changes = random_changes(Random(workers), 12, 4)
    split = [*command(write(tmp_path, changes), workers), "-p", f"instances={min(workers, 2)}"]
    done = subprocess.run(split, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == from_scratch(changes)


def test_each_epoch_on_standard_input_is_answered_before_the_next_is_given():
    story = [
        ("0 + 1 2\n0 + 3 2\n1", ["0 + 1 1", "0 + 2 1", "0 + 3 1"]),
        ("1 + 2 1\n1 - 1 2\n2 - 8 9", ["1 - 1 1", "1 - 2 1", "1 + 2 2", "1 - 3 1", "1 + 3 2"]),
        ("2 + 5 5\n3", ["2 + 5 5"]),
    ]
    with subprocess.Popen(command("-", 2), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        lines = queue.Queue()
        threading.Thread(target=lambda: [lines.put(line) for line in process.stdout], daemon=True).start()
        try:
            for given, rows in story:
                print(given, file=process.stdin, flush=True)
                assert [" ".join(lines.get(timeout=60).split()) for _ in rows] == rows
            process.stdin.close()
            assert process.wait(60) == 0
        finally:
            process.terminate()


@pytest.mark.parametrize("first", [0, 10**6, -(2**63), 10**30])
def test_few_labels_spread_whatever_the_ids_are(tmp_path, first):
    """A turn is looked up for each label that a node weighs."""
    grid = nx.convert_node_labels_to_integers(nx.grid_2d_graph(12, 12), first)
    changes = [(0, "+", a, b) for a, b in grid.edges]
    flow, turns = ice.Flow("grid"), []
    edges = ice.Collection(flow.source(Listed([(edge, 1) for edge in grid.edges])))
    components(edges, lambda node: turns.append(node) or drawn_turn(node)).changes().sink(Collect())
    World(flow, nodes=1).finish()
    assert len(turns) < 12 * len(grid)
    World(build(write(tmp_path, changes), str(tmp_path / "out")), nodes=1).finish()
    assert (tmp_path / "out").read_text().splitlines() == from_scratch(changes)


def test_state_does_not_grow_with_the_epochs():
    """Each epoch adds a node that is new, and takes away the oldest, whose label all the others had."""
    rows, sink, flow = [(0, ((0, 1), 1)), (0, ((1, 2), 1))], Collect(), ice.Flow("churn")
    changes = flow.source(Listed(rows, endless=True), epoch=lambda row: row[0]).map(lambda row: row[1])
    named_by_smallest(components(ice.Collection(changes), drawn_turn)).changes().sink(sink)
    world = World(flow, nodes=1, check=False)

    def stored_after(first, last):
        sizes = []
        for epoch in range(first, last):
            rows.extend([(epoch, ((epoch + 1, epoch + 2), 1)), (epoch, ((epoch - 1, epoch), -1))])
            world.run_until(lambda epoch=epoch: sink.rows and sink.rows[-1][0].epoch == epoch - 1)
            states = [State(disk) for disk in world.disks.values()]
            sizes.append(sum(len(repr(table.find(None))) for state in states for table in state.tables()))
        return max(sizes)

    assert stored_after(1, 10) * 1.5 > stored_after(10, 30)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("3 + 1", "a change is an epoch"),
        ("3 * 1 2", "a change is an epoch"),
        ("3 + a b", "a change is an epoch"),
        ("-1 + 1 2", "a change is an epoch"),
        (f"{2**63} + 1 2", "a change is an epoch"),
        ("2 + 1 2", "epoch 2 follows 3"),
    ],
)
def test_a_bad_row_is_refused_with_its_file_and_line(tmp_path, row, message):
    (tmp_path / "changes").write_text(f"3 + 1 2\n\n# note\n{row}\n")
    with pytest.raises(ice.FlowError, match=f"changes:4: {message}"):
        World(build(str(tmp_path / "changes"), str(tmp_path / "out")), nodes=1).finish()
