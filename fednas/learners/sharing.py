"""Decides which of a model's tensors a client exchanges with the server, and which it keeps.

The setting `keep_local` lists the "local" tensors, which never leave their client. Each entry is
the name of a rule in `RULES`, a pattern of tensors' names, or a user's rule as `module:function`.
"Personal" tensors are all that a client stores between rounds: the local ones, and any that its
learner, which is the method's client code, wants to remember.

A learner always receives and returns whole models. `Sharing` joins and splits them around it.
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

KEPT = "kept:"  # the prefix of a local tensor's name among a client's personal tensors
NORMS = (_NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)

Rule = Callable[[nn.Module], Iterable[str]]  # gives names from the network's state_dict


def norms(network: nn.Module) -> list[str]:
    """List the names of all normalisation layers' tensors, which FedBN keeps local."""
    layers = [module for module in network.modules() if isinstance(module, NORMS)]
    return _list_tensor_names(network, layers)


def head(network: nn.Module) -> list[str]:
    """List the names of the classifier head's tensors, which FedPer keeps local."""
    return _list_tensor_names(network, head_of(network).values())


def alpha(network: nn.Module) -> list[str]:
    """List the names of a supernet's architecture parameters α."""
    return list(filter(is_architecture, network.state_dict()))


RULES: dict[str, Rule] = {"norms": norms, "head": head, "alpha": alpha}


def is_code(entry: str) -> bool:
    """Tell whether a setting's entry names a function of the user's, as `module:function`."""
    return ":" in entry


def entry_for(name: str) -> str:
    """Return the pattern for `keep_local` that matches the tensor with this name.

    A colon becomes a wildcard, since the entry would otherwise be read as `module:function`.
    """
    return glob.escape(name).replace(":", "?")


def match_tensors(network: nn.Module, entry: str) -> list[str]:
    """List the names of the network's tensors that one entry of `keep_local` selects."""
    if entry in RULES:
        return list(RULES[entry](network))
    all_names = network.state_dict().keys()
    if not is_code(entry):
        return [name for name in all_names if fnmatchcase(name, entry)]
    try:
        rule = locate(entry)
    except ValueError as error:
        raise FedNASError(f"keep_local: {error}.") from error
    names = list(rule(network) or ())
    for name in names:
        if not (isinstance(name, str) and name in all_names):
            raise hooks.wrong_result_error(rule, "names from the network's state_dict", name)
    return names


def _list_tensor_names(network: nn.Module, modules: Iterable[nn.Module]) -> list[str]:
    """List the names that those submodules' tensors have in the network's `state_dict`."""
    chosen = set(modules)
    names = []
    for module_name, module in network.named_modules():
        if module in chosen:
            names += [f"{module_name}.{tensor_name}" for tensor_name in module.state_dict()]
    return names


class Sharing:
    """The division of a model's tensors into local ones, frozen ones, and those that are sent."""

    def __init__(self, initial: Tensors, local: Iterable[str], frozen: Iterable[str]) -> None:
        """Divide the tensors. All that are neither local nor frozen are sent, as `sent_layout`.

        Args:
            initial: The whole model's tensors before any training.
            local: The names of the tensors that stay with each client.
            frozen: The names of those that never change. Each side builds these itself.
        """
        self.initial = initial
        self.local = frozenset(local) & set(initial)
        self.frozen = (frozenset(frozen) & set(initial)) - self.local
        self.sent_layout = initial.layout.part(set(initial) - self.local - self.frozen)

    def first_global(self) -> Tensors:
        """Return the tensors that the server starts with: all initial ones that are not local."""
        return self.initial.only(set(self.initial) - self.local)

    def join(self, shared: Tensors, personal: Tensors | None) -> tuple[Tensors, Tensors | None]:
        """Put a client's whole model together. What neither argument has takes its initial value.

        Args:
            shared: The tensors that the server sent.
            personal: The tensors that the client stored, or None for a new client.

        Returns:
            The whole model, and the rest of `personal`, which the learner asked to remember.
        """
        if not self.local:
            return self.initial.updated(shared), personal
        local_tensors, learner_state = {}, {}
        for stored_name, tensor in (personal or {}).items():
            name = stored_name.removeprefix(KEPT)
            if not stored_name.startswith(KEPT):
                learner_state[name] = tensor
            elif name in self.local:
                # The client may have kept it from a network of another width.
                local_tensors[name] = leading(tensor, self.initial[name].shape)
        whole = self.initial.updated(shared).updated(Tensors.of(local_tensors))
        return whole, Tensors.of(learner_state) if learner_state else None

    def split(
        self, whole: Tensors, learner_state: Tensors | None
    ) -> tuple[Tensors, Tensors | None]:
        """Divide a trained model between the server and its client.

        Args:
            whole: The model's tensors, local and frozen ones included.
            learner_state: Any further tensors that the learner wants to remember.

        Returns:
            The tensors to send, and the personal tensors that the client stores.
        """
        if not (self.local or self.frozen):
            return whole, learner_state
        personal = learner_state
        local_tensors = {KEPT + name: whole[name] for name in self.local if name in whole}
        if local_tensors:
            personal = Tensors.of({**(learner_state or {}), **local_tensors})
        return whole.only(self.sent_layout.order), personal
