"""An endless word count over a file that grows. Each epoch gives the new total of every word that it had."""

import operator

import iceflow as ice
from iceflow.io.files.writing.output_file import Existing

from .word_count import LinesToWords


def add_to_total(total: int, count: int) -> tuple[int, list[int]]:
    return total + count, [total + count]


def build(
    input: str,
    output: str = "-",
    every: float = 1,
    encoding: str = "utf-8",
    errors: str = "strict",
    existing: Existing = None,
) -> ice.Flow:
    if not every > 0:
        raise ice.ConfigError(f"every is the seconds between updates, above 0, not {every}")
    flow = ice.Flow("running-count")
    lines = flow.source(ice.io.Lines(input, follow=True, encoding=encoding, errors=errors), epoch=every, name="read")
    counts = lines.apply(LinesToWords(), name="split", instances=2).keyed_reduce(operator.add, name="count")
    counts.stateful(add_to_total, 0, name="total").sink(ice.io.Lines(output, existing=existing), name="write")
    return flow
