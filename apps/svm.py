"""A linear support vector machine, as a worker program: SGD in each worker, and the models averaged every round."""

import operator
from functools import partial
from typing import Any

import numpy as np

import iceflow as ice

from .readers import labelled_rows
from .readers.labelled_rows import Examples
from .readers.numbers import SPARSE, Block, Numbers

Shard = tuple[Any, Block]  # scaled features, and a column of 1 or -1 for each class that is told from the rest

_PENALTY = 1e-4  # on the square of the weights
_RATE = 1.0
_BATCH_ROWS = 32
_LEAST_STEPS = 400  # a small shard is passed over several times a round
_MOST_CLASSES = 1000


def descend(shard: Shard, model: list[Block], number: int) -> Block:
    """Run one round of SGD on the hinge loss. Return the mean of the weights over its steps, times the shard's rows."""
    features, signs = labelled_rows.matrix(shard[0]), shard[1]
    weights, total = model[0].copy(), np.zeros_like(model[0])
    random, rate = np.random.default_rng(number), _RATE / np.sqrt(number + 1)
    passes = -(-_LEAST_STEPS * _BATCH_ROWS // len(features))
    order = np.concatenate([random.permutation(len(features)) for _ in range(passes)])
    batches = np.array_split(order, len(order) // _BATCH_ROWS)
    for rows in batches:
        x, y = features[rows], signs[rows]
        missed = y * (y * (x @ weights) < 1)
        slope = x.T @ missed if isinstance(x, np.ndarray) else x.transposed_times(missed)
        weights += rate * (slope / len(rows) - _PENALTY * weights)
        total += weights
    return total * (len(features) / len(batches))


@ice.program(name="svm")
def main(
    flow: ice.WorkerFlow,
    train: str,
    test: str,
    rounds: int,
    output: str = "-",
    encoding: str = "utf-8",
    skip: int = 0,
    test_skip: int = 0,
    delimiter: str = "auto",
    decimal: str = ".",
    thousands: str | None = None,
) -> None:
    if rounds < 1:
        raise ice.ConfigError(f"rounds is a count, 1 or more, not {rounds}")
    workers = flow.workers

    def file(path: str, skip: int, **options: Any) -> Numbers:
        return Numbers(path, encoding, skip, delimiter, decimal, thousands, labelled=True, **options)

    dealt = flow.source(file(train, skip), name="train").flat_map(lambda part: labelled_rows.deal(part, workers))
    rows = dealt.keyed_gather().map(lambda group: labelled_rows.concatenate(group[1]), instances=workers).cache()

    (labels,) = rows.map(lambda part: set(labelled_rows.labels_of(part).tolist())).reduce(operator.or_).collect()
    (count,) = rows.map(lambda part: len(labelled_rows.labels_of(part))).reduce(operator.add).collect()
    (mean,) = rows.map(lambda part: labelled_rows.share_of_mean(part, count)).reduce(labelled_rows.add_shares).collect()
    (variance,) = rows.map(lambda part: labelled_rows.share_of_variance(part, count, mean)).reduce(np.add).collect()
    if not len(mean):
        raise ice.InputError(f"{train} has one column; a row is a label and then features")
    if not 2 <= len(labels) <= _MOST_CLASSES:
        raise ice.InputError(
            f"the first column of {train} is the label, and must have from 2 to {_MOST_CLASSES} different values, "
            f"but it has {len(labels)}"
        )
    classes = np.array(sorted(labels))
    told_apart = classes[1:] if len(classes) == 2 else classes
    scaler = labelled_rows.Scaler(mean, variance)

    def shard_of(part: Examples) -> Shard:
        return scaler.scaled(part), np.where(labelled_rows.labels_of(part)[:, None] == told_apart, 1.0, -1.0)

    def score(part: Examples, model: list[Block]) -> Block:
        """The number of hits, of all rows, and of the rows of each class."""
        margins, truth = labelled_rows.matrix(scaler.scaled(part)) @ model[0], labelled_rows.labels_of(part)
        chosen = (margins[:, 0] > 0).astype(int) if len(classes) == 2 else margins.argmax(axis=1)
        return np.array([(classes[chosen] == truth).sum(), len(truth), *(truth[:, None] == classes).sum(axis=0)])

    def accuracy(scores: Block) -> tuple[str, float]:
        hits, total, *of_classes = scores.tolist()
        if sum(of_classes) < total and 0 in of_classes:
            raise ice.InputError(
                f"{test} has labels that {train} has not, and lacks its label {classes[of_classes.index(0)]:g}; "
                f"write each class with the same label in both files"
            )
        return "accuracy", hits / total

    columns = SPARSE if isinstance(mean, dict) else len(mean) + 1
    held_out = flow.source(file(test, test_skip, columns=columns, skip_option="test_skip"), name="test").cache()
    shards = rows.map(shard_of).cache()
    model = flow.source(ice.io.Items([np.zeros((len(mean) + 1, len(told_apart)))])).cache()
    for number in range(rounds):
        models = shards.map(partial(descend, number=number), inputs={"model": model})
        model = models.all_reduce(np.add).map(lambda total: total / count).cache()

    scores = held_out.map(score, inputs={"model": model}).reduce(np.add)
    scores.map(accuracy).sink(ice.io.Lines(output), name="write")
