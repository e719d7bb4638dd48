"""The jobs for the bundled apps. Each reads the same file as its plain twin, and both write the same rows."""

import csv
import heapq
import signal
import subprocess
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from importlib import import_module
from itertools import chain, groupby, islice
from operator import itemgetter
from pathlib import Path
from typing import Any
from zlib import crc32

import msgspec
import numpy as np

from benchmarks.corners.data import Data
from benchmarks.corners.jobs import Job
from benchmarks.harness import iceflow_run

ROUNDS, DAMPING = 10, 0.85
CLUSTER, CENTERS, FEATURES = 100, 10, 8  # nodes; the centres of k-means; the coordinates of a point
EDGES_FOR_A_QUERY = 1000
WINDOW = 60
VIDEO_MODULES = ("flow", "pictures", "scene", "vision")

Graph = dict[str, list[str]]


def path(data: Data, name: str = "input") -> Path:
    return data.directory / name


def write_rows(file: Path, rows: Iterable[Iterable[Any]], delimiter: str = "\t") -> None:
    with file.open("w", newline="") as output:
        csv.writer(output, delimiter=delimiter, lineterminator="\n").writerows(rows)


def app(name: str, parameter: str, **others: object) -> Callable[[Data], tuple[str, dict[str, object]]]:
    """Describe a run of the app in which `parameter` names the input file."""
    return lambda data: (name, {parameter: path(data), **others})


def digest_in_order(output: Path) -> object:
    digest = 0
    with output.open("rb") as lines:
        for line in lines:
            digest = crc32(line, digest)
    return digest


def digest_of_rounded(output: Path) -> object:
    """Like `digest_of_lines`, for numbers that may differ in their last digits."""
    with output.open() as lines:
        rows = ([f"{float(cell):.5e}" if "." in cell else cell for cell in line.split()] for line in lines)
        return sum(crc32(" ".join(row).encode()) for row in rows)


def write_text(data: Data) -> None:
    blocks = ([key for key, _ in data.block(number)] for number in range(data.blocks))
    write_rows(path(data), (words[at : at + 8] for words in blocks for at in range(0, len(words), 8)), " ")


def plain_word_count(data: Data) -> None:
    counts = Counter[str]()
    with path(data).open() as file:
        while lines := file.readlines(2**16):
            counts.update("".join(lines).split())
    write_rows(data.output, counts.items())


def running_count(data: Data) -> None:
    """Stop the endless app when its totals add up to all the words, and keep each word's last row."""
    totals, counted = Counter[str](), 0
    command = iceflow_run("running-count", input=path(data), every=0.5)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        assert process.stdout is not None
        while counted < data.size:
            word, total = process.stdout.readline().split()
            counted, totals[word] = counted + int(total) - totals[word], int(total)
        process.send_signal(signal.SIGINT)
    write_rows(data.output, totals.items())


def plain_hamming(data: Data) -> None:
    numbers, waiting = [0], [1]
    while len(numbers) <= data.size:
        if (least := heapq.heappop(waiting)) != numbers[-1]:
            numbers.append(least)
            for factor in (2, 3, 5):
                heapq.heappush(waiting, factor * least)
    write_rows(data.output, zip(numbers[1:]))


def write_lines(data: Data) -> None:
    write_rows(path(data), data.pairs(), " ")


def plain_sort(data: Data) -> None:
    data.output.write_text("\n".join(sorted(path(data).read_text().splitlines())) + "\n")


def random_edges(data: Data) -> list[list[int]]:
    """Return five edges for each node. If they are skewed, a few nodes have most of the links that lead out."""
    random, nodes = data.random(), data.size // 5 + 2
    sources, targets = data.choices(random, nodes, data.size), random.integers(0, nodes, data.size)
    sources[0] = 0  # the start of `reach`
    edges: list[list[int]] = np.stack([sources, targets], axis=1).tolist()
    return edges


def write_graph(data: Data) -> None:
    write_rows(path(data), random_edges(data))


def write_clusters(data: Data) -> None:
    """Write separate graphs with two edges for each node, so that the paths grow only as fast as the file."""
    random, firsts = data.random(), np.arange(data.size) // (2 * CLUSTER) * CLUSTER
    sources, targets = data.choices(random, CLUSTER, data.size), random.integers(0, CLUSTER, data.size)
    write_rows(path(data), zip((firsts + sources).tolist(), (firsts + targets).tolist(), strict=True))


def read_graph(data: Data) -> Graph:
    graph: Graph = defaultdict(list)
    with path(data).open() as lines:
        for source, target in map(str.split, lines):
            graph[source].append(target)
    return graph


def levels(graph: dict[Any, Any], first: Iterable[Any]) -> Iterator[set[Any]]:
    """Search breadth first, and yield the nodes at each distance."""
    level, seen = set(first), set[Any]()
    while level:
        yield level
        seen |= level
        level = {target for node in level for target in graph.get(node, ())} - seen


def many_starts(data: Data) -> list[str]:
    """Return a node of every fifth cluster."""
    return [str(edge // 2) for edge in range(0, data.size, EDGES_FOR_A_QUERY)]


def plain_reach(data: Data, starts: list[str]) -> None:
    graph = read_graph(data)
    write_rows(data.output, ((start, node) for start in starts for level in levels(graph, [start]) for node in level))


def plain_closure(data: Data) -> None:
    graph = read_graph(data)
    found = ((x, length, level) for x in graph for length, level in enumerate(levels(graph, graph[x]), 1))
    write_rows(data.output, ((x, y, length) for x, length, level in found for y in level))


def plain_pagerank(data: Data) -> None:
    links = {node: set(targets) for node, targets in read_graph(data).items()}
    nodes = set(links).union(*links.values())
    ranks = dict.fromkeys(nodes, 1 / len(nodes))
    for _ in range(ROUNDS):
        dangling = sum(rank for node, rank in ranks.items() if node not in links)
        new = dict.fromkeys(nodes, (1 - DAMPING + DAMPING * dangling) / len(nodes))
        for node, targets in links.items():
            share = DAMPING * ranks[node] / len(targets)
            for target in targets:
                new[target] += share
        ranks = new
    write_rows(data.output, ranks.items())


def labels_of(neighbours: dict[int, Any], touched: Iterable[int]) -> dict[int, int]:
    """Label the nodes of each component that has one of `touched` with the least of them."""
    labels: dict[int, int] = {}
    for node in touched:
        if node not in labels and neighbours[node]:
            component = set[int]().union(*levels(neighbours, [node]))
            labels |= dict.fromkeys(component, min(component))
    return labels


def plain_components(data: Data) -> None:
    neighbours = defaultdict(list)
    with path(data).open() as lines:
        for line in lines:
            a, b = map(int, line.split())
            neighbours[a].append(b)
            neighbours[b].append(a)
    write_rows(data.output, labels_of(neighbours, neighbours).items())


def write_changes(data: Data) -> None:
    """Add the whole graph in epoch 0, remove ten edges in epoch 1, and add them again in epoch 2."""
    edges = random_edges(data)
    epochs = [(0, "+", edges), (1, "-", edges[:10]), (2, "+", edges[:10])]
    write_rows(path(data), ((epoch, sign, *edge) for epoch, sign, some in epochs for edge in some))


def plain_changes(data: Data) -> None:
    """After each epoch, search again through the components that it has touched."""
    neighbours, labels, rows = defaultdict[int, set[int]](set), dict[int, int](), list[Any]()
    with path(data).open() as lines:
        for epoch, changes in groupby(map(str.split, lines), itemgetter(0)):
            touched = set[int]()
            for _, sign, *ends in changes:
                a, b = map(int, ends)
                change = set.add if sign == "+" else set.discard
                change(neighbours[a], b)
                change(neighbours[b], a)
                touched.update((a, b))
            new = labels_of(neighbours, touched)
            for node in touched | new.keys():
                if labels.get(node) != new.get(node):
                    rows += [(epoch, "-", node, labels.pop(node))] if node in labels else []
                    rows += [(epoch, "+", node, new[node])] if node in new else []
            labels |= new
    write_rows(data.output, rows)


def write_points(data: Data) -> None:
    random = data.random()
    middles = random.normal(0, 3, (CENTERS, FEATURES))
    points = middles[random.integers(0, CENTERS, data.size)] + random.normal(0, 1, (data.size, FEATURES))
    np.savetxt(path(data), points, "%.4f")
    np.savetxt(path(data, "centers"), random.normal(0, 3, (CENTERS, FEATURES)), "%.4f")


def plain_k_means(data: Data) -> None:
    points, centers = np.loadtxt(path(data), ndmin=2), np.loadtxt(path(data, "centers"))
    for _ in range(ROUNDS):
        nearest = ((centers**2).sum(axis=1) - 2 * points @ centers.T).argmin(axis=1)
        counts = np.bincount(nearest, minlength=CENTERS)[:, None]
        sums = np.stack([np.bincount(nearest, column, CENTERS) for column in points.T], axis=1)
        centers = np.where(counts > 0, sums / np.maximum(counts, 1), centers)
    write_rows(data.output, centers.tolist())


def write_examples(data: Data) -> None:
    """Write two classes that lie far apart, with some wrong labels. Every good model then has the same accuracy."""
    random = data.random()
    for name, count in (("input", data.size), ("test", 1000)):
        sides = random.choice([-1, 1], count)
        features = 3 * sides[:, None] + random.normal(0, 1, (count, FEATURES))
        np.savetxt(path(data, name), np.c_[np.where(random.random(count) < 0.05, -sides, sides), features], "%.4f")


def plain_svm(data: Data) -> None:
    """Run SGD on the hinge loss, in batches of the size that the app has."""
    train, test = np.loadtxt(path(data)), np.loadtxt(path(data, "test"))
    mean, deviation = train[:, 1:].mean(axis=0), train[:, 1:].std(axis=0)
    features, held_out = (np.c_[(rows[:, 1:] - mean) / deviation, np.ones(len(rows))] for rows in (train, test))
    model = np.zeros(FEATURES + 1)
    for number in range(ROUNDS):
        weights, total, rate = model.copy(), np.zeros_like(model), 1 / np.sqrt(number + 1)
        batches = np.array_split(data.random(number).permutation(len(train)), len(train) // 32 + 1)
        for rows in batches:
            x, y = features[rows], train[rows, 0]
            weights += rate * (x.T @ (y * (y * (x @ weights) < 1)) / len(rows) - 1e-4 * weights)
            total += weights
        model = total / len(batches)
    write_rows(data.output, [("accuracy", float(np.mean(np.sign(held_out @ model) == test[:, 0])))])


def write_readings(data: Data) -> None:
    """Write the readings of a hundred sensors."""
    sensors, values = data.choices(data.random(), 100, data.size), data.random(1).integers(0, 400, data.size) / 4
    rows = zip(sensors.tolist(), data.pairs(), values.tolist(), strict=True)
    readings = ((f"sensor-{sensor}", 1_800_000_000 + time, value) for sensor, (_, time), value in rows)
    write_rows(path(data), chain([("sensor", "time", "value")], readings), ",")


def plain_sensor_stats(data: Data) -> None:
    windows = defaultdict(list)
    with path(data).open(newline="") as file:
        for sensor, time, value in islice(csv.reader(file), 1, None):
            windows[sensor, int(time) // WINDOW * WINDOW].append(float(value))
    rows = (
        (sensor, start, start + WINDOW, len(values), min(values), sum(values) / len(values), max(values))
        for (sensor, start), values in windows.items()
    )
    write_rows(data.output, rows)


def plain_nexmark(data: Data) -> None:
    loop = import_module("benchmarks.peers.nexmark_loop")
    events = loop.Generator(data.size, data.seed)
    with data.output.open("wb") as output:
        output.writelines(map(loop.json_lines, loop.rows_of("q5", map(events.block, range(events.blocks)))))


def plain_video(data: Data) -> None:
    flow, pictures, scene, vision = (import_module(f"iceflow.apps.video.{name}") for name in VIDEO_MODULES)

    with data.output.open("wb") as output:
        for number in range(data.size):
            picture = pictures.compress(scene.draw(data.seed, number))
            faces, people = vision.find_faces(picture), vision.count_people(picture)
            parts = {"people": people, "age": vision.estimate_ages(faces), "gender": vision.estimate_genders(faces)}
            output.write(msgspec.json.encode(flow.result_of(number, parts)) + b"\n")


def _skewable(name: str, plain: Callable[[Data], None], prepare: Callable[[Data], None], size: int, **more: Any) -> Job:
    return Job(name, plain, size=size, has_keys=True, prepare=prepare, **more)


JOBS = [
    _skewable("word-count", plain_word_count, write_text, 2_000_000, app=app("word-count", "input")),
    _skewable("running-count", plain_word_count, write_text, 1_000_000, script=running_count),
    Job("hamming", plain_hamming, size=300, app=lambda d: ("hamming", {"count": d.size}), per_record=True),
    _skewable("reach", lambda d: plain_reach(d, ["0"]), write_graph, 150_000, app=app("reach", "edges", starts=0)),
    _skewable(
        "reach, many queries",
        lambda d: plain_reach(d, many_starts(d)),
        write_clusters,
        100_000,
        app=lambda d: ("reach", {"edges": path(d), "starts": ",".join(many_starts(d))}),
    ),
    _skewable("closure", plain_closure, write_clusters, 1_000, app=app("closure", "edges")),
    _skewable("merge-sort", plain_sort, write_lines, 200_000, app=app("merge-sort", "input"), digest=digest_in_order),
    _skewable(
        "pagerank",
        plain_pagerank,
        write_graph,
        200_000,
        app=app("pagerank", "edges", rounds=ROUNDS),
        digest=digest_of_rounded,
    ),
    _skewable("components, edges", plain_components, write_graph, 200_000, app=app("components", "edges"), is_new=True),
    _skewable("components, changes", plain_changes, write_changes, 20_000, app=app("components", "changes")),
    Job(
        "k-means",
        plain_k_means,
        size=150_000,
        app=lambda d: ("k-means", {"points": path(d), "centers": path(d, "centers"), "rounds": ROUNDS}),
        prepare=write_points,
        digest=digest_of_rounded,
    ),
    Job(
        "svm",
        plain_svm,
        size=40_000,
        app=lambda d: ("svm", {"train": path(d), "test": path(d, "test"), "rounds": ROUNDS}),
        prepare=write_examples,
    ),
    _skewable("sensor-stats", plain_sensor_stats, write_readings, 300_000, app=app("sensor-stats", "input")),
    Job(
        "nexmark",
        plain_nexmark,
        size=1_000_000,
        app=lambda d: ("nexmark", {"query": "q5", "events": d.size, "seed": d.seed}),
        is_new=True,
    ),
    Job(
        "video",
        plain_video,
        size=50,
        app=lambda d: ("video", {"frames": d.size, "rate": 10**6, "seed": d.seed}),
        is_new=True,
    ),
]
