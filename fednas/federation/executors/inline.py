"""Clients one after another, in this process."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fednas.federation.channel import Execute
from fednas.federation.executors.base import Executor, Workload


class Inline(Executor):
    @contextmanager
    def start(self, workload: Workload) -> Iterator[Execute]:
        # The run has already set this process's thread count.
        worker = workload.worker()
        yield lambda envelopes: (worker.perform(each.message) for each in envelopes)

    def reserves(self, device: torch.device) -> bool:
        return False
