"""FedPer, FedBN and FedProx, which are FedAvg's client with one setting changed.

`always_local` names the tensors that stay with each client, and are never averaged.
"""

from collections.abc import Iterator

from torch import nn

from fednas.errors import FedNASError
from fednas.learners import sharing
from fednas.learners.supervised import Learner
from fednas.learners.training import Training


class FedPer(Learner):
    """FedAvg, where each client keeps its own last linear layer (Arivazhagan et al., 2019)."""

    only_personalized = True
    always_local = ("head",)

    def __init__(self, network: nn.Module, settings: Training) -> None:
        """Set up the client, and refuse a network that has no linear head to keep."""
        super().__init__(network, settings)
        if not sharing.head(network):
            raise FedNASError("baseline=fedper needs a linear head. Use another model.")


class FedBN(Learner):
    """FedAvg, where each client keeps its own normalisation layers (Li et al., 2021)."""

    only_personalized = True
    always_local = ("norms",)

    def __init__(self, network: nn.Module, settings: Training) -> None:
        """Set up the client, and refuse a network that has no normalisation layers to keep."""
        super().__init__(network, settings)
        if not sharing.norms(network):
            raise FedNASError(
                "baseline=fedbn keeps each client's normalisation layers, and this network has "
                "none. Use another model, such as model=small_cnn."
            )


class FedProx(Learner):
    """FedAvg, where the gradient gains μ(w − wᵗ) (Li et al., 2020).

    wᵗ is the global model at the round's start, and μ is the setting `proximal`, which the base
    class applies.
    """

    @classmethod
    def objections(cls, settings: Training) -> Iterator[str]:
        """Yield an error message if μ is 0, since the method would then be plain FedAvg."""
        if not settings.proximal:
            yield "proximal=0 makes it FedAvg. Raise proximal, or use baseline=fedavg"
