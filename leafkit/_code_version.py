"""Hash the code that is loaded in this process, starting from one function or class.

The hash covers bytecode, defaults, closures, annotated types, the current value of every global
that is read, and library versions. Source files are never read, so it describes the code that
runs, and does not depend on comments, line numbers or the text of docstrings.
"""

import enum
import functools
import hashlib
import inspect
import operator
import pickle
import sys
import sysconfig
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib import import_module
from pathlib import PurePath
from typing import Any

import numpy as np

#: The code version under which each numba kernel was compiled, or each `functools.cache` filled.
STATE_VERSIONS: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()

_PACKAGE = __name__.partition(".")[0]
_SCALAR_TYPES = (type(None), bool, int, float, complex, str, bytes, range, slice, type(...))
_MEMOIZED_TYPE: Any = type(functools.cache(int))
_CODE_FIELDS = operator.attrgetter(
    *("co_code", "co_names", "co_varnames", "co_exceptiontable", "co_freevars"),
    *("co_argcount", "co_kwonlyargcount", "co_posonlyargcount"),
)
_opaque_definitions: weakref.WeakSet[Any] = weakref.WeakSet()
_thread_state = threading.local()


def exclude_from_version[Definition](definition: Definition) -> Definition:
    """Mark a function that cannot affect results, so that its code and globals are not hashed."""
    _opaque_definitions.add(definition)
    return definition


@exclude_from_version
def pin_versions() -> None:
    """Make this thread validate each code version only once, as validation takes milliseconds.

    It is for a worker thread that ends with its parallel map, during which no code is edited.
    """
    _thread_state.versions = {}


@exclude_from_version
def get_code_version(definition: Any) -> CodeVersion:
    """Return the current version of `definition`, and reset the state that it makes stale.

    numba freezes globals at compilation and `functools.cache` keeps old return values. Both are
    cleared here after an edit, so that a result matches the version under which it is stored.
    """
    pinned_versions = getattr(_thread_state, "versions", {})
    if definition in pinned_versions:
        return pinned_versions[definition]
    version = pinned_versions[definition] = _get_current_version(definition)
    for function in version.stateful_functions:
        is_memoized = isinstance(function, _MEMOIZED_TYPE)
        if not is_memoized and function not in STATE_VERSIONS:
            continue  # not compiled yet
        if function not in version.state_hashes:
            version.state_hashes[function] = _get_current_version(function).hash
        expected_hash = version.state_hashes[function]
        if STATE_VERSIONS.setdefault(function, expected_hash) != expected_hash:
            STATE_VERSIONS.pop(function, None)
            if is_memoized:
                function.cache_clear()
                STATE_VERSIONS[function] = expected_hash
            else:
                function._make_finalizer()()
                function._reset_overloads()
    return version


def _get_current_version(definition: Any) -> CodeVersion:
    slot = _get_version_slot(definition)
    if not slot or not slot[0].is_current():
        slot[:] = [CodeVersion(definition)]
    return slot[0]


@functools.lru_cache(512)
def _get_version_slot(definition: Any) -> list[CodeVersion]:
    return []


class CodeVersion:
    """A hash of everything that a definition reaches, with the reads that would invalidate it.

    Attributes
    ----------
    hash : hex digits
    portable_hash : the same without the constants that depend on the processor's vector width
    is_cacheable : False if the definition reaches user code, whose dependencies are unknown
    stateful_functions : the numba kernels and memoized functions that it reaches
    """

    def __init__(self, definition: Any) -> None:
        self.is_cacheable = True
        self.stateful_functions: list[Any] = []
        self.state_hashes: dict[Any, str] = {}
        self._reads: dict[tuple[int, str], tuple[Any, str, Any]] = {}
        self._snapshots: list[tuple[Callable[[Any], Any], Any, Any]] = []
        self._indices: dict[int, int] = {}
        self._queue: list[Any] = []
        self._host_constants: list[int] = []
        descriptions = [sys.version_info[:2], self._describe_value(definition)]
        descriptions += map(self._expand_value, self._queue)  # `_expand_value` appends to the queue
        self.portable_hash = _hash_repr(descriptions)
        self.hash = _hash_repr([self.portable_hash, self._host_constants])
        self._namespaces, self._names, self._values = (
            [read[column] for read in self._reads.values()] for column in range(3)
        )

    def is_current(self) -> bool:
        """Return whether every value that was read is unchanged. Much faster than hashing."""
        values = map(operator.getitem, self._namespaces, self._names, strict=True)
        try:
            return all(map(operator.is_, values, self._values, strict=True)) and all(
                read(value) == snapshot for read, value, snapshot in self._snapshots
            )
        except KeyError, ValueError:  # a deleted global or an emptied closure cell
            return False

    def _read_binding(self, namespace: Any, name: str) -> Any:
        value = namespace[name]
        if isinstance(value, types.LazyImportType):
            value = getattr(sys.modules[namespace["__name__"]], name)
        self._reads[id(namespace), name] = namespace, name, value
        return value

    def _take_snapshot(self, read: Callable[[Any], Any], value: Any) -> Any:
        self._snapshots.append((read, value, snapshot := read(value)))
        return snapshot

    def _describe_value(self, value: Any) -> Any:
        """Describe an immutable value, or queue any other and return its index in the queue."""
        if type(value) in _SCALAR_TYPES or isinstance(value, np.generic | np.dtype | PurePath):
            return repr(value)
        if type(value) is tuple:
            return tuple(map(self._describe_value, value))
        if isinstance(value, types.CodeType):
            constants = value.co_consts[bool(value.co_flags & inspect.CO_HAS_DOCSTRING) :]
            return _CODE_FIELDS(value), self._describe_value(constants)
        if isinstance(value, frozenset):
            return [self._describe_value(item) for item in sorted(value, key=repr)]
        if id(value) not in self._indices:
            self._indices[id(value)] = len(self._queue)
            self._queue.append(value)
        return self._indices[id(value)]

    def _expand_value(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType):
            return self._describe_library(value.__name__, "", value)
        if isinstance(value, types.FunctionType):
            return self._expand_function(value)
        if isinstance(value, type):
            return self._expand_class(value)
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return value.dtype, value.shape, _hash_repr(self._take_snapshot(_get_bytes, value))
        if isinstance(value, dict | types.MappingProxyType):
            self._take_snapshot(list, value)
            return [
                (self._describe_value(key), self._describe_value(self._read_binding(value, key)))
                for key in value
            ]
        if isinstance(value, list | tuple | set):
            self._take_snapshot(_get_item_ids, value)
            items = frozenset(value) if isinstance(value, set) else tuple(value)
            return self._describe_value((type(value), items))
        return self._expand_instance(value)

    def _expand_function(self, function: types.FunctionType) -> Any:
        if function in _opaque_definitions:
            return function.__name__
        namespace = function.__globals__
        module_name = namespace.get("__name__", "")
        if module_name.startswith("namedtuple_"):
            return self._describe_value(function.__defaults__)
        if not _is_own_module(module_name):
            library = self._describe_library(module_name, function.__qualname__, function)
            cells = _get_cell_contents(function) if is_library_module(module_name) else ()
            return library, self._describe_value(tuple(filter(inspect.isfunction, cells)))
        self._take_snapshot(_get_function_parts, function)
        if function.__closure__:
            self._take_snapshot(_get_cell_ids, function)
        names = list(dict.fromkeys(_iterate_names(function.__code__)))
        free_variables = zip(
            function.__code__.co_freevars, _get_cell_contents(function), strict=True
        )
        closure = tuple(value for name, value in free_variables if name != "__classdict__")
        imports = [vars(import_module(name)) for name in names if _is_own_module(name)]
        return (
            self._describe_value((*_get_function_parts(function), closure, function.__annotate__)),
            [self._describe_globals(each, names) for each in (namespace, *imports)],
        )

    def _describe_globals(self, namespace: dict[str, Any], names: list[str]) -> Any:
        descriptions = []
        if (id(namespace), "__name__") not in self._reads:
            self._read_binding(namespace, "__name__")
            self._take_snapshot(len, namespace)  # a new global may shadow a builtin
        for name in names:
            if name not in namespace or name in ("__file__", "__doc__", "__dict__"):
                continue
            value = self._read_binding(namespace, name)
            if type(value) is int and "WIDE" in namespace:
                self._host_constants.append(value)
                continue
            descriptions.append((name, self._describe_value(value)))
            if isinstance(value, types.ModuleType):
                if _is_own_module(value.__name__):
                    others = [other for other in names if other != name]
                    descriptions.append((name, self._describe_globals(vars(value), others)))
                else:
                    self._detect_patches(vars(value), names)
        return descriptions

    def _detect_patches(self, namespace: Any, names: list[str]) -> None:
        """Clear `is_cacheable` if one of a library's `names` is bound to user code or a mock."""
        for name in names:
            if name not in namespace or isinstance(namespace[name], types.LazyImportType):
                continue
            if isinstance(value := namespace[name], types.ModuleType):
                if value.__name__ == f"{namespace.get('__name__')}.{name}":
                    self._detect_patches(vars(value), names)
            elif callable(value) and _is_user_callable(self._read_binding(namespace, name)):
                self.is_cacheable = False

    def _expand_class(self, cls: type) -> Any:
        if not _is_own_module(cls.__module__):
            library = self._describe_library(cls.__module__, cls.__qualname__, cls)
            if is_library_module(cls.__module__):
                self._detect_patches(vars(cls), list(vars(cls)))
                return library
            return library, self._describe_value(cls.__bases__)  # their kernels may need a reset
        self._take_snapshot(_get_attribute_names, cls)
        members = [
            (name, self._describe_value(self._read_binding(namespace, name)))
            for namespace in [vars(cls)]
            for name, value in sorted(namespace.items())
            if inspect.isfunction(value) or not _is_class_metadata(name)
        ]
        return cls.__qualname__, self._describe_value(cls.__bases__), members

    def _expand_instance(self, value: Any) -> Any:
        cls = type(value)
        package = cls.__module__.partition(".")[0]
        if isinstance(value, _MEMOIZED_TYPE) or (package == "numba" and hasattr(value, "py_func")):
            if _is_own_module(value.__module__):
                self.stateful_functions.append(value)
            options = getattr(value, "targetoptions", None)
            options = options and sorted(options.items())
            return self._describe_value((cls, value.__wrapped__)), repr(_sort_sets(options))
        if package == "numba":  # an intrinsic or a type
            return self._describe_value(getattr(value, "_defn", None) or str(value))
        for wrapper_type, get_parts in _WRAPPER_PARTS.items():
            if isinstance(value, wrapper_type):
                return self._describe_value((cls, *get_parts(value)))
        if _is_own_module(package) and hasattr(value, "__dict__"):
            return self._describe_value((cls, vars(value)))
        if package == "typing" or isinstance(value, types.GenericAlias):
            return repr(value)
        if inspect.isbuiltin(value) or isinstance(value, np.ufunc):
            return value.__name__
        if callable(value):
            module_name, name = getattr(value, "__module__", ""), getattr(value, "__name__", "")
            if getattr(sys.modules.get(module_name), name, None) is value:
                return self._describe_library(module_name, name, value)
            if not inspect.ismethoddescriptor(value):
                return self._mark_uncacheable(value)
        with suppress(TypeError, AttributeError, pickle.PicklingError):
            if package != "logging":
                return self._describe_value(cls), _hash_repr(
                    self._take_snapshot(pickle.dumps, value)
                )
        return self._describe_value(cls)  # a lock, a descriptor or a logger

    def _describe_library(self, module_name: str, name: str, value: Any) -> Any:
        if _is_own_module(module_name):
            return module_name
        if not is_library_module(module_name):
            return self._mark_uncacheable(value)
        namespace = vars(sys.modules[module_name.partition(".")[0]])
        version = self._read_binding(namespace, "__version__") if "__version__" in namespace else ""
        return module_name, name, str(version)

    def _mark_uncacheable(self, value: Any) -> int:
        self.is_cacheable = False
        return id(value)


_WRAPPER_PARTS: dict[Any, Callable[[Any], tuple]] = {
    enum.Enum: operator.attrgetter("name", "value"),
    functools.partial: operator.attrgetter("func", "args", "keywords"),
    types.MethodType: operator.attrgetter("__func__", "__self__"),
    property: operator.attrgetter("fget", "fset"),
    functools.cached_property: lambda wrapper: (wrapper.func,),
    staticmethod | classmethod: lambda wrapper: (wrapper.__func__,),
}
_get_function_parts = operator.attrgetter("__code__", "__defaults__", "__kwdefaults__")
_get_bytes = operator.methodcaller("tobytes")


@functools.lru_cache(1024)
def _is_library_file(filename: str) -> bool:
    path = PurePath(filename)
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return is_installed or path.is_relative_to(sysconfig.get_path("stdlib"))


def is_library_module(module_name: str) -> bool:
    """Return whether `module_name` is in the standard library or in an installed package."""
    package = module_name.partition(".")[0]
    if package == "__main__" or package not in sys.modules:
        return False
    if (filename := getattr(sys.modules[package], "__file__", None)) is None:
        return package in sys.stdlib_module_names
    return _is_library_file(filename)


def _is_user_callable(value: Any) -> bool:
    if isinstance(value, types.MethodType):
        return _is_user_callable(value.__func__)
    if isinstance(value, types.FunctionType):
        module_name = value.__globals__.get("__name__", "")
    else:
        module_name = (value if isinstance(value, type) else type(value)).__module__
    if isinstance(value, functools.partial) or module_name == "unittest.mock":
        return True
    is_generated = str(module_name).startswith(("_cython", "namedtuple_", "pybind11", "uarray"))
    return not is_generated and isinstance(module_name, str) and not is_library_module(module_name)


def _is_own_module(module_name: str | None) -> bool:
    return str(module_name).partition(".")[0] == _PACKAGE


def _is_class_metadata(name: str) -> bool:
    return name == "_abc_impl" or name[0] == name[-1] == "_"


def _iterate_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _iterate_names(constant)


def _get_cell_contents(function: types.FunctionType) -> list[Any]:
    return [cell.cell_contents for cell in function.__closure__ or ()]


def _get_cell_ids(function: types.FunctionType) -> list[int]:
    return _get_item_ids(_get_cell_contents(function))


def _get_item_ids(items: Any) -> list[Any]:
    return [(id(item), item) for item in items]  # the reference keeps the id from being reused


def _get_attribute_names(cls: type) -> list[str]:
    return list(vars(cls))


def _sort_sets(options: Any) -> Any:
    return options and [(k, sorted(v) if isinstance(v, set) else v) for k, v in options]


def _hash_repr(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]
