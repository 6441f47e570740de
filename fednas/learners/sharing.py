"""Which tensors travel, and which stay with their client.

A learner never sees the difference: it receives and gives whole models, and its worker joins and
splits them.
"""

import glob
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase

from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from fednas.errors import FedNASError
from fednas.learners import hooks
from fednas.models.architecture import is_architecture
from fednas.models.heads import head_of
from fednas.options import locate
from fednas.tensors import Tensors, leading

KEPT = "kept:"  # marks these among a client's personal tensors
NORMS = (_NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)

Rule = Callable[[nn.Module], Iterable[str]]  # gives names from the network's state_dict


def norms(network: nn.Module) -> list[str]:
    """FedBN (Li et al., 2021)."""
    return _tensors_of(network, (each for each in network.modules() if isinstance(each, NORMS)))


def head(network: nn.Module) -> list[str]:
    """FedPer (Arivazhagan et al., 2019)."""
    return _tensors_of(network, head_of(network).values())


def alpha(network: nn.Module) -> list[str]:
    return list(filter(is_architecture, network.state_dict()))


RULES: dict[str, Rule] = {"norms": norms, "head": head, "alpha": alpha}


def is_code(entry: str) -> bool:
    """An entry of `keep_local` may name a rule of the user's own, as `module:function`."""
    return ":" in entry


def entry_for(name: str) -> str:
    """Give the entry of `keep_local` that names this one tensor. A colon would make it code."""
    return glob.escape(name).replace(":", "?")


def matched(network: nn.Module, entry: str) -> list[str]:
    if entry in RULES:
        return list(RULES[entry](network))
    if not is_code(entry):
        return [name for name in network.state_dict() if fnmatchcase(name, entry)]
    try:
        rule = locate(entry)
    except ValueError as error:
        raise FedNASError(f"keep_local: {error}.") from error
    names, known = list(rule(network) or ()), network.state_dict()
    if unknown := [name for name in names if not (isinstance(name, str) and name in known)]:
        raise hooks.mistake(rule, "names from the network's state_dict", unknown[0])
    return names


def _tensors_of(network: nn.Module, modules: Iterable[nn.Module]) -> list[str]:
    chosen = set(modules)
    places = ((name, each) for name, each in network.named_modules() if each in chosen)
    return [f"{name}.{own}" for name, each in places for own in each.state_dict()]


class Sharing:
    """Local tensors stay with their client. Frozen ones never change, so each side has its own."""

    def __init__(self, initial: Tensors, local: Iterable[str], frozen: Iterable[str]) -> None:
        self.initial, self.local = initial, frozenset(local) & set(initial)
        self.frozen = frozenset(frozen) & set(initial) - self.local
        self.travelling = initial.layout.part(set(initial) - self.local - self.frozen)

    def first_global(self) -> Tensors:
        """What the server starts with."""
        return self.initial.only(set(self.initial) - self.local)

    def joined(self, shared: Tensors, personal: Tensors | None) -> tuple[Tensors, Tensors | None]:
        """The whole model, and the learner's own personal tensors. A new client has the start's."""
        if not self.local:
            return self.initial.updated(shared), personal
        kept, own = {}, {}
        for name, tensor in (personal or {}).items():
            if not name.startswith(KEPT):
                own[name] = tensor
            elif (name := name.removeprefix(KEPT)) in self.local:
                # A client may have kept it from a wider or a narrower network.
                kept[name] = leading(tensor, self.initial[name].shape)
        whole = self.initial.updated(shared).updated(Tensors.of(kept))
        return whole, Tensors.of(own) if own else None

    def split(self, whole: Tensors, own: Tensors | None) -> tuple[Tensors, Tensors | None]:
        """What is sent, and what the client keeps."""
        if not (self.local or self.frozen):
            return whole, own
        if kept := {KEPT + name: whole[name] for name in self.local if name in whole}:
            own = Tensors.of({**(own or {}), **kept})
        return whole.only(self.travelling.order), own
