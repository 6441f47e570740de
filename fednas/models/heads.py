"""Where a network's body ends and its classifier begins."""

from torch import nn

from fednas.errors import FedNASError


def head_of(network: nn.Module) -> nn.Module | None:
    """The module named `head`, or else the last linear one."""
    named = [each for name, each in network.named_modules() if name.rpartition(".")[2] == "head"]
    linear = [each for each in network.modules() if isinstance(each, nn.Linear)]
    return next(reversed(named or linear), None)


def last_linear(network: nn.Module) -> tuple[str, nn.Linear]:
    """The head's last linear layer, with its name."""
    head = head_of(network)
    inside = set() if head is None else set(head.modules())
    for name, each in reversed(list(network.named_modules())):
        if each in inside and isinstance(each, nn.Linear) and each.bias is not None:
            return name, each
    raise FedNASError(
        "closed_form_head and search=evolution need a network that ends in an nn.Linear with a "
        "bias. Use another model."
    )


def freeze_backbone(network: nn.Module) -> None:
    if (head := head_of(network)) is None:
        raise FedNASError("freeze_backbone needs a network with a linear head. Use another model.")
    trained = set(head.parameters())
    for weight in network.parameters():
        if weight not in trained:
            weight.requires_grad = False
