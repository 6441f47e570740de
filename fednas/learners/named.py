"""Methods that are FedAvg with one setting, under their papers' names."""

from collections.abc import Iterator

from torch import nn

from fednas.errors import FedNASError
from fednas.learners import sharing
from fednas.learners.supervised import Learner
from fednas.learners.training import Training


class FedPer(Learner):
    """Each client keeps its head (Arivazhagan et al., 2019)."""

    only_personalized = True
    always_local = ("head",)

    def __init__(self, network: nn.Module, settings: Training) -> None:
        super().__init__(network, settings)
        if not sharing.head(network):
            raise FedNASError("baseline=fedper needs a linear head. Use another model.")


class FedBN(Learner):
    """Each client keeps its norms' parameters and statistics (Li et al., 2021)."""

    only_personalized = True
    always_local = ("norms",)

    def __init__(self, network: nn.Module, settings: Training) -> None:
        super().__init__(network, settings)
        if not sharing.norms(network):
            raise FedNASError(
                "baseline=fedbn keeps the norms, and this network has none. Use another model, "
                "such as model=small_cnn."
            )


class FedProx(Learner):
    """The gradient gains μ(w − wᵗ), where μ is the setting `proximal` (Li et al., 2020)."""

    @classmethod
    def objections(cls, settings: Training) -> Iterator[str]:
        if not settings.proximal:
            yield "proximal=0 makes it FedAvg. Raise proximal, or use baseline=fedavg"
