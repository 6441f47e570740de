"""A checksum of the user's own code, which changes when what that code computes may have."""

import ast
import hashlib
import inspect
import site
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, ModuleType
from typing import Any

PLAIN = (bool, int, float, str, bytes, tuple, type(None))
INSTALLED = (*site.getsitepackages(), site.getusersitepackages())


def checksum_of(named: Iterable[Any]) -> str:
    """Of that code and all of the user's that it uses. Empty if there is none."""
    waiting, seen = list(named), set()
    packages = {each.__name__.partition(".")[0] for each in map(inspect.getmodule, waiting) if each}
    texts: list[str] = []
    while waiting:
        each = inspect.unwrap(waiting.pop())
        module = inspect.getmodule(each)
        if id(each) in seen or module is None or not _is_users(module, packages):
            continue
        seen.add(id(each))
        try:
            # A script also holds the call of `fednas.run`, whose settings may well change.
            source = "" if module.__name__ == "__main__" else inspect.getsource(module)
        except (OSError, TypeError):
            source = ""
        if not source:
            texts += _live(each, waiting)
        elif each is not module:
            waiting += [module, *getattr(each, "__mro__", ())]
        else:  # less its comments and layout
            texts.append(ast.unparse(ast.parse(source)))
            waiting += filter(_is_code, vars(module).values())
    return hashlib.sha256(repr(sorted(texts)).encode()).hexdigest()[:16] if texts else ""


def _is_users(module: ModuleType, packages: set[str]) -> bool:
    """An installed package counts only if the settings name it."""
    package, file = module.__name__.partition(".")[0], getattr(module, "__file__", None) or ""
    if package in ("fednas", "torch", "lightning", *sys.stdlib_module_names):
        return package == "__main__"
    return package in packages or not file.startswith(INSTALLED)


def _is_code(value: object) -> bool:
    return inspect.isclass(value) or inspect.isfunction(value) or inspect.ismodule(value)


def _live(code: Any, used: list[Any]) -> Iterator[str]:
    """Of a class or a function in a script or a notebook. Adds the code that it names to `used`."""
    values: dict[str, Any] = {}
    if inspect.isclass(code):
        used += code.__bases__
        members = {name: x for name, x in vars(code).items() if name != "__firstlineno__"}
        for name, each in members.items():  # through properties and class methods
            inner = (getattr(each, key, None) for key in ("fget", "func", "__func__"))
            values[name] = next(filter(None, inner), each)
    elif inspect.isfunction(code):
        yield repr(steps := _steps(code.__code__))
        names = {word for word in repr(steps).split("'") if word in code.__globals__}
        values = {name: code.__globals__[name] for name in names}
        values |= {"defaults": code.__defaults__, **inspect.getclosurevars(code).nonlocals}
    used += filter(_is_code, values.values())
    plain = ((name, x) for name, x in values.items() if isinstance(x, PLAIN) and name[:2] != "__")
    yield from (f"{name}={x!r}" for name, x in plain if " at 0x" not in repr(x))


def _steps(code: CodeType) -> tuple[Any, ...]:
    """Without the file's name and line numbers. A set's order would differ between processes."""
    constants = [
        _steps(x)
        if isinstance(x, CodeType)
        else sorted(map(repr, x))
        if isinstance(x, frozenset)
        else x
        for x in code.co_consts
    ]
    return code.co_name, code.co_code.hex(), code.co_names, constants
