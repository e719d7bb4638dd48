"""Gives each copy of a random number generator a sequence of its own.

A generator that is copied, by a fork or with an actor, would repeat its original's numbers. The copy is therefore
seeded from its present state and a label that says which copy it is. Copies then differ from each other, and a script
that seeds its generators still gets the same numbers each time it runs.
"""

import hashlib
import pickle
import random
import sys
from collections.abc import Iterable
from typing import Any

# The generators behind the functions of these modules, as (module, attribute).
GLOBAL_GENERATORS = (("random", "_inst"), ("numpy.random.mtrand", "_rand"))


def is_generator_type(kind: type) -> bool:
    """Whether `kind` holds a generator's state. A NumPy `Generator` does not: its `BitGenerator` does."""
    if issubclass(kind, random.Random):
        return not issubclass(kind, random.SystemRandom)
    numpy_random = sys.modules.get("numpy.random")
    return hasattr(numpy_random, "RandomState") and issubclass(
        kind,
        numpy_random.BitGenerator | numpy_random.RandomState,  # type: ignore[union-attr]
    )


def global_generators() -> list[Any]:
    return [getattr(sys.modules[module], name) for module, name in GLOBAL_GENERATORS if module in sys.modules]


def generators_among(objects: Iterable[Any]) -> list[Any]:
    """Return each generator once. A `BitGenerator` that belongs to a `RandomState` is represented by that."""
    found = {id(item): item for item in objects if is_generator_type(type(item))}
    for generator in list(found.values()):
        found.pop(id(getattr(generator, "_bit_generator", None)), None)
    return list(found.values())


def state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return random.Random.getstate(generator)
    return generator.get_state(legacy=False) if hasattr(generator, "get_state") else generator.state


def restore(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        random.Random.setstate(generator, state)
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        generator.state = state


def fingerprint(generator: Any) -> bytes:
    return hashlib.blake2b(pickle.dumps(state_of(generator)), digest_size=32).digest()


def branch(generator: Any, label: str) -> None:
    """Move `generator` to a sequence that depends only on its present state and on `label`."""
    seed = int.from_bytes(hashlib.blake2b(fingerprint(generator) + label.encode()).digest())
    if isinstance(generator, random.Random):
        random.Random.seed(generator, seed)
    else:
        restore(generator, type(getattr(generator, "_bit_generator", generator))(seed).state)
