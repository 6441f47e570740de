"""A learner's Lightning side: logging, stepping, and working under a Trainer of the user's own."""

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
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.network = network
        self._logged: dict[str, list[Any]] = defaultdict(list)

    @property
    def in_fit(self) -> bool:
        """A step may also be called directly, with no Trainer at work."""
        return self._trainer is not None and self._trainer.state.status == TrainerStatus.RUNNING

    @property
    def under_users_trainer(self) -> bool:
        return self.in_fit and not serves_clients(self.trainer)

    def backpropagate(self, loss: Tensor, inputs: list[nn.Parameter]) -> None:
        if self.in_fit:
            self.manual_backward(loss, inputs=inputs)
        else:
            loss.backward(inputs=inputs)

    def step_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Through Lightning's wrapper, which counts `global_step` and calls the callbacks."""
        wrappers: Any = self.optimizers() if self.in_fit else []
        wrappers = wrappers if isinstance(wrappers, list) else [wrappers]
        next((each for each in wrappers if each.optimizer is optimizer), optimizer).step()

    def log(self, name: str, value: Any, *arguments: Any, **options: Any) -> None:
        """In a run, a client reports each name's mean over its round."""
        if not self.under_users_trainer:
            self._logged[name].append(value.detach() if isinstance(value, Tensor) else value)
        # Lightning's own account costs time, and in a run only callbacks could read it.
        if self.under_users_trainer or (self.in_fit and getattr(self.trainer, "callbacks", None)):
            if serves_clients(self.trainer):  # it cannot tell the size of our batches
                options["batch_size"] = options.get("batch_size") or 1
                value = value.compute() if isinstance(value, Metric) else value
            super().log(name, value, *arguments, **options)

    def take_logged(self) -> dict[str, float]:
        """What was logged since the last call, less what is not finite."""
        logged, self._logged = self._logged, defaultdict(list)
        means = {}
        for name, values in logged.items():
            if isinstance(metric := values[-1], Metric):
                means[name] = float(metric.compute())
            else:
                means[name] = float(sum(values)) / len(values)
        for values in logged.values():
            if isinstance(values[-1], Metric):
                values[-1].reset()
        return {name: mean for name, mean in means.items() if math.isfinite(mean)}

    def transfer_batch_to_device(self, batch: Any, device: torch.device, _: int) -> Any:
        if self.under_users_trainer:
            return super().transfer_batch_to_device(batch, device, _)
        return batch  # the feed made it there

    def forward(self, images: Tensor) -> Any:
        return self.network(images)

    def validation_step(self, batch: Any, *_: Any) -> None:
        self._score("val", batch)

    def test_step(self, batch: Any, *_: Any) -> None:
        self._score("test", batch)

    def predict_step(self, batch: Any, *_: Any) -> Tensor:
        """The logits of images, or of (images, labels)."""
        with without_tf32():
            return self(batch if isinstance(batch, Tensor) else batch[0])

    def _score(self, split: str, batch: Any) -> None:
        logits, labels = self.predict_step(batch), batch[1]
        loss, hits = F.cross_entropy(logits, labels), logits.argmax(1) == labels
        scores = {f"{split}_loss": loss, f"{split}_accuracy": hits.float().mean()}
        self.log_dict(scores, batch_size=len(labels))
