"""Making records of the rows of an edge file. Weights are never dropped silently if they could change the result."""

import reprlib

from ..tables import TableRows
from .headers import names_weights
from .settings import Edge, EdgeFileState, EdgeOptions


def both_ways(edges: list[Edge]) -> list[Edge]:
    return edges + [(edge[1], edge[0], *edge[2:]) for edge in edges if edge[0] != edge[1]]


class EdgeWeights:
    """Makes pairs or weighted triples of rows, and adds the reverse of each undirected edge."""

    def __init__(self, rows: TableRows[Edge], options: EdgeOptions, file: EdgeFileState) -> None:
        self._rows = rows
        self._options = options
        self._file = file

    def records(self, rows: list[list[str]], *, at_top: bool) -> list[Edge]:
        options, declared = self._options, self._file.declared
        weighted = options.weights == "use" or declared.weighted or names_weights(list(self._file.header))
        if options.weights != "ignore" and declared.values == "dynamic":
            self._rows.fail(
                0,
                "the edges of a dynamic KONECT graph come and go, and this app has one graph; "
                "pass -p weights=ignore to take every edge that was ever there",
            )
        if options.weights == "ignore" or options.weighing == "irrelevant":
            weighted = False
        elif weighted or declared.format:
            weights = [self._weight(index, row) for index, row in enumerate(rows)]
            if weighted and options.weighing == "used":
                texts = ["".join(row[2:3]) for row in rows] if at_top else []
                if ambiguity := options.notation.ambiguity(texts, self._file.delimiter or ""):
                    self._rows.fail(*ambiguity)
                triples: list[Edge] = [(row[0], row[1], weight) for row, weight in zip(rows, weights, strict=True)]
                return both_ways(triples) if declared.mirror else triples
            self._require_ones(rows, weights)
        pairs: list[Edge] = [(row[0], row[1]) for row in rows]
        return both_ways(pairs) if declared.mirror else pairs

    def _weight(self, index: int, row: list[str]) -> float:
        declared = self._file.declared
        if len(row) < 3 and declared.values in ("", "pattern", "unweighted", "positive"):
            return 1.0  # "positive" is KONECT's word for edges that count as often as they are listed
        weight = self._options.notation.number(row[2]) if len(row) > 2 else None
        remedy = "correct the weights"
        if declared.values == "complex":
            fault = "the entries of this matrix are complex numbers"
        elif declared.mirror < 0 and declared.weighted:
            fault = "half the entries of a skew-symmetric matrix are negative"
        elif len(row) < 3:
            fault = "this edge has no weight"
        elif weight is None or weight < 0:
            fault = f"the third column is {reprlib.repr(row[2])}"
            if weight is None and self._options.weighing == "used":
                remedy = self._options.notation.suggestion(row[2]) or remedy
        else:
            return weight
        raise self._rows.reader.error_at(
            self._rows.line_numbers[index],
            f"{fault}, but a weight is a number of 0 or more, such as 2 or 0.5; "
            f"{remedy}, or pass -p weights=ignore to count all edges alike",
        )

    def _require_ones(self, rows: list[list[str]], weights: list[float]) -> None:
        for index, weight in enumerate(weights):
            if weight != 1:
                cause = (
                    "the file is declared to have none; pass -p weights=use, or"
                    if self._options.weighing == "used"
                    else "this app cannot take weights into account; pass"
                )
                self._rows.fail(
                    index,
                    f"this edge has the weight {rows[index][2]}, but {cause} -p weights=ignore to count all alike",
                )
