"""Compute a checksum of the user's own code, such as a custom learner or network.

A run stores the checksum, so that it is never continued with edited code by accident.

For a module, the checksum covers its source without comments and layout, and the user's modules
that it imports. A script or a notebook also holds the call of `fednas.run`, whose settings may well
change. So there it covers only the named classes and functions, and whatever they use.

The text that is hashed must never change: stored runs hold its checksum.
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
SITE_PACKAGES = (*site.getsitepackages(), site.getusersitepackages())
SCRIPT = "__main__"


def checksum_of(targets: Iterable[str]) -> str:
    """Hash the user's code behind some class or function paths, with the code that it depends on.

    Args:
        targets: Paths such as `my_package.learner.MyLearner` or `my_module:function`. An installed
            package counts as the user's code only if one of these paths lies in it.

    Returns:
        16 hexadecimal digits, or an empty string if none of the code is the user's.
    """
    names = [target.replace(":", ".") for target in targets]
    packages = {name.partition(".")[0] for name in names}
    # Dotted names, and live objects of the script. Describing one adds what it depends on.
    pending: list[Any] = [locate(name) if name.startswith(f"{SCRIPT}.") else name for name in names]
    texts: dict[Any, str] = {}
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            for spec in _find_user_modules(item, packages):
                if spec.name not in texts:
                    texts[spec.name] = _describe_module(spec, pending)
            continue
        module = getattr(item, "__module__", None) or item.__name__
        if module != SCRIPT:
            pending.append(module)
        elif id(item) not in texts:
            texts[id(item)] = repr(list(_describe_script_object(item, pending)))
    if not texts:
        return ""
    return hashlib.sha256(repr(sorted(texts.values())).encode()).hexdigest()[:16]


def _find_user_modules(name: str, named_packages: set[str]) -> Iterator[ModuleSpec]:
    """Yield the user's Python modules along a dotted name: `a`, then `a.b`, and so on.

    Nothing is imported, because the user's code itself may never import it.

    Args:
        name: The dotted name of a module, or of something in one.
        named_packages: The top-level packages that count even if they are in site-packages.
    """
    package, *parts = name.split(".")
    if package in LIBRARIES:
        return
    with suppress(ImportError, ValueError, KeyError):
        spec = find_spec(package)
        while spec:
            if package not in named_packages and str(spec.origin).startswith(SITE_PACKAGES):
                return
            if str(spec.origin).endswith(".py"):
                yield spec
            if not (parts and spec.submodule_search_locations):
                return
            submodule = f"{spec.name}.{parts.pop(0)}"
            spec = PathFinder.find_spec(submodule, spec.submodule_search_locations)


def _describe_module(spec: ModuleSpec, dependencies: list[Any]) -> str:
    """Return a module's name and its source, without comments and layout.

    Args:
        spec: Says where the module's file is.
        dependencies: The dotted names that the module imports are appended to this list.
    """
    tree = ast.parse(Path(str(spec.origin)).read_bytes())
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            dependencies.extend(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                module = resolve_name("." * node.level + (node.module or ""), spec.parent)
                dependencies.extend(f"{module}.{alias.name}" for alias in node.names)
    return f"{spec.name}\n{ast.unparse(tree)}"


def _describe_script_object(item: Any, dependencies: list[Any]) -> Iterator[Any]:
    """Yield the bytecode and the constant values that define something in a script or notebook.

    Args:
        item: A function, a class or an instance, whose source may be in no file.
        dependencies: The modules, classes and functions that it uses are appended to this list.
    """
    if inspect.isfunction(item):
        bytecode = list(_describe_bytecode(item.__code__))
        yield bytecode
        scope = {**item.__globals__, **inspect.getclosurevars(item).nonlocals}
        values = {name: scope[name] for name in bytecode if isinstance(name, str) and name in scope}
        values["defaults"] = item.__defaults__, item.__kwdefaults__
    else:
        dependencies.extend(getattr(item, "__bases__", [type(item)]))
        values = {
            name: value
            for name, value in vars(item).items()
            if callable(value) or not name.startswith("__")
        }
    for name, value in values.items():
        # Look through properties, partial functions and class methods.
        wrapped = (getattr(value, attribute, None) for attribute in ("fget", "func", "__func__"))
        value = next(filter(callable, wrapped), value)
        if inspect.ismodule(value) or inspect.isclass(value) or inspect.isfunction(value):
            dependencies.append(value)
            continue
        text = _stable_repr(value)
        if " at 0x" not in text:  # a memory address differs between processes
            yield name, text


def _describe_bytecode(code: CodeType) -> Iterator[Any]:
    """Yield a function's instructions, names and constants, but no file name or line number."""
    yield from (code.co_code, *code.co_names, *code.co_freevars)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _describe_bytecode(constant)
        else:
            yield (_stable_repr(constant),)  # in a tuple, so that it is not taken for a name


def _stable_repr(value: Any) -> str:
    """Return the value's `repr`. A set is sorted, since its order differs between processes."""
    if isinstance(value, set | frozenset):
        return repr(sorted(map(repr, value)))
    return repr(value)
