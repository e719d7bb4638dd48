"""Short forms of numbers, sizes, times, lists and edges, for tables and messages."""

from collections.abc import Sequence

from iceflow.model.graph import Edge, Graph

_NAMED = 4  # `listed` gives at most this many items, of which the last may be "N more"


def short_number(number: float) -> str:
    if 0 < number < 1:
        return f"{number:.2f}"
    for unit in ("", "k", "M", "G"):
        if number < 999.5:
            return f"{number:.3g}{unit}"
        number /= 1000
    return f"{number:.0f}T"


def short_size(size_bytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size_bytes < 999.5:
            return f"{size_bytes:.0f} {unit}" if unit == "B" or size_bytes >= 10 else f"{size_bytes:.1f} {unit}"
        size_bytes /= 1024
    return f"{size_bytes:.1f} TiB"


def short_time(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds * 1000:.1f} ms" if seconds < 0.01 else f"{seconds * 1000:.0f} ms"


def some(count: int, noun: str) -> str:
    """Return a count with its noun, as in "1 node" or "3 nodes"."""
    return f"{count} {noun}{'' if count == 1 else 's'}"


def listed(names: Sequence[object]) -> str:
    """Return the names as a phrase, as in "a, b and c" or "a, b, c and 5 more"."""
    words = [str(name) for name in names]
    if len(words) > _NAMED:
        words[_NAMED - 1 :] = [f"{len(words) - _NAMED + 1} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def notable_ports(graph: Graph, edge: Edge) -> tuple[str, str]:
    """Return the names of an edge's output and input. A name is empty if the actor has only that one."""
    public = graph.actors[edge.source].observable
    output = edge.output if len(public) > 1 and edge.output in public else ""
    return output, edge.input if len(graph.actors[edge.target].inputs) > 1 else ""
