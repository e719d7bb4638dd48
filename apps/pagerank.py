"""PageRank. Ranks start at 1/n, and the rank of nodes without links is spread evenly.

A node shares its rank between its links in proportion to their weights. The dataflow is in `graphs/ranks.py`.
"""

import math

import iceflow as ice
from iceflow.io.notation import Notation

from .graphs.blocks import EdgeBlocks
from .graphs.ranks import Stopping, rank_nodes
from .readers.graphs.settings import Header, Weights

DEFAULT_TOLERANCE = 1e-6


def build(
    edges: str,
    rounds: int | None = None,
    damping: float = 0.85,
    output: str = "-",
    encoding: str = "utf-8",
    skip: int = 0,
    delimiter: str = "auto",
    header: Header = "auto",
    weights: Weights = "auto",
    sides: str = "auto",
    decimal: str | None = None,
    thousands: str | None = None,
    tolerance: float | None = None,
    instances: int = 2,
) -> ice.Flow:
    if not 0 <= damping <= 1:
        raise ice.ConfigError(f"damping is a probability, from 0 to 1, not {damping}")
    if tolerance is not None and not 0 < tolerance < math.inf:
        raise ice.ConfigError(f"tolerance is a number above 0, such as {DEFAULT_TOLERANCE}, not {tolerance}")
    least_rounds = 0 if tolerance is None else 1
    if rounds is not None and (type(rounds) is not int or rounds < least_rounds):
        raise ice.ConfigError(f"`rounds` is a whole number from 0, or from 1 with a tolerance, not {rounds!r}")
    stopping = Stopping(damping, rounds, DEFAULT_TOLERANCE if rounds is None and tolerance is None else tolerance)
    notation = Notation(decimal or ".", thousands)
    file = EdgeBlocks(edges, encoding, skip, delimiter, header, weights, sides, weighing="used", notation=notation)
    flow = ice.Flow("pagerank")
    rank_nodes(flow, file, stopping, instances).sink(ice.io.Lines(output), name="write")
    return flow
