"""The bundled apps with loops, through `iceflow run`."""

import queue
import subprocess
import sys
import threading
from random import Random

import pytest

from iceflow import ConfigError
from iceflow.config.target import load_target
from tests.apps import references as ref

WORKERS = pytest.mark.parametrize("workers", [1, 2, 4])


def command(app, workers, **params):
    flags = [word for key, value in params.items() for word in ("-p", f"{key}={value}")]
    return [sys.executable, "-m", "iceflow", "run", app, "--workers", str(workers), *flags]


def run(app, workers, **params):
    done = subprocess.run(command(app, workers, **params), capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


def graph_for(workers):
    return ref.karate_club() if workers == "published" else ref.random_edges(Random(workers), 40, 70)


GRAPHS = pytest.mark.parametrize(("workers", "graph"), [(1, 1), (2, "published"), (4, 4)])


@WORKERS
def test_hamming_numbers_come_in_order(workers):
    ref.check_hamming(run("hamming", workers, count=60 + workers), 60 + workers)


@GRAPHS
def test_reach_equals_networkx(tmp_path, workers, graph):
    edges = graph_for(graph)
    starts = [*dict.fromkeys(a for a, _ in edges[::9]), "nowhere"]
    ref.check_reach(run("reach", workers, edges=ref.edge_file(tmp_path, edges), starts=",".join(starts)), edges, starts)


@GRAPHS
def test_closure_equals_networkx(tmp_path, workers, graph):
    edges = graph_for(graph)
    ref.check_closure(run("closure", workers, edges=ref.edge_file(tmp_path, edges)), edges)


@GRAPHS
def test_pagerank_equals_networkx(tmp_path, workers, graph):
    edges = graph_for(graph)
    ref.check_pagerank(run("pagerank", workers, edges=ref.edge_file(tmp_path, edges), rounds=12), edges, 12)


@WORKERS
def test_merge_sort_equals_sorted(tmp_path, workers):
    lines = ref.random_lines(Random(workers), 3000)
    (tmp_path / "in").write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    assert run("merge-sort", workers, input=tmp_path / "in", small=100).split("\n")[:-1] == sorted(lines)


def test_reach_answers_each_query_on_standard_input_before_the_next_is_asked(tmp_path):
    edges = ref.edge_file(tmp_path, [("a", "b"), ("b", "c"), ("c", "b")])
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command("reach", 2, edges=edges, starts="-"), **pipes) as process:
        lines = queue.Queue()
        threading.Thread(target=lambda: [lines.put(line) for line in process.stdout], daemon=True).start()
        try:
            for start, reached in [("a", "abc"), ("c", "bc"), ("a", "abc")]:
                print(start, file=process.stdin, flush=True)
                assert sorted(lines.get(timeout=60) for _ in reached) == [f"{start}\t{node}\n" for node in reached]
            process.stdin.close()
            assert process.wait(60) == 0
        finally:
            process.terminate()


def test_a_bad_edge_is_refused_with_its_file_and_line(tmp_path):
    (tmp_path / "edges").write_text("a b\n\n# note\nb c 0.5\n")
    done = subprocess.run(command("closure", 1, edges=tmp_path / "edges"), capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (1, "")
    assert "edges:4: an edge is two columns" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("app", "params", "message"),
    [
        ("hamming", {"count": -1}, "cannot be -1"),
        ("pagerank", {"edges": __file__, "rounds": -1}, "`rounds`"),
        ("pagerank", {"edges": __file__, "rounds": 1, "damping": 85}, "from 0 to 1"),
        ("merge-sort", {"input": __file__, "small": 0}, "at least 1"),
        ("reach", {"edges": "-", "starts": "-"}, "standard input"),
    ],
)
def test_a_senseless_parameter_is_refused_before_anything_runs(app, params, message):
    with pytest.raises(ConfigError, match=message):
        load_target(app, {key: str(value) for key, value in params.items()})
