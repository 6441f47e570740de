"""The Lightning side of every learner: logging, backward passes, optimizer steps and scoring.

A learner is the LightningModule that trains one federated client. It works in three situations:
in a federated run, under our own Trainer that serves client after client; under a Trainer that the
user has made, with ordinary data loaders; and with its steps called directly, under no Trainer.
"""

import math
from collections import defaultdict
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.trainer.states import TrainerStatus
from torch import Tensor, nn
from torch.nn import functional as F
from torchmetrics import Metric

from fednas.learners.trainer import serves_clients
from fednas.on_device import without_tf32


class ClassifierModule(LightningModule):
    """A LightningModule with manual optimization, around a network that classifies images."""

    def __init__(self, network: nn.Module) -> None:
        """Wrap `network`, which maps a batch of images to logits."""
        super().__init__()
        self.automatic_optimization = False
        self.network = network
        self._logged: dict[str, list[Any]] = defaultdict(list)

    @property
    def in_fit(self) -> bool:
        """Whether any Trainer is running this module. It is false if a step is called directly."""
        return self._trainer is not None and self._trainer.state.status == TrainerStatus.RUNNING

    @property
    def under_users_trainer(self) -> bool:
        """Whether a Trainer of the user's own is running this module, and not a federated run's."""
        return self.in_fit and not serves_clients(self.trainer)

    def backpropagate(self, loss: Tensor, inputs: list[nn.Parameter]) -> None:
        """Add the loss's gradient to the `.grad` of the parameters `inputs`, and of no others."""
        if self.in_fit:
            self.manual_backward(loss, inputs=inputs)
        else:
            loss.backward(inputs=inputs)

    def step_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Take the optimizer's step, through Lightning's wrapper of it if there is one.

        That wrapper counts `global_step` and calls the callbacks.
        """
        wrappers: Any = self.optimizers() if self.in_fit else []
        if not isinstance(wrappers, list):
            wrappers = [wrappers]
        for wrapper in wrappers:
            if wrapper.optimizer is optimizer:
                wrapper.step()
                return
        optimizer.step()

    def log(self, name: str, value: Any, *arguments: Any, **options: Any) -> None:
        """Log a number, tensor or `Metric`, with the arguments of `LightningModule.log`.

        In a federated run the values are collected here, and a client reports each name's mean
        over its round.
        """
        if self.under_users_trainer:
            super().log(name, value, *arguments, **options)
            return
        self._logged[name].append(value.detach() if isinstance(value, Tensor) else value)
        # Lightning's own logging costs time, and in a run only callbacks could read it.
        if self.in_fit and getattr(self.trainer, "callbacks", None):
            options["batch_size"] = options.get("batch_size") or 1  # it cannot infer that of ours
            value = value.compute() if isinstance(value, Metric) else value
            super().log(name, value, *arguments, **options)

    def take_logged(self) -> dict[str, float]:
        """Return the mean of each name that was logged since the last call, and start afresh.

        A mean that is not finite is left out.
        """
        logged = self._logged
        self._logged = defaultdict(list)
        means = {}
        for name, values in logged.items():
            if isinstance(values[-1], Metric):
                means[name] = float(values[-1].compute())
            else:
                means[name] = float(sum(values)) / len(values)
        for values in logged.values():  # only now, as one metric may be logged under two names
            if isinstance(values[-1], Metric):
                values[-1].reset()
        return {name: mean for name, mean in means.items() if math.isfinite(mean)}

    def transfer_batch_to_device(self, batch: Any, device: torch.device, loader_index: int) -> Any:
        """Move a batch from the user's loader to the device. A run's batches are there already."""
        if self.under_users_trainer:
            return super().transfer_batch_to_device(batch, device, loader_index)
        return batch

    def forward(self, images: Tensor) -> Any:
        """Return the network's output for images × channels × height × width."""
        return self.network(images)

    def validation_step(self, batch: Any, *_: Any) -> None:
        """Log `val_loss` and `val_accuracy` of a batch of (images, labels)."""
        self._log_scores("val", batch)

    def test_step(self, batch: Any, *_: Any) -> None:
        """Log `test_loss` and `test_accuracy` of a batch of (images, labels)."""
        self._log_scores("test", batch)

    def predict_step(self, batch: Any, *_: Any) -> Tensor:
        """Return the logits of a batch, which is a tensor of images or (images, labels)."""
        with without_tf32():
            return self(batch if isinstance(batch, Tensor) else batch[0])

    def _log_scores(self, split: str, batch: Any) -> None:
        """Log the loss and accuracy of (images, labels), under names that begin with `split`."""
        logits = self.predict_step(batch)
        labels = batch[1]
        scores = {
            f"{split}_loss": F.cross_entropy(logits, labels),
            f"{split}_accuracy": (logits.argmax(1) == labels).float().mean(),
        }
        self.log_dict(scores, batch_size=len(labels))
