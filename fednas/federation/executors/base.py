"""What an executor is given, and what it must provide."""

from abc import abstractmethod
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch

from fednas.federation.tasks import Execute
from fednas.options import Component, Count


@dataclass(frozen=True)
class Workload:
    device: torch.device
    threads: int  # for each client
    tasks_per_round: int


class Executor(Component):
    """Its fields are the `executor.*` keys."""

    workers: Count | None = None

    @abstractmethod
    def start(self, workload: Workload) -> AbstractContextManager[Execute]:
        """Workers live until the context ends, however it ends."""
