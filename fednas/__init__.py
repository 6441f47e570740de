"""Federated neural architecture search. docs/export.md describes `run` and `load_model`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fednas.api import run
    from fednas.errors import FedNASError
    from fednas.inference.loading import load_model

__version__ = "0.4.0"
__all__ = ["FedNASError", "load_model", "run"]

# The module of each public name. It is imported on first use, because torch takes seconds.
_MODULES = {"FedNASError": "errors", "load_model": "inference.loading", "run": "api"}


def __getattr__(name: str) -> Any:
    """Import the module that defines the public name `name`, and return that object."""
    if name not in _MODULES:
        raise AttributeError(f"module 'fednas' has no attribute {name!r}")
    return getattr(import_module(f"fednas.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    """List the package's names, including the public ones that are not imported yet."""
    return sorted({*globals(), *__all__})
