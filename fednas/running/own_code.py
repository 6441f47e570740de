"""A checksum of the user's own code, which changes when what that code computes may have.

A module counts by its text, less comments and layout, with the user's modules that it imports. A
script or a notebook also holds the call of `fednas.run`, whose settings may well change, so there
only the named classes and functions count, with whatever they use.
"""

import ast
import hashlib
import inspect
import site
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import CodeType
from typing import Any

from fednas.options import locate

LIBRARIES = {"fednas", "torch", "lightning", *sys.stdlib_module_names}
INSTALLED = (*site.getsitepackages(), site.getusersitepackages())
SCRIPT = "__main__"


def checksum_of(targets: Iterable[str]) -> str:
    """Empty if none of that code is the user's. An installed package counts only if it is named."""
    names = [each.replace(":", ".") for each in targets]
    packages = {name.partition(".")[0] for name in names}
    waiting: list[Any] = [locate(x) if x.startswith(f"{SCRIPT}.") else x for x in names]
    texts: dict[Any, str] = {}
    while waiting:
        if isinstance(each := waiting.pop(), str):
            for spec in _own_modules(each, packages):
                texts[spec.name] = texts.get(spec.name) or _text(spec, waiting)
        elif (module := getattr(each, "__module__", None) or each.__name__) != SCRIPT:
            waiting.append(module)
        elif id(each) not in texts:
            texts[id(each)] = repr(list(_live(each, waiting)))
    return hashlib.sha256(repr(sorted(texts.values())).encode()).hexdigest()[:16] if texts else ""


def _own_modules(name: str, named_packages: set[str]) -> Iterator[ModuleSpec]:
    """Along a dotted name. None is imported, as the code itself may never do so."""
    top, *parts = name.split(".")
    with suppress(ImportError, ValueError, KeyError):
        spec = None if top in LIBRARIES else find_spec(top)
        while spec and (top in named_packages or not str(spec.origin).startswith(INSTALLED)):
            if str(spec.origin).endswith(".py"):
                yield spec
            if not (parts and (inside := spec.submodule_search_locations)):
                return
            spec = PathFinder.find_spec(f"{spec.name}.{parts.pop(0)}", inside)


def _text(spec: ModuleSpec, used: list[Any]) -> str:
    """Adds the names that the module imports to `used`."""
    tree = ast.parse(Path(str(spec.origin)).read_bytes())
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            used += (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                module = resolve_name("." * node.level + (node.module or ""), spec.parent)
                used += (f"{module}.{each.name}" for each in node.names)
    return f"{spec.name}\n{ast.unparse(tree)}"


def _live(code: Any, used: list[Any]) -> Iterator[Any]:
    """Of a class or a function in a script. Adds the code that it names to `used`."""
    if inspect.isfunction(code):
        steps = list(_steps(code.__code__))
        yield steps
        known = {**code.__globals__, **inspect.getclosurevars(code).nonlocals}
        values = {name: known[name] for name in steps if isinstance(name, str) and name in known}
        values |= {"defaults": (code.__defaults__, code.__kwdefaults__)}
    else:
        used += getattr(code, "__bases__", [type(code)])
        values = {name: x for name, x in vars(code).items() if callable(x) or name[:2] != "__"}
    for name, value in values.items():
        inner = (getattr(value, key, None) for key in ("fget", "func", "__func__"))
        value = next(filter(callable, inner), value)  # through properties and class methods
        if inspect.ismodule(value) or inspect.isclass(value) or inspect.isfunction(value):
            used.append(value)
        elif " at 0x" not in (shown := _shown(value)):
            yield name, shown


def _steps(code: CodeType) -> Iterator[Any]:
    """Without the file's name and line numbers."""
    yield from (code.co_code, *code.co_names, *code.co_freevars)
    for each in code.co_consts:
        yield from _steps(each) if isinstance(each, CodeType) else [(_shown(each),)]


def _shown(value: Any) -> str:
    """A set's order would differ between processes."""
    return repr(sorted(map(repr, value)) if isinstance(value, set | frozenset) else value)
