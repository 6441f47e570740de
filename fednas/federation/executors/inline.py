"""`executor=inline`: runs the simulated clients' tasks one after another, in this process."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fednas.federation.channel import Execute
from fednas.federation.executors.base import Executor, Workload


class Inline(Executor):
    """An executor without worker processes."""

    @contextmanager
    def start(self, workload: Workload) -> Iterator[Execute]:
        """Provide a function that takes tasks, carries them out here, and yields their answers.

        Args:
            workload: The sites' data and the device. The run has already set the thread count.
        """
        worker = workload.worker()
        yield lambda envelopes: (worker.perform(envelope.message) for envelope in envelopes)

    def reserves(self, device: torch.device) -> bool:
        """Tell whether `device` must be left to worker processes. It never must: there are none."""
        return False
