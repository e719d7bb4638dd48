"""The trust schema: which key may sign which name. The rules are in schema.lvs, and compiled in schema.tlv.

`python -m iceflow.net.schema` compiles the one into the other.
"""

from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from iceflow.net.name import IMPLICIT_DIGEST, Name, split
from iceflow.net.tlv import tlv

SOURCE = Path(__file__).with_name("schema.lvs")
COMPILED = Path(__file__).with_name("schema.tlv")

_DECISIONS = 4096  # full: the least recently used is made again when it is needed
_BLANK = [tlv(kind, b"") for kind in range(253)]


def allows(name: Name, certificate: Name) -> bool:
    """Whether the key of `certificate` may sign `name`. Both are relative to the application's prefix.

    The schema can tell a component only by its type, unless it is one of the schema's literals or a part of the
    certificate's name. All others are blanked, so that the names of one stream share one remembered decision.
    """
    telling = _telling(certificate)
    shape = []
    at, limit = 0, len(name)
    while at < limit:
        kind = name[at]
        if kind >= 253 or kind == IMPLICIT_DIGEST or at + 1 == limit:
            return False
        size, start = name[at + 1], at + 2
        if size >= 253:
            if size > 253:
                return False
            size, start = int.from_bytes(name[start : start + 2]), start + 2
            if size < 253:  # a second spelling of a component could pass for a word that is not reserved
                return False
        component = name[at : start + size]
        shape.append(component if component in telling else _BLANK[kind])
        at = start + size
    return 0 < at == limit and _decide(b"".join(shape), certificate)


@cache
def load_checker() -> Any:
    """python-ndn's checker for the compiled schema.

    Importing it takes over 0.1 s, so that waits until a packet from another process has to be judged.
    A process that is about to fork nodes can call this first, and pay once for all of them.
    """
    from ndn.app_support.light_versec import DEFAULT_USER_FNS, Checker

    functions = {"$eq_type": DEFAULT_USER_FNS["$eq_type"], "$none_of": lambda component, words: component not in words}
    return Checker.load(COMPILED.read_bytes(), functions)


def compile_source() -> bytes:
    from ndn.app_support.light_versec import compile_lvs

    return bytes(compile_lvs(SOURCE.read_text(encoding="utf-8")).encode())


@lru_cache(_DECISIONS)
def _decide(shape: Name, certificate: Name) -> bool:
    return bool(load_checker().check(split(shape), split(certificate)))


@lru_cache(_DECISIONS)
def _telling(certificate: Name) -> frozenset[Name]:
    return _literals().union(split(certificate))


@cache
def _literals() -> frozenset[Name]:
    nodes = load_checker().model.nodes
    options = [option for node in nodes for edge in node.p_edges for term in edge.cons_sets for option in term.options]
    arguments = [argument for option in options if option.fn for argument in option.fn.args]
    edges = [edge for node in nodes for edge in node.v_edges]
    return frozenset(bytes(part.value) for part in (*edges, *options, *arguments) if part.value)


if __name__ == "__main__":
    COMPILED.write_bytes(compile_source())
