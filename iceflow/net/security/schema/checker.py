"""Decides whether a key may sign a name, from the compiled rules in schema.json.

python-ndn has a checker, but importing it would take a third of a node's start-up. A property test ensures that both
checkers make the same decisions.
"""

import json
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, TypeAlias

from iceflow.net.packets.name import IMPLICIT_DIGEST, Name, split
from iceflow.net.packets.tlv import tlv

# A term constrains one name component. "is" gives its bytes in hexadecimal, "type" its TLV type, and "not" a list of
# forbidden values. All terms of a rule that have the same number under "same" must match equal components.
Term: TypeAlias = dict[str, Any]

_DECISIONS = 4096  # cached decisions; when full, the least recently used is evicted
_BLANK = [tlv(kind, b"") for kind in range(253)]


def allows(name: Name, certificate: Name) -> bool:
    """Return whether the key of `certificate` may sign `name`. Both are relative to the application's prefix.

    The rules look at a component's value only if it is one of their literals or a part of the certificate's name. The
    other values are blanked before the look-up, so that all names of one stream share one cached decision.
    """
    significant = _significant_components(certificate)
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
            if size < 253:  # an overlong encoding could disguise a reserved word
                return False
        component = name[at : start + size]
        shape.append(component if component in significant else _BLANK[kind])
        at = start + size
    return 0 < at == limit and _decide(b"".join(shape), certificate)


@cache
def _rules() -> list[list[list[Term]]]:
    """Return the rules. Each is a pair: the pattern of a name, and the pattern of a key that may sign it."""
    rules: list[list[list[Term]]] = json.loads(Path(__file__).with_name("schema.json").read_bytes())
    return rules


@lru_cache(_DECISIONS)
def _decide(shape: Name, certificate: Name) -> bool:
    name, key = split(shape), split(certificate)
    return any(
        (len(signed), len(signer)) == (len(name), len(key)) and _matches([*signed, *signer], [*name, *key])
        for signed, signer in _rules()
    )


def _matches(terms: list[Term], components: list[Name]) -> bool:
    named: dict[int, Name] = {}
    return all(
        term.get("is", component.hex()) == component.hex()
        and term.get("type", component[0]) == component[0]
        and component.hex() not in term.get("not", ())
        and ("same" not in term or named.setdefault(term["same"], component) == component)
        for term, component in zip(terms, components, strict=True)
    )


@lru_cache(_DECISIONS)
def _significant_components(certificate: Name) -> frozenset[Name]:
    return _literals().union(split(certificate))


@cache
def _literals() -> frozenset[Name]:
    terms = [term for rule in _rules() for pattern in rule for term in pattern]
    return frozenset(bytes.fromhex(word) for term in terms for word in (term.get("is", ""), *term.get("not", ())))
