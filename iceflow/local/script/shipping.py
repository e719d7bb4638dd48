"""Copying a program to a new interpreter, for a script whose forks would lack a native library's threads.

Users' own modules are copied by value. So the script's changes to them hold in the workers, and their top-level code
does not run twice. Libraries are imported again. The copy passes only from a process to its own child, through an
unnamed file. Nothing that comes from the network is ever unpickled.
"""

import _thread
import contextlib
import dis
import functools
import importlib
import importlib.util
import io
import linecache
import logging
import marshal
import pickle
import sys
import threading
import warnings
from importlib.machinery import ModuleSpec
from types import CodeType, FunctionType, ModuleType
from typing import IO, Any

import cloudpickle

from iceflow.codec.types import record_classes
from iceflow.local.script import pools
from iceflow.local.script.heap import is_users_module, package_of
from iceflow.local.script.inheritance import LOCK_TYPES, Inheritance
from iceflow.local.script.open_files import Relay, RelayedBytes, RelayedText, is_file_type, is_open_for_writing
from iceflow.runtime.actors.program import Program
from iceflow.runtime.callbacks import randomness

_CACHED_FUNCTION = type(functools.cache(len))
_MODULE_FIELDS = ("__file__", "__path__", "__package__")
_relay: list[Relay] = []  # holds the relay for unpickled files, which pickle gives no other way to pass


def dump(program: Program, inheritance: Inheritance, file: IO[bytes]) -> bool:
    """Write what `load` reads, and return whether the program uses any library other than the standard one.

    Raises whatever pickling raises.
    """
    users_modules = {name: module for name, module in list(sys.modules.items()) if is_users_module(name)}
    with contextlib.ExitStack() as stack, warnings.catch_warnings():
        for name in users_modules.keys() - cloudpickle.list_registry_pickle_by_value():
            if (module := users_modules[name]).__name__ == name:
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        warnings.simplefilter("ignore")
        pickler = _Pickler(file, inheritance, users_modules)
        pickler.dump(program)
        uses_libraries = bool(pickler.packages - sys.stdlib_module_names - {"iceflow", "cloudpickle", ""})
        # Records name their classes, so each copy needs its full name and its `ice.record` or `ice.register`.
        declared = record_classes.declarations()
        pickler.dump([one for one in declared if one.cls in pickler.classes or one.cls.__module__ not in users_modules])
        pickler.dump([(cls, cls.__qualname__) for cls in pickler.classes if cls.__module__ in users_modules])
        everywhere = randomness.global_generators()
        generators = [g if id(g) in pickler.generators or g in everywhere else None for g in inheritance.generators]
        pickler.dump((generators, list(zip(everywhere, inheritance.global_states, strict=False)), _settings()))
        sources = {name: entry for name, entry in linecache.cache.items() if name in pickler.files}
        pickler.dump((list(pickler.definitions), sources))
    return uses_libraries


def load(file: IO[bytes], relay: Relay) -> tuple[Program, list[Any]]:
    """Return the program, and this process's counterparts of `Inheritance.generators`."""
    _relay[:] = [relay]
    unpickler = pickle.Unpickler(file)
    program = unpickler.load()
    layouts = unpickler.load()
    for cls, qualified_name in unpickler.load():
        cls.__qualname__ = qualified_name
    generators, global_states, settings = unpickler.load()
    definitions, sources = unpickler.load()
    for generator, state in global_states:
        randomness.restore(generator, state)
    for module, name, definition in definitions:  # so that pickle finds them, for an exception or a pool's task
        vars(module).setdefault(name, definition)
    for layout in layouts:
        record_classes.declare(layout)
    linecache.cache.update(sources)  # a notebook's cells are in no file
    _apply(*settings)
    return program, generators


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Also pickles locks, pools and open files, and notes what the program refers to."""

    def __init__(self, file: IO[bytes], inheritance: Inheritance, users_modules: dict[str, ModuleType]) -> None:
        super().__init__(file)
        self.packages: set[str] = set()  # the libraries that the program refers to
        self.generators: set[int] = set()  # the ids of its random number generators
        self.files: set[str] = set()  # the source files of its code
        self.definitions: list[tuple[_PickledCall, str, Any]] = []  # its top-level functions and classes
        self.classes: set[type] = set()
        self._files = inheritance.files
        self._modules = {name: _pickled_module(name) for name in users_modules}
        self._constants = _library_constants()
        for name, module in users_modules.items():  # a copied function's globals must be its copied module's
            self.globals_ref[id(vars(module))] = _PickledCall(vars, self._modules[name])

    def reducer_override(self, item: Any) -> Any:
        kind = type(item)
        self._note(item)
        if place := self._constants.get(id(item)):
            return _constant, place
        if kind is CodeType:  # cloudpickle would drop its file's name, which tracebacks need
            return marshal.loads, (marshal.dumps(item),)
        if issubclass(kind, ModuleType) and item.__name__ in self._modules:
            names = {name: value for name, value in vars(item).items() if not name.startswith("__")}
            return _same, (self._modules[item.__name__],), names, None, None, _update
        if kind is _CACHED_FUNCTION and item.__module__ in self._modules:
            return _cached, (item.__wrapped__, item.cache_parameters())
        if kind is functools.cached_property:
            return kind, (item.func,), {"attrname": item.attrname}
        if kind in LOCK_TYPES:
            return (threading.Lock if kind is _thread.LockType else threading.RLock), ()
        if kind is threading.Condition:
            return kind, (item._lock,)
        if kind is threading.local:
            return kind, ()
        if pools.is_pool_type(kind) and (recipe := pools.recipe_of(item)):
            return pools.new_pool, (kind, recipe)
        if is_file_type(kind) and kind not in (io.StringIO, io.BytesIO) and is_open_for_writing(item):
            return _relayed, (self._files.index_of(item), isinstance(item, io.TextIOBase))
        return super().reducer_override(item)

    def _note(self, item: Any) -> None:
        kind = type(item)
        if kind is CodeType:
            self.files.add(item.co_filename)
            imports = (step.argval for step in dis.get_instructions(item) if step.opname == "IMPORT_NAME")
            self.packages.update(map(package_of, imports))  # also a user's module, which may import anything
            for inner in item.co_consts:
                if type(inner) is CodeType:
                    self._note(inner)
        elif issubclass(kind, ModuleType):
            if item.__name__ not in self._modules:
                self.packages.add(package_of(item.__name__))
        elif kind in (FunctionType, _CACHED_FUNCTION) or issubclass(kind, type):
            module, name = item.__module__, getattr(item, "__qualname__", "")
            if issubclass(kind, type):
                self.classes.add(item)
            if module not in self._modules:
                self.packages.add(package_of(module))
            elif vars(sys.modules[module]).get(name) is item:
                self.definitions.append((self._modules[module], name, item))
        else:
            if randomness.is_generator_type(kind):
                self.generators.add(id(item))
            module = getattr(item, "__module__", None) if callable(item) else kind.__module__
            if module not in self._modules:
                self.packages.add(package_of(module))


class _PickledCall:
    """An object that is unpickled as the result of a call."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._call = (function, arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _pickled_module(name: str) -> _PickledCall:
    """Return what is unpickled as an empty module. The parts that the program uses are added to it afterwards."""
    namespace = vars(sys.modules[name])
    fields = {key: namespace[key] for key in _MODULE_FIELDS if key in namespace}
    if (spec := namespace.get("__spec__")) is not None:  # it names the record classes of `python -m script`
        fields["__spec__"] = ModuleSpec(spec.name, None)
    return _PickledCall(_empty_module, name, fields)


def _library_constants() -> dict[int, tuple[str, str]]:
    """Return the module and name, by id, of each object that must not be copied, such as a library's sentinels."""
    places = {}
    for module_name, module in list(sys.modules.items()):
        if type(module) is ModuleType and not is_users_module(module_name):
            is_ours = package_of(module_name) == "iceflow"
            for name, value in list(vars(module).items()):
                if type(value) is object or (is_ours and not callable(value) and type(value) is not ModuleType):
                    places[id(value)] = (module_name, name)
    for module_name, name in randomness.GLOBAL_GENERATORS:
        if module_name in sys.modules:
            places[id(getattr(sys.modules[module_name], name))] = (module_name, name)
    return places


def _settings() -> tuple[Any, ...]:
    """Return the interpreter's settings that a script commonly changes, as arguments for `_apply`."""
    loggers = [logging.root, *(x for x in list(logging.root.manager.loggerDict.values()) if type(x) is logging.Logger)]
    levels = {logger.name: logger.getEffectiveLevel() for logger in loggers if logger.level}
    filters = [entry for entry in warnings.filters[1:] if entry[2].__module__ == "builtins"]  # the first is from `dump`
    return levels, filters, sys.getrecursionlimit()


def _apply(levels: dict[str, int], filters: list[Any], recursion_limit: int) -> None:
    for name, level in levels.items():
        logging.getLogger(name).setLevel(level)
    warnings.resetwarnings()
    warnings.filters.extend(filters)  # type: ignore[attr-defined]
    sys.setrecursionlimit(recursion_limit)


def _empty_module(name: str, fields: dict[str, Any]) -> ModuleType:
    """Create a module that loads its file only when it is asked for a name that was not copied to it."""

    @functools.cache
    def from_file() -> ModuleType:
        spec = importlib.util.spec_from_file_location(name, fields["__file__"])
        assert spec is not None and spec.loader is not None
        whole = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(whole)
        return whole

    def missing(attribute: str) -> Any:
        if attribute.startswith("__") or name == "__main__":
            raise AttributeError(f"module {name!r} has no attribute {attribute!r}")
        return getattr(from_file(), attribute)

    module = sys.modules[name] = ModuleType(name)
    vars(module).update(fields, __getattr__=missing)
    return module


def _constant(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _same(module: ModuleType) -> ModuleType:
    return module


def _update(module: ModuleType, names: dict[str, Any]) -> None:
    vars(module).update(names)


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _relayed(index: int, is_text: bool) -> Any:
    return RelayedText(_relay[0], index) if is_text else RelayedBytes(_relay[0], index)
