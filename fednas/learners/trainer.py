"""One quiet Lightning Trainer, which a worker process reuses for client after client."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import SingleDeviceStrategy

from fednas.on_device import with_gpu_index

Epoch = Callable[[], Iterator[Any]]  # a function that gives the batches of one epoch
NOISY_LOGGERS = (
    "lightning.pytorch.utilities.rank_zero",
    "lightning.fabric.utilities.rank_zero",
    "lightning.pytorch.accelerators.cuda",
    "lightning.fabric.accelerators.cuda",
    "lightning.pytorch.trainer.connectors.signal_connector",
)


class _InPlace(SingleDeviceStrategy):
    """A strategy that never moves the module between devices.

    A learner loads and copies its tensors through references that such a move would break.
    """

    def model_to_device(self) -> None:
        """Do nothing, since the module is on its device already."""

    def teardown(self) -> None:
        """Do nothing, where Lightning would move the module to the CPU after a fit."""


def serves_clients(trainer: Trainer) -> bool:
    """Tell whether a Lightning Trainer belongs to a `ClientTrainer`, and is not a user's own."""
    return isinstance(trainer.strategy, _InPlace)


class _WarmCuda(CUDAAccelerator):
    """A CUDA accelerator that keeps the GPU's cached memory from one fit to the next."""

    def setup(self, trainer: Trainer) -> None:
        """Do nothing, where Lightning would empty that cache and renumber the GPUs."""


class _Epochs:
    """A data loader that gives other batches in each epoch.

    It is not a list, because Lightning would take a list for several loaders.
    """

    def __init__(self, trainer: Trainer, epochs: Sequence[Epoch]) -> None:
        """Hold a source of batches for each epoch, and the trainer that says which epoch it is."""
        self.trainer = trainer
        self.epochs = epochs

    def __iter__(self) -> Iterator[Any]:
        """Iterate over the batches of the trainer's current epoch."""
        return self.epochs[self.trainer.current_epoch]()


class ClientTrainer:
    """A Lightning Trainer that is reset for each client's fit.

    A new Trainer for each client would take three times as long, and pile up memory.
    """

    def __init__(self, device: torch.device) -> None:
        """Make a Trainer on the device, with no logger, checkpoints, progress bar or validation."""
        device = with_gpu_index(device)
        with _silence_lightning():
            self._trainer = Trainer(
                accelerator=_WarmCuda() if device.type == "cuda" else device.type,
                strategy=_InPlace(device),
                devices=[device.index] if device.type == "cuda" else 1,
                # Under SLURM, Lightning would otherwise take a client for one rank of the job.
                plugins=[LightningEnvironment()],
                max_epochs=1,
                # Not `barebones`, which would also turn off `self.log`.
                logger=False,
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
                num_sanity_val_steps=0,
                limit_val_batches=0,
            )
        # With no checkpoint to free, this would only empty the GPU's cache for each client.
        self._trainer._checkpoint_connector.resume_end = lambda: None  # type: ignore[method-assign]

    def fit(
        self, module: LightningModule, epochs: Sequence[Epoch], callbacks: list[Callback]
    ) -> None:
        """Reset the Trainer, and train the module.

        Args:
            epochs: For each epoch, a function that gives its batches.
            callbacks: The callbacks of this fit. They replace those of the last one.
        """
        loop = self._trainer.fit_loop
        loop.epoch_progress.reset()  # a finished Trainer would do nothing
        loop.max_epochs = len(epochs)
        # Nothing of the last client's fit may show in this one's.
        loop.epoch_loop.batch_progress.reset()
        loop.epoch_loop.manual_optimization.optim_step_progress.reset()
        trainer: Any = self._trainer
        trainer.should_stop = False
        trainer.callbacks = callbacks
        module.train()  # `fit` does not undo `eval`
        with _silence_lightning():
            self._trainer.fit(module, _Epochs(self._trainer, epochs))


@contextmanager
def _silence_lightning() -> Iterator[None]:
    """Silence Lightning's banners, tips and warnings, which it would repeat for every client."""
    loggers = [logging.getLogger(name) for name in NOISY_LOGGERS]
    were_disabled = [logger.disabled for logger in loggers]
    for logger in loggers:
        logger.disabled = True
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"lightning\.")
            yield
    finally:
        for logger, disabled in zip(loggers, were_disabled, strict=True):
            logger.disabled = disabled
