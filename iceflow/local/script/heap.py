"""Finding the objects that users' code has made, and telling users' modules from libraries."""

import functools
import gc
import os
import pathlib
import site
import sys
from collections.abc import Callable, Iterator
from itertools import compress
from types import CodeType, FunctionType, GeneratorType, ModuleType
from typing import Any


def live_objects(is_wanted: Callable[[type], bool]) -> list[Any]:
    """Return the objects whose type is wanted, except those that `gc.freeze` has set aside."""
    objects = gc.get_objects()
    kinds = list(map(type, objects))  # reading each object is the slow part, so it is done once
    wanted = set(filter(is_wanted, set(kinds)))
    positions = compress(range(len(kinds)), map(wanted.__contains__, kinds))
    return [objects[position] for position in positions]


def package_of(module_name: object) -> str:
    return module_name.partition(".")[0] if isinstance(module_name, str) else ""


def is_users_module(name: object) -> bool:
    """Whether this is the script, or Python source outside IceFlow, the standard library and installed packages."""
    if name == "__main__":
        return True
    module = sys.modules.get(name) if isinstance(name, str) else None
    file = vars(module).get("__file__") if issubclass(type(module), ModuleType) else None
    if not isinstance(file, str) or package_of(name) == "iceflow":
        return False
    if not file.endswith(".py") or file.startswith(_library_directories()):
        return False
    return package_of(name) not in _packages_installed_elsewhere(tuple(sys.path))


def reachable_from(root: object) -> Iterator[Any]:
    """Yield the objects that `root` holds, and the globals that its code names. Libraries' code is not followed."""
    seen: dict[int, Any] = {}
    waiting = [root]
    while waiting:
        item = waiting.pop()
        if id(item) not in seen:
            seen[id(item)] = item
            yield item
            waiting += filter(gc.is_tracked, _parts_of(item))


def _parts_of(item: Any) -> list[Any]:
    kind = type(item)
    if kind is FunctionType:
        named = _named_by(item.__code__, item.__globals__)
        return [item.__closure__, item.__defaults__, item.__kwdefaults__, *named]
    if kind is GeneratorType:
        frame = item.gi_frame
        return [*gc.get_referents(item), *_named_by(frame.f_code, frame.f_globals)] if frame else []
    if issubclass(kind, type):
        return [*vars(item).values(), *item.__bases__] if is_users_module(item.__module__) else []
    is_namespace = issubclass(kind, ModuleType) or (kind is dict and "__builtins__" in item)
    return [] if is_namespace else gc.get_referents(item)


def _named_by(code: CodeType, namespace: dict[str, Any]) -> list[Any]:
    """Return the globals that `code` names, and the attributes of modules that it names, as in `np.random.rand`."""
    if not is_users_module(namespace.get("__name__")):
        return []
    names, found = _names_in(code), {}
    namespaces = [namespace]
    for current in namespaces:
        for value in (current[name] for name in names if name in current):
            if id(value) not in found and issubclass(type(value), ModuleType):
                namespaces.append(vars(value))
            found[id(value)] = value
    return list(found.values())


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


@functools.cache
def _library_directories() -> tuple[str, ...]:
    installed = [entry for entry in sys.path if os.path.basename(entry) in ("site-packages", "dist-packages")]
    return tuple(
        os.path.join(place, "") for place in (os.path.dirname(os.__file__), *site.getsitepackages(), *installed)
    )


@functools.lru_cache(maxsize=1)
def _packages_installed_elsewhere(search_path: tuple[str, ...]) -> set[str]:
    """Return the packages that were installed outside the usual directories, as by `pip install --target`."""
    places = [place for place in search_path if not os.path.join(place, "").startswith(_library_directories())]
    records = [record for place in places for record in pathlib.Path(place).glob("*.dist-info/RECORD")]
    lines = [line for record in records for line in record.read_text(errors="replace").splitlines()]
    return {line.partition(",")[0].partition("/")[0].removesuffix(".py") for line in lines}
