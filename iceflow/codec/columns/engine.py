"""Running Arrow's query engine, Acero, on one table and on the calling thread."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

# `pyarrow.acero` has the same classes, but imports pandas wherever that is installed.
from pyarrow._acero import AggregateNodeOptions, Declaration, ProjectNodeOptions, TableSourceNodeOptions

from iceflow.codec.columns.arrays import Column


def project(table: pa.Table, expression: Any) -> Column:
    """Return the expression's value in each row."""
    return _run(table, "project", ProjectNodeOptions([expression], ["value"])).column(0)


def group(table: pa.Table, keys: Sequence[str], functions: Mapping[str, str]) -> pa.Table:
    """Return one row for each distinct key. `functions` names the aggregate function for each further column."""
    aggregates = [(name, f"hash_{function}", None, name) for name, function in functions.items()]
    return _run(table, "aggregate", AggregateNodeOptions(aggregates, keys=list(keys)))


def _run(table: pa.Table, node: str, options: Any) -> pa.Table:
    source = Declaration("table_source", TableSourceNodeOptions(table))
    return Declaration(node, options, [source]).to_table(use_threads=False)
