"""The trust schema: which key may sign which name. The rules are Light VerSec, in schema.lvs.

Importing python-ndn's checker would be a third of a node's start-up. So its compiler makes a table of them ahead, and
a property test holds what is decided here equal to what that checker decides.
"""

import json
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, TypeAlias

from iceflow.net.packets.name import IMPLICIT_DIGEST, Name, split
from iceflow.net.packets.tlv import tlv

# What one component must be: "is" this, of this "type", "not" one of these, the "same" as others with this number.
Term: TypeAlias = dict[str, Any]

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
def _rules() -> list[list[list[Term]]]:
    """Pairs of the pattern of a name, and that of a key which may sign it."""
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
def _telling(certificate: Name) -> frozenset[Name]:
    return _literals().union(split(certificate))


@cache
def _literals() -> frozenset[Name]:
    terms = [term for rule in _rules() for pattern in rule for term in pattern]
    return frozenset(bytes.fromhex(word) for term in terms for word in (term.get("is", ""), *term.get("not", ())))
