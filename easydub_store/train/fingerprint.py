"""A fingerprint of a function: its code and defaults, and the user's own helpers and values that it names.

There are two digests, and a function is unchanged if either is. One is of syntax trees, which every version of Python
agrees on. The other is of bytecode, which is still there when the source is not, or was edited after the import.
"""

import ast
import dataclasses
import dis
import hashlib
import inspect
import linecache
import numbers
import re
import sys
from argparse import Namespace
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import lru_cache, partial
from importlib import import_module
from importlib.util import find_spec, resolve_name
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from easydub_store.train.user_code import digest, name_of_function

_LIBRARIES = {*sys.stdlib_module_names, "easydub_store", "numpy", "torch"}
_PLAIN = (type(None), bool, str, bytes, PurePath, range, slice, re.Pattern, np.dtype, torch.dtype)
_IDLE_INSTRUCTIONS = ("NOP", "RESUME", "PUSH_NULL", "EXTENDED_ARG")
_MUTATORS = ("append", "appendleft", "extend", "insert", "add", "update", "setdefault", "pop", "popleft", "clear")
_IGNORED_FIELDS = ("annotation", "returns", "type_comment", "kind")


def fingerprint(function: Callable[..., Any], settings: object) -> tuple[str, str]:
    """Return the digests by syntax and by bytecode of the function with these settings."""
    package = name_of_function(function).partition(":")[0].partition(".")[0]
    called = function, settings
    written: set[tuple[str, str]] = set()  # each variable's module and name
    _Walk(package, _bytecode, written).digest(called)  # finds the variables that any of the functions writes to
    return _Walk(package, _syntax, written).digest(called), _Walk(package, _bytecode, written).digest(called)


class _Walk:
    """Describes a value and all that it leads to. What belongs to a library is known by its name alone."""

    def __init__(self, package: str, read: Callable[[CodeType], object], written: set[tuple[str, str]]) -> None:
        self._package = package
        self._read = read
        self._written = written
        self._seen: dict[int, tuple[object, str]] = {}  # holds each value, so that its id is not used again

    def digest(self, value: object) -> str:
        if id(value) not in self._seen:
            self._seen[id(value)] = value, "itself"
            self._seen[id(value)] = value, digest(self._describe(value))
        return self._seen[id(value)][1]

    def _describe(self, value: Any) -> object:
        match value:
            case Enum():
                return value.name, self.digest(value.value)
            case _ if isinstance(value, _PLAIN):
                return repr(value)
            case numbers.Number() | np.generic():
                return str(value).removesuffix(".0")
            case Tensor() | np.ndarray():
                return self._array(value)
            case Mapping():
                return sorted((self.digest(key), self.digest(item)) for key, item in value.items())
            case set() | frozenset():
                return sorted(map(self.digest, value))
            case list() | tuple() | deque():
                return [self.digest(item) for item in value]
            case partial():
                return self.digest((value.func, value.args, value.keywords))
            case MethodType():
                return self.digest((value.__func__, value.__self__))
            case FunctionType() if self._is_own(value.__globals__.get("__name__", "")):
                return self._function(value)
            case ModuleType():
                return value.__name__
            case type():
                return value.__name__, self.digest(self._members(value))
            case _ if (inner := inspect.getattr_static(value, "__wrapped__", None)) and callable(value):
                return self.digest(inner)  # under a library's decorator
            case _ if inspect.isroutine(value):
                return getattr(value, "__name__", "")
        return self.digest((type(value), self._attributes(value)))

    def _array(self, array: Any) -> object:
        if isinstance(array, Tensor):
            raw = array.detach().cpu().to_dense().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
        elif array.dtype == object:
            return self.digest(array.tolist())
        else:
            raw = array.tobytes()
        return tuple(array.shape), hashlib.sha256(raw).hexdigest()

    def _function(self, function: FunctionType) -> object:
        code = function.__code__
        module = function.__globals__.get("__name__", "")
        steps = list(_instructions(code))
        named = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        # In a fixed order, since functions that call each other are described from whichever is met first.
        variables = {name: function.__globals__[name] for name in sorted(named & function.__globals__.keys())}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # a variable that has no value yet
                variables[name] = cell.cell_contents
        self._written |= {(module, path[0]) for path in _written_to(steps) if len(path) == 1 and path[0] in variables}
        used = {name: value for name, value in variables.items() if (module, name) not in self._written}
        attributes = {step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")}
        for each in [*variables.values(), *self._imported_inside(function, steps)]:
            used |= self._taken_from(each, attributes, ())
        return self._read(code), self.digest((function.__defaults__, function.__kwdefaults__, used))

    def _taken_from(self, module: object, names: set[str], above: tuple[object, ...]) -> dict[str, Any]:
        """Look these names up in a module of the user's, and in those that it leads to, as in `helpers.loss.distil`."""
        if not isinstance(module, ModuleType) or module in above or not self._is_own(module.__name__):
            return {}
        taken: dict[str, Any] = {}
        for name in sorted(names & vars(module).keys()):
            if isinstance(value := vars(module)[name], ModuleType):
                taken |= self._taken_from(value, names, (*above, module))
            elif (module.__name__, name) not in self._written:
                taken[f"{module.__name__}.{name}"] = value
        return taken

    def _imported_inside(self, function: FunctionType, steps: list[dis.Instruction]) -> Iterator[ModuleType]:
        """Import the user's modules that a function imports as it runs, so that they count before its first run."""
        for at, step in enumerate(steps):
            if step.opname == "IMPORT_NAME":
                level = steps[at - 2].argval
                names = steps[at - 1].argval or ()
                with suppress(Exception):  # the function itself will report it
                    name = resolve_name("." * level + step.argval, function.__globals__.get("__package__"))
                    if self._is_own(name):
                        __import__(name, fromlist=names)
                        yield import_module(name)

    def _members(self, kind: type) -> dict[str, Any]:
        """Find the members that the user wrote in a class and its bases. Generated ones vary with Python."""
        members = {}
        for base in kind.__mro__:
            if self._is_own(base.__module__):
                for name, member in vars(base).items():
                    if isinstance(member, staticmethod | classmethod | property):
                        member = member.fget if isinstance(member, property) else member.__func__
                    code = getattr(inspect.unwrap(member), "__code__", None) if inspect.isfunction(member) else None
                    if not name.startswith("_") or (code and code.co_qualname.startswith(f"{base.__qualname__}.")):
                        members[f"{base.__name__}.{name}"] = member
        return members

    def _attributes(self, value: Any) -> dict[str, Any]:
        """Return what an object holds, apart from what its own methods change after it is made."""
        if not self._is_own(type(value).__module__) and not isinstance(value, nn.Module | Namespace | SimpleNamespace):
            return {}
        held = dict(getattr(value, "__dict__", {}))
        if dataclasses.is_dataclass(value):
            held |= {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        if isinstance(value, nn.Module):
            held = {name: item for name, item in held.items() if not name.startswith("_") and name != "training"}
            held |= dict([*value.named_parameters("", False), *value.named_buffers("", False), *value.named_children()])
        for name, member in self._members(type(value)).items():
            if inspect.isfunction(member) and not name.endswith("init__"):
                for path in _written_to(_instructions(inspect.unwrap(member).__code__)):
                    if len(path) > 1 and path[0] == "self":
                        held.pop(path[1], None)
        return held

    def _is_own(self, module: str) -> bool:
        """Whether a module is in the function's own package, or was not installed."""
        root = module.partition(".")[0]
        if root == "__main__" or root in _LIBRARIES:
            return root == "__main__"
        with suppress(ImportError, ValueError):
            if root != self._package and (spec := find_spec(root)):
                return not re.search(r"(site|dist)-packages", f"{spec.origin} {spec.submodule_search_locations}")
        return True


def _code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_objects(constant)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield a function's instructions, and those of the functions inside it."""
    for each in _code_objects(code):
        yield from (step for step in dis.get_instructions(each) if step.opname not in _IDLE_INSTRUCTIONS)


def _written_to(steps: Iterable[dis.Instruction]) -> set[tuple[str, ...]]:
    """Find what code assigns or adds to, such as ("log",) or ("self", "n_calls"). Those are not settings."""
    written: set[tuple[str, ...]] = set()
    paths: dict[object, tuple[str, ...]] = {}  # by where they start in the source: `log[0].append` starts with `log`
    for step in steps:
        start = step.positions and (step.positions.lineno, step.positions.col_offset)
        path = paths.get(start, ())
        is_attribute = step.opname in ("LOAD_ATTR", "LOAD_METHOD")
        if step.opname in ("STORE_GLOBAL", "STORE_DEREF"):
            written.add((step.argval,))
        elif step.opname == "STORE_ATTR":
            written.add((*(path or ("",)), step.argval))
        elif step.opname == "STORE_SUBSCR" or (is_attribute and step.argval in _MUTATORS):
            written.add(path)
        elif is_attribute:
            paths[start] = (*(path or ("",)), step.argval)
        elif step.opname.startswith(("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST")):
            paths[start] = (step.argval,)
    return written


def _bytecode(code: CodeType) -> object:
    """Describe a function by its arguments and instructions, without its name, its docstring or its lines."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in _IDLE_INSTRUCTIONS]
    offsets = [step.offset for step in steps]

    def argument(step: dis.Instruction) -> object:
        if step.opcode in dis.hasjrel:
            return bisect_left(offsets, step.argval)
        if isinstance(step.argval, frozenset):
            return sorted(map(repr, step.argval))
        return _bytecode(step.argval) if isinstance(step.argval, CodeType) else repr(step.argval)

    return code.co_varnames, [(step.opname.replace("METHOD", "ATTR"), argument(step)) for step in steps]


def _syntax(code: CodeType) -> object:
    """Describe a function by the syntax tree of the source that compiles to it, or else by its bytecode."""
    linecache.checkcache(code.co_filename)
    bytecode = _bytecode(code)
    for compiled, nodes in _definitions("".join(linecache.getlines(code.co_filename))):
        if compiled.co_name == code.co_name and _bytecode(compiled) == bytecode:
            return [
                [_plain(node.args), _plain(node.body), _plain(getattr(node, "decorator_list", []))] for node in nodes
            ]
    return bytecode


@lru_cache(maxsize=8)
def _definitions(source: str) -> list[tuple[CodeType, list[ast.FunctionDef | ast.Lambda]]]:
    """Compile each function in a file, and pair it with its syntax tree. Lambdas on one line are not told apart."""
    try:
        tree = ast.parse(source)
        module = compile(tree, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except (SyntaxError, ValueError):
        return []
    nodes: dict[tuple[str, int], list[ast.FunctionDef | ast.Lambda]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            first = [*getattr(node, "decorator_list", []), node][0]
            nodes.setdefault((getattr(node, "name", "<lambda>"), first.lineno), []).append(node)
    places = ((each, (each.co_name, each.co_firstlineno)) for each in _code_objects(module))
    return [(each, nodes[place]) for each, place in places if place in nodes]


def _plain(node: object) -> object:
    """Strip a syntax tree of docstrings, annotations and the empty fields that each version of Python adds."""
    match node:
        case list():
            return [_plain(item) for item in node if not _is_docstring(item)]
        case ast.JoinedStr():  # Python 3.12 puts empty text between some of an f-string's parts
            return "f-string", [_plain(part) for part in node.values if getattr(part, "value", None) != ""]
        case ast.AST():
            fields = [(name, item) for name, item in ast.iter_fields(node) if name not in _IGNORED_FIELDS]
            return type(node).__name__, [(name, _plain(item)) for name, item in fields if item not in (None, [])]
    return repr(node)


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
