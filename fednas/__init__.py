"""Federated neural architecture search. docs/export.md describes `run` and `load_model`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fednas.api import run
    from fednas.errors import FedNASError
    from fednas.inference.loading import load_model

__version__ = "0.4.0"
__all__ = ["FedNASError", "load_model", "run"]

# Imported on first use, because torch takes seconds.
_HOMES = {"FedNASError": "errors", "load_model": "inference.loading", "run": "api"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fednas' has no attribute {name!r}")
    return getattr(import_module(f"fednas.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
