"""Parsing LIBSVM rows, such as `+1 3:0.5 17:2`, which have a label and then only the features that are not zero."""

import re
import reprlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iceflow.io.notation import Notation

from .tables import TableRows

# The row, the feature's index and the value of each entry, sorted by row. A row's first entry is its label.
Entries = tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.float64]]

LABEL = -1  # the index of a label

_ROW = re.compile(r"\s*(\S+\s+(qid|\d+):.*|[-+]?[\d.]+\s*(#.*)?)")


def is_row(text: str) -> bool:
    """Return whether `text` is a label with indexed features, or a label alone, whose features are all zero."""
    return bool(_ROW.fullmatch(text))


def entries_of(rows: TableRows[Any], first_row: int, notation: Notation, *, at_top: bool) -> Entries:
    """Return the entries of `rows.texts`, whose rows are numbered from `first_row`."""
    lengths, indices, values = [], list[int](), list[float]()
    for at, text in enumerate(rows.texts):
        try:
            features = _features_of(text, notation)
        except ValueError as error:
            title = f"pass {rows.skip_option_for(at)} if it is a title, " if at_top and not at else ""
            rows.fail(
                at,
                f"a LIBSVM row is one label and then index:value pairs, as in '1 3:0.5 7:2', but {error}; "
                f"{title}correct the line, or start it with # to leave it out",
            )
        lengths.append(len(features))
        indices += features
        values += features.values()
    numbers = np.arange(first_row, first_row + len(lengths), dtype=np.int64)
    return np.repeat(numbers, lengths), np.array(indices, np.int64), np.array(values, np.float64)


def _features_of(text: str, notation: Notation) -> dict[int, float]:
    label, *pairs = text.partition("#")[0].split() or [text]
    if (value := notation.number(label)) is None:
        raise ValueError(f"the label is {reprlib.repr(label)}")
    features = {LABEL: value}
    for pair in pairs[1:] if pairs and pairs[0].startswith("qid:") else pairs:  # a query id is no feature
        index, _, number = pair.partition(":")
        if not (index.isdecimal() and len(index) < 19) or (value := notation.number(number)) is None:
            raise ValueError(f"it has {reprlib.repr(pair)}")
        if int(index) in features:
            raise ValueError(f"it has the index {index} twice")
        features[int(index)] = value
    return features
