"""The standard library's pools in a worker. A pool's threads and processes stay with the script, so it is rebuilt."""

import sys
import threading
from typing import Any, NamedTuple

_INITIALIZER = ("_initializer", "_initargs")
# For each class: its module, its name, and the attributes that hold its constructor's arguments, in their order.
_POOLS = (
    ("concurrent.futures.thread", "ThreadPoolExecutor", ("_max_workers", "_thread_name_prefix", *_INITIALIZER)),
    ("concurrent.futures.process", "ProcessPoolExecutor", ("_max_workers", "_mp_context", *_INITIALIZER)),
    ("multiprocessing.pool", "ThreadPool", ("_processes", *_INITIALIZER)),
    ("multiprocessing.pool", "Pool", ("_processes", *_INITIALIZER, "_maxtasksperchild", "_ctx")),
)


class Recipe(NamedTuple):
    """The standard class of a pool, and the arguments that its constructor was given."""

    base: Any
    arguments: tuple[Any, ...]


def is_pool_type(kind: type) -> bool:
    return _layout_of(kind) is not None


def recipe_of(pool: Any) -> Recipe | None:
    """Return None for a pool that was shut down. That refuses work in a worker, as it does in the script."""
    layout, fields = _layout_of(type(pool)), vars(pool)
    is_shut_down = fields.get("_shutdown") or fields.get("_shutdown_thread") or fields.get("_state", "RUN") != "RUN"
    if layout is None or is_shut_down:
        return None
    base, names = layout
    if (context := fields.get("_create_worker_context")) is not None:  # since Python 3.14
        held = context()
        fields = fields | {"_initializer": held.initializer, "_initargs": held.initargs}
    return Recipe(base, tuple(fields[name] for name in names)) if fields.keys() >= set(names) else None


def new_pool(kind: type, recipe: Recipe) -> Any:
    pool: Any = object.__new__(kind)
    renew(pool, recipe)
    return pool


def renew(pool: Any, recipe: Recipe) -> None:
    """Run the constructor of `pool` again when it is first used, so that a pool that no step uses starts nothing."""
    kind, lock, building = type(pool), threading.RLock(), False

    def build_and_get(self: Any, name: str) -> Any:
        nonlocal building
        with lock:  # other threads wait here until the pool is built
            if not building:
                building = True
                recipe.base.__init__(self, *recipe.arguments)
                self.__class__ = kind
        return object.__getattribute__(self, name)

    pool.__class__ = type(kind.__name__, (kind,), {"__getattribute__": build_and_get, "__slots__": ()})


def _layout_of(kind: type) -> tuple[type, tuple[str, ...]] | None:
    for module, name, arguments in _POOLS:
        base = getattr(sys.modules.get(module), name, None)
        if base is not None and issubclass(kind, base):
            return base, arguments
    return None
