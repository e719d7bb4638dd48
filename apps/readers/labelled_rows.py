"""Sharding and scaling the labelled rows that `svm` learns from.

The rows are either a dense block whose first column is the label, or LIBSVM's sparse entries.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .libsvm import LABEL, Entries
from .numbers import Block

Examples = Block | Entries
Statistic = Block | dict[int, float]  # a number for each feature: by column if dense, and by index if not


def deal(examples: Examples, shards: int) -> list[tuple[int, Examples]]:
    """Give each shard every n-th row, so that it has its share of every label however the file is sorted."""
    if isinstance(examples, np.ndarray):
        return [(n, examples[n::shards]) for n in range(min(shards, len(examples)))]
    rows, indices, values = examples
    masks = ((n, rows % shards == n) for n in range(shards))
    return [(n, (rows[mask], indices[mask], values[mask])) for n, mask in masks if mask.any()]


def concatenate(parts: list[Any]) -> Examples:
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)
    rows, indices, values = map(np.concatenate, zip(*parts, strict=True))
    return rows, indices, values


def labels_of(examples: Examples) -> Block:
    return examples[:, 0] if isinstance(examples, np.ndarray) else examples[2][examples[1] == LABEL]


def share_of_mean(examples: Examples, count: int) -> Statistic:
    """Return what these rows contribute to the mean of all `count` rows."""
    if isinstance(examples, np.ndarray):
        return np.asarray(examples[:, 1:].sum(axis=0) / count)
    _, indices, values = examples
    present, columns = np.unique(indices, return_inverse=True)
    return dict(zip(present[1:].tolist(), (np.bincount(columns, values) / count)[1:].tolist(), strict=True))


def share_of_variance(examples: Examples, count: int, mean: Statistic) -> Block:
    indices, means = _in_columns(mean)
    if isinstance(examples, np.ndarray):
        return np.asarray(((examples[:, 1:] - means) ** 2).sum(axis=0) / count)
    _, columns, values = _known_entries(examples, indices)
    zeros = len(labels_of(examples)) - np.bincount(columns, minlength=len(means))
    return np.asarray((np.bincount(columns, (values - means[columns]) ** 2, len(means)) + zeros * means**2) / count)


def add_shares(ours: Any, theirs: Any) -> Any:
    if isinstance(ours, dict):
        return ours | {index: ours.get(index, 0.0) + share for index, share in theirs.items()}
    return ours + theirs


class Scaler:
    """Scales features to the training set's mean and variance, and adds one that is always 1.

    A feature that is constant in the training set, or absent from it, counts as 0.
    """

    def __init__(self, mean: Statistic, variance: Block) -> None:
        self._indices, self._mean = _in_columns(mean)
        deviation = np.sqrt(variance)
        self._scale = np.where(deviation > 1e-12 * np.abs(self._mean), deviation, np.inf)

    def scaled(self, examples: Examples) -> Any:
        """Return the scaled features as plain arrays, which can be a record. `matrix` makes a matrix of them."""
        if isinstance(examples, np.ndarray):
            return np.column_stack([(examples[:, 1:] - self._mean) / self._scale, np.ones(len(examples))])
        rows, columns, values = _known_entries(examples, self._indices)
        starts = np.searchsorted(rows, np.arange(len(labels_of(examples)) + 1))
        return starts, columns, values / self._scale[columns], np.append(-self._mean / self._scale, 1.0)


def matrix(scaled: Any) -> "Block | ShiftedSparse":
    return scaled if isinstance(scaled, np.ndarray) else ShiftedSparse(*scaled)


@dataclass(frozen=True)
class ShiftedSparse:
    """A matrix of compressed sparse rows with `shift` added to every row, which centres it without making it dense."""

    starts: NDArray[np.intp]  # where each row's entries start, and then where the last row's end
    columns: NDArray[np.intp]
    values: Block
    shift: Block

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, rows: NDArray[np.intp]) -> "ShiftedSparse":
        lengths = self.starts[rows + 1] - self.starts[rows]
        starts = np.append(0, lengths.cumsum())
        chosen = np.arange(starts[-1]) + np.repeat(self.starts[rows] - starts[:-1], lengths)
        return ShiftedSparse(starts, self.columns[chosen], self.values[chosen], self.shift)

    def __matmul__(self, right: Block) -> Block:
        rows = self._rows()
        products = [np.bincount(rows, self.values * column[self.columns], len(self)) for column in right.T]
        return np.asarray(np.column_stack(products) + self.shift @ right)

    def transposed_times(self, right: Block) -> Block:
        rows = self._rows()
        products = [np.bincount(self.columns, self.values * column[rows], len(self.shift)) for column in right.T]
        return np.asarray(np.column_stack(products) + np.outer(self.shift, right.sum(axis=0)))

    def _rows(self) -> NDArray[np.intp]:
        return np.repeat(np.arange(len(self)), np.diff(self.starts))


def _in_columns(mean: Statistic) -> tuple[NDArray[np.int64], Block]:
    """Return the feature index and the mean of each column. Only indices that the training set has get a column."""
    if not isinstance(mean, dict):
        return np.arange(len(mean), dtype=np.int64), mean
    indices = sorted(mean)
    return np.array(indices, np.int64), np.array([mean[index] for index in indices])


def _known_entries(entries: Entries, known: NDArray[np.int64]) -> tuple[NDArray[np.intp], NDArray[np.intp], Block]:
    """Return the row, counted from 0, the column and the value of each entry whose index is in `known`."""
    _, indices, values = entries
    rows, kept = np.cumsum(indices == LABEL) - 1, np.isin(indices, known)
    return rows[kept], np.searchsorted(known, indices[kept]), values[kept]
