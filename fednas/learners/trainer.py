"""One quiet Lightning Trainer that serves client after client."""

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

from fednas.on_device import numbered

Epoch = Callable[[], Iterator[Any]]  # gives the batches of one pass


class _InPlace(SingleDeviceStrategy):
    """Leaves the module where it is. Moving it would cut the port's ties to its tensors."""

    def model_to_device(self) -> None:
        pass

    def teardown(self) -> None:
        pass


def serves_clients(trainer: Trainer) -> bool:
    """Whether it is a run's, and not the user's own."""
    return isinstance(trainer.strategy, _InPlace)


class _WarmCuda(CUDAAccelerator):
    """The stock one gives back the GPU's cached memory for each client, and renumbers the GPUs."""

    def setup(self, trainer: Trainer) -> None:
        pass


class _Epochs:
    """Not a list, which Lightning would take for several loaders."""

    def __init__(self, trainer: Trainer, epochs: Sequence[Epoch]) -> None:
        self.trainer, self.epochs = trainer, epochs

    def __iter__(self) -> Iterator[Any]:
        return self.epochs[self.trainer.current_epoch]()


class ClientTrainer:
    """A fresh Trainer for each client would cost three times as long, and pile up memory."""

    def __init__(self, device: torch.device) -> None:
        device = numbered(device)
        with _quiet():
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
        loop = self._trainer.fit_loop
        loop.epoch_progress.reset()  # a finished Trainer would do nothing
        loop.max_epochs = len(epochs)
        # Nothing of the last client's fit may show in this one's.
        loop.epoch_loop.batch_progress.reset()
        loop.epoch_loop.manual_optimization.optim_step_progress.reset()
        trainer: Any = self._trainer
        trainer.should_stop, trainer.callbacks = False, callbacks
        module.train()  # `fit` does not undo `eval`
        with _quiet():
            self._trainer.fit(module, _Epochs(self._trainer, epochs))


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence Lightning's banners and tips, which it would repeat for every client."""
    names = ["lightning.pytorch.utilities.rank_zero", "lightning.fabric.utilities.rank_zero"]
    names += ["lightning.pytorch.accelerators.cuda", "lightning.fabric.accelerators.cuda"]
    names += ["lightning.pytorch.trainer.connectors.signal_connector"]
    loggers = [logging.getLogger(name) for name in names]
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
