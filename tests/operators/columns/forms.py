"""The same records as dict rows and as columns, and results in a form that can be compared."""

import math
from collections import Counter

import pyarrow as pa
import pytest

import iceflow as ice
from tests.sim.flows.sources import Tables
from tests.sim.world import Listed

FORMS = ["rows", "columns"]
EACH_FORM = pytest.mark.parametrize("form", FORMS)
# `early` changes no final result, but has the window computed row by row.
EACH_ENGINE = pytest.mark.parametrize("early", [None, 10**6], ids=["on columns", "row by row"])


def connector(form, rows, schema=None, *, declared=False, **reading):
    if form == "rows":
        return Listed(rows, **reading)
    return Tables(rows, pa.schema(schema or pa.Table.from_pylist(rows).schema), declared=declared, **reading)


def source(form, rows, schema=None, **reading):
    return ice.Flow("forms").source(connector(form, rows, schema, **reading), name="read")


def counted(rows):
    """Rows in any order. Their columns' order and their values' types matter, and NaN equals NaN."""
    return Counter(tuple((name, _comparable(value)) for name, value in row.items()) for row in rows)


def _comparable(value):
    if isinstance(value, float):
        return "float", "NaN" if math.isnan(value) else float(f"{value:.14g}")
    return type(value).__name__, value


def assert_same(got, wanted, told=""):
    got, wanted = counted(got), counted(wanted)
    assert got == wanted, f"extra {[*got - wanted][:3]}, missing {[*wanted - got][:3]}, in {told}"
