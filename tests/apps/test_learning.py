"""The `k-means` and `svm` apps against scikit-learn, and their files of numbers."""

import os
import re
import signal
from random import Random

import numpy as np
import pytest
from iceflow.apps import k_means, svm
from iceflow.apps.readers import labelled_rows, numbers
from iceflow.apps.readers.numbers import Numbers
from sklearn import datasets
from sklearn.cluster import KMeans
from sklearn.linear_model import SGDClassifier
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import iceflow as ice
from tests.io.harness import FakeContext, blocks_of, read_all, read_with_a_crash_after_every_commit
from tests.sim.world import World, draw_setting, run_through_faults


@pytest.fixture
def files(tmp_path):
    """Writes each table or text to a file, and gives the paths by the same names."""

    def write(**contents):
        for name, content in contents.items():
            if isinstance(content, str):
                (tmp_path / f"{name}.csv").write_bytes(content.encode())
            else:
                np.savetxt(tmp_path / f"{name}.csv", content, "%.17g", ",")
        return {name: str(tmp_path / f"{name}.csv") for name in contents} | {"output": str(tmp_path / "out")}

    return write


def simulated(app, workers, seed=None, **params):
    """With a seed, under faults. Gives the output's rows."""
    setting = {} if seed is None else draw_setting(Random(seed))
    world = World(app.main.compile(workers, params), seed or 0, nodes=workers, **setting)
    world.finish() if seed is None else run_through_faults(world)
    with open(params["output"]) as output:
        return [line.rstrip("\n").split("\t") for line in output]


def blobs(count, columns, clusters, seed=0):
    points, _ = datasets.make_blobs(count, columns, centers=clusters, cluster_std=3, random_state=seed)
    return points, points[:clusters]


def lloyd(points, centers, rounds):
    fitted = KMeans(len(centers), init=centers, n_init=1, max_iter=rounds, tol=0, algorithm="lloyd").fit(points)
    return fitted.cluster_centers_


def assert_close(rows, expected, within=1e-9):
    np.testing.assert_allclose(np.array(rows, dtype=float), np.array(expected, dtype=float), rtol=0, atol=within)


@pytest.mark.parametrize(("workers", "columns"), [(1, 1), (2, 2), (3, 7), (5, 3)])
def test_k_means_equals_lloyd_under_faults(files, workers, columns):
    points, centers = blobs(500, columns, 6, seed=workers)
    rows = simulated(k_means, workers, seed=workers, **files(points=points, centers=centers), rounds=4)
    assert_close(rows, lloyd(points, centers, 4))


def test_k_means_tells_close_points_apart_far_from_the_origin(files):
    points, centers = (table + 1e9 for table in blobs(500, 2, 6))
    rows = simulated(k_means, 2, **files(points=points, centers=centers), rounds=3)
    assert_close(rows, lloyd(points, centers, 3), within=1e-4)


def test_an_empty_cluster_keeps_its_centre_even_with_fewer_points_than_workers(files):
    rows = simulated(k_means, 3, **files(points="1,1\n3,2\n", centers="90,9\n0,0\n-70,7\n"), rounds=2)
    assert_close(rows, [[90, 9], [2, 1.5], [-70, 7]])


def test_no_rounds_give_the_centres_in_their_order_however_many(files):
    centers = np.random.default_rng(0).random((1000, 120))
    assert_close(simulated(k_means, 2, **files(points=centers[:1], centers=centers), rounds=0), centers, within=0)


def test_points_are_spread_evenly(files):
    path, shares = files(points=np.random.default_rng(0).random((60_000, 2)))["points"], {}

    @ice.program
    def main(flow):
        sizes = k_means.spread(flow.source(Numbers(path)), flow.workers).map(lambda block: (flow.worker, len(block)))
        shares.update(sizes.keyed_reduce(lambda a, b: a + b).collect())

    World(main.compile(3), nodes=3).finish()
    assert shares == dict.fromkeys(range(3), pytest.approx(20_000, abs=10))


@pytest.mark.parametrize("workers", [1, 3])
def test_k_means_from_the_command_line(shell, files, workers):
    points, centers = blobs(30_000, 3, 8)
    params = files(points=points, centers=centers) | {"rounds": 5, "output": "-"}
    out = shell.run("k-means", "--workers", workers, params=params).finish().out
    assert_close([row.split("\t") for row in out.splitlines()], lloyd(points, centers, 5))


def test_k_means_goes_on_when_a_worker_is_killed(shell, files):
    points, centers = blobs(3000, 2, 12)
    shell.write(
        "pausing.py",
        """
        import os, pathlib, time
        from iceflow.apps import k_means

        average, calls = k_means.average, []

        def pausing(sums, centers):
            calls.append(None)
            if len(calls) == 4 and not os.path.lexists("victim"):
                try:
                    os.symlink(str(os.getpid()), "victim")
                    time.sleep(600)
                except FileExistsError:
                    pass
            return average(sums, centers)

        k_means.average = pausing
        main = k_means.main
        """,
    )
    params, victim = files(points=points, centers=centers) | {"rounds": 8}, shell.directory / "victim"
    run = shell.run("pausing.py", "--workers", 2, params=params)
    run.until(victim.is_symlink)
    os.kill(int(os.readlink(victim)), signal.SIGKILL)
    run.finish()
    assert not np.allclose(lloyd(points, centers, 7), lloyd(points, centers, 8)), "a lost round must show"
    assert_close(np.loadtxt(params["output"]), lloyd(points, centers, 8))


def generated(count, **options):
    features, labels = datasets.make_classification(count, 20, n_informative=8, random_state=1, **options)
    return features * np.logspace(-3, 5, 20) + 1000, labels


DATA = {
    "breast cancer": lambda: datasets.load_breast_cancer(return_X_y=True),
    "digits": lambda: datasets.load_digits(return_X_y=True),
    "wine": lambda: datasets.load_wine(return_X_y=True),
    "noisy": lambda: generated(8000, flip_y=0.1),
    "lopsided": lambda: generated(5000, weights=[0.9], class_sep=2),
}


def labelled(name, relabel=lambda labels: labels):
    """Training and test tables, sorted by label, and the accuracy of scikit-learn on them."""
    features, labels = DATA[name]()
    tables = train_test_split(np.column_stack([relabel(labels), features]), test_size=0.3, random_state=0)
    train, test = (table[table[:, 0].argsort()] for table in tables)
    peer = make_pipeline(StandardScaler(), SGDClassifier(random_state=0)).fit(train[:, 1:], train[:, 0].astype(str))
    return train, test, peer.score(test[:, 1:], test[:, 0].astype(str))


@pytest.mark.parametrize(
    ("name", "workers", "relabel"),
    [
        ("breast cancer", 1, lambda labels: labels),
        ("breast cancer", 3, lambda labels: 2 * labels - 1),
        ("digits", 2, lambda labels: labels),
        ("wine", 2, lambda labels: labels + 1),
        ("noisy", 3, lambda labels: 7.5 - 3 * labels),
        ("lopsided", 2, lambda labels: labels),
    ],
)
def test_svm_is_within_two_points_of_scikit_learn(files, name, workers, relabel):
    train, test, theirs = labelled(name, relabel)
    ((word, ours),) = simulated(svm, workers, **files(train=train, test=test), rounds=10)
    assert word == "accuracy"
    assert theirs - 0.02 <= float(ours) <= 1


def test_svm_gives_under_faults_what_it_gives_from_the_command_line(shell, files):
    train, test, _ = labelled("digits")
    params = files(train=train, test=test) | {"rounds": 3}
    out = shell.run("svm", "--workers", 2, params=params | {"output": "-"}).finish().out
    assert simulated(svm, 2, seed=3, **params) == [out.split()]


def test_svm_counts_a_label_that_it_has_never_seen_as_missed(files):
    params = files(train="0,-1,5\n1,1,5\n", test="0,-2,5\n1,2,900\n1,3,5\n2,3,5\n")
    assert simulated(svm, 3, **params, rounds=2) == [["accuracy", "0.75"]]


def libsvm_text(table, first_index=1, extra=""):
    pairs = (" ".join(f"{at}:{x!r}" for at, x in enumerate(row[1:], first_index) if x) for row in table.tolist())
    return "".join(f"{label:+g} {extra}{row} # a note\n" for label, row in zip(table[:, 0], pairs, strict=True))


@pytest.mark.parametrize(
    ("name", "workers", "relabel", "options"),
    [
        ("digits", 2, lambda labels: labels, {"first_index": 0}),
        ("breast cancer", 3, lambda labels: 2 * labels - 1, {"extra": "qid:7 "}),
        ("breast cancer", 1, lambda labels: labels + 1, {"first_index": 10**12}),
    ],
)
def test_libsvm_rows_give_what_the_dense_table_gives(files, name, workers, relabel, options):
    train, test, _ = labelled(name, relabel)
    dense = simulated(svm, workers, **files(train=train, test=test), rounds=2)
    sparse = files(train=libsvm_text(train, **options), test=libsvm_text(test, **options))
    assert simulated(svm, workers, **sparse, rounds=2) == dense


def test_libsvm_test_rows_may_have_fewer_or_more_features_than_the_training_rows(files):
    params = files(train="0\n1 2:1 5:1\n0 5:1\n1 2:2\n", test="0\n1 2:3 9:-1000\n0 1:1000\n1 2:1\n")
    assert simulated(svm, 2, **params, rounds=3) == [["accuracy", "1.0"]]


@pytest.mark.parametrize("sparse", [False, True])
def test_a_restart_deals_each_row_to_the_same_shard(files, tmp_path, monkeypatch, sparse):
    monkeypatch.setattr(numbers, "_BLOCK_NUMBERS", 50)
    table = np.column_stack([np.arange(200), np.random.default_rng(0).random((200, 2))])
    source = Numbers(files(train=libsvm_text(table) if sparse else table)["train"], labelled=True)

    def shards(parts):
        dealt = [pair for part in parts for pair in labelled_rows.deal(part, 3)]
        return [
            labelled_rows.labels_of(labelled_rows.concatenate([p for n, p in dealt if n == s])).tolist()
            for s in range(3)
        ]

    unbroken = shards(read_all(source))
    with blocks_of(500):
        assert shards(read_with_a_crash_after_every_commit(source, FakeContext(tmp_path / "state"))) == unbroken
    assert sorted(label for shard in unbroken for label in shard) == list(range(200))


def test_k_means_gives_the_same_digits_however_its_input_is_read(files, monkeypatch):
    monkeypatch.setattr(numbers, "_BLOCK_NUMBERS", 100)
    points, centers = blobs(600, 2, 4)
    params = files(points=points, centers=centers) | {"rounds": 2}
    unbroken = simulated(k_means, 3, **params)
    with blocks_of(3000):
        assert simulated(k_means, 3, seed=1, **params) == unbroken


def test_numbers_pass_over_blank_lines_and_comments(files):
    params = files(points="0,0", centers="\ufeff# x,y\r\n 1e3 , -.5\r\n\r\n  \n+2,3.\n#")
    assert_close(simulated(k_means, 1, **params, rounds=0), [[1000, -0.5], [2, 3]])


@pytest.mark.parametrize(
    ("points", "message"),
    [
        ("x,y\n1,2\n", r"points.csv:1: column 1 is 'x'.*if this is a header"),
        ("1,2\n\n# 3\n4,five\n", r"points.csv:4: column 2 is 'five'.*correct the line"),
        ("1,2\nnan,3\n", r"points.csv:2: column 1 is 'nan', but rows are finite numbers"),
        ("1,2\n3,1e999\n", r"points.csv:2: column 2 is '1e999'"),
        ("1,2\n,3\n", r"points.csv:2: column 1 is ''"),
        ("1,2\n3,4,5\n", r"points.csv:2: '3,4,5' has 3 columns where .* have 2"),
        pytest.param(f"1,{'2' * 30}\n" * 50_000 + "3\n", r"points.csv:50001: '3' has 1 column", id="far down"),
        ("1,2,3\n", r"the points have 3 columns and the centres have 2"),
        ("", r"points.csv has no rows"),
        ("# nothing\n\n", r"points.csv has no rows"),
    ],
)
def test_bad_points_are_named(files, points, message):
    with pytest.raises(Exception, match=message):
        simulated(k_means, 2, **files(points=points, centers="0,0\n"), rounds=1)


@pytest.mark.parametrize(
    ("train", "test", "message"),
    [
        ("1,2\n1,3\n", "1,2\n", r"train.csv is the label, and must have from 2 .* it has 1"),
        ("0\n1\n", "1\n", r"train.csv has one column"),
        ("0,2\n1,3\n", "1,2,3\n", r"test.csv:1: '1,2,3' has 3 columns where .* have 2"),
        ("0,2\n1,3\n", "", r"test.csv has no rows"),
        ("0,2\n1,3\n", "-1,2\n1,3\n", r"test.csv has labels that .* lacks its label 0"),
        ("0,2\n1,3\n", "1 1:3\n", r"test.csv:1: '1 1:3' is a LIBSVM row, unlike"),
        ("0 1:2\n1 1:3\n", "1,3\n", r"test.csv:1: '1,3' is not a LIBSVM row"),
        ("0 1:2\n1 1:3 1:4\n", "1\n", r"train.csv:2: .* the index 1 twice"),
        ("0 1:2\n1 1:nan\n", "1\n", r"train.csv:2: .* it has '1:nan'"),
        ("0 1:2\n1 1:3 2\n", "1\n", r"train.csv:2: .* it has '2'"),
        ("0,1 1:2\n", "1\n", r"train.csv:1: a LIBSVM row is one label .* the label is '0,1'"),
    ],
)
def test_bad_examples_are_named(files, train, test, message):
    with pytest.raises(Exception, match=message):
        simulated(svm, 2, **files(train=train, test=test), rounds=1)


@pytest.mark.parametrize(
    ("change", "code", "message"),
    [
        ({"centers": "absent.csv"}, 2, r"absent\.csv"),
        ({"rounds": -1}, 2, r"rounds is a count"),
        ({}, 1, r"points\.csv:2: column 1 is 'x'"),
    ],
)
def test_the_command_line_says_what_is_wrong_in_one_line(shell, files, change, code, message):
    params = files(points="1\nx\n" if code == 1 else "1\n", centers="1\n") | {"rounds": 1} | change
    assert re.search(message, shell.run("k-means", "--workers", 2, params=params).refusal(code))
