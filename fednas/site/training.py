"""The task that trains: one round of a learner at one site."""

import math
from typing import TYPE_CHECKING, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from fednas.learners import hooks
from fednas.learners.sharing import KEPT
from fednas.learners.supervised import Learner, Outcome, Visit
from fednas.models.architecture import is_architecture
from fednas.options import Options, Positive
from fednas.site import messages
from fednas.site.addend import Addend
from fednas.site.gpu_use import tuning_cudnn
from fednas.site.messages import Answer, Arrays, Reference, Result, Work
from fednas.tensors import Layout, Tensors

if TYPE_CHECKING:
    from fednas.site.worker import Job, Worker

EXPECTED_COUNT = 2.0**20  # the change of an integer buffer, such as BN's count of batches


class Clipping(Options):
    """The bound on one site's update under differential privacy."""

    norm: Positive  # S
    alpha_share: Positive  # S_α / S

    def clipped_change(self, received: Tensors, trained: Tensors) -> Tensors:
        """Give the change from `received`, in float64, shortened to the bound where needed."""
        change = received.updated(trained).flat - received.flat.double()
        for positions, bound in self._bounds(received.layout):
            part = change[positions]
            change[positions] = part * (bound / max(bound, part.norm().item()))
        return Tensors(received.layout, change)

    def _bounds(self, layout: Layout) -> list[tuple[Tensor | slice, float]]:
        """Where w and α lie, each with its bound. Under one norm, α's tiny update would vanish."""
        alpha = set(filter(is_architecture, layout.names))
        if not alpha:
            return [(slice(None), self.norm)]
        weights = set(layout.names) - alpha
        return [
            (layout.positions(alpha), self.norm * self.alpha_share),
            (layout.positions(weights), self.norm * math.sqrt(1 - self.alpha_share**2)),
        ]


class Update(Answer):
    """Its payload is the trained tensors."""

    loss: float | None = None
    logged: dict[str, float] = {}  # noqa: RUF012  # the learner's `self.log`


class Train(Work):
    answer = Update
    needs_masks: ClassVar[bool] = True

    kind: Literal["train"] = "train"
    selected: Reference | None = None  # older personal tensors that are still needed
    clipping: Clipping | None = None
    # A private round hides who was sampled, so the others add masked zeros.
    sampled: bool = True

    def perform(self, worker: "Worker", arrays: Arrays) -> Result:
        job = self.job(worker, arrays)
        min_images = worker.holdings.min_images_of(self.site)
        if not self.sampled:
            return Update(), self._masked_addend(job, job.received)
        learner = job.learner
        learner.take_logged()  # whatever an adaptation has left
        batch_size = self.blueprint.training.batch_size
        with worker.counting(self) as macs, tuning_cudnn(learner.network, batch_size):
            whole, learners_own, loss = _outcome(learner, job.visit)
        sent, personal = learner.sharing.split(whole, learners_own)
        if not (np.isfinite(loss) and sent.is_finite() and (not personal or personal.is_finite())):
            return Update(macs=macs(), finite=False), {}

        update = Update(macs=macs(), personal=self._keep(job, personal))
        has_enough = len(job.client.train) >= min_images
        if has_enough:
            update = update.model_copy(update={"loss": loss, "logged": learner.take_logged()})
        if self.masked_as:
            return update, self._masked_addend(job, sent)
        if not has_enough:
            return update.model_copy(update={"withheld": True}), {}
        images = images_by_tensor(learner, sent.layout, self._class_counts(job))
        covered = {name for name, count in zip(sent, images, strict=True) if count >= min_images}
        return update, _compressed(learner, sent.only(covered), job.received)

    def job(self, worker: "Worker", arrays: Arrays) -> "Job":
        """Put together the model that training starts from."""
        return worker.visit(self, arrays)

    def _class_counts(self, job: "Job") -> np.ndarray:
        return np.bincount(job.client.train.labels, minlength=self.blueprint.spec.classes)

    def _keep(self, job: "Job", personal: Tensors | None) -> str | None:
        if not personal or self.max_images:
            return None
        if job.kept and job.kept.layout != personal.layout:  # it kept those of another network
            earlier = job.kept.only({name for name in job.kept if name.startswith(KEPT)})
            personal = Tensors.union([personal, earlier])
        job.folder.drop_personal(self.stage, self.round, {self.personal, self.selected})
        return job.folder.put(self.stage, self.round, personal)

    def _masked_addend(self, job: "Job", sent: Tensors) -> Addend:
        """Changes from the global tensors are small, and so become integers with little loss."""
        received = job.received
        if self.clipping:
            change = self.clipping.clipped_change(received, sent)
            return Addend.of(change, len(job.client.train), expected=self.clipping.norm)
        layout = received.layout
        values = received.updated(sent).flat.clone()
        weighted = {name for name in layout.names if not job.learner.is_increment(name)}
        if len(weighted) == len(layout.names):
            values -= received.flat
        else:  # increments are changes already
            positions = layout.positions(weighted)
            values[positions] -= received.flat[positions]
        is_sent = np.array([name in sent for name in layout.names], bool)
        is_float = np.array([dtype.is_floating_point for dtype in layout.dtypes], bool)
        expected = np.where(is_float, 2 * received.largest().clip(1), EXPECTED_COUNT)
        images = images_by_tensor(job.learner, layout, self._class_counts(job))
        weights = np.where(is_sent, update_weights(job.learner, layout, images), 0)
        return Addend.of(Tensors(layout, values), images, weights, expected)


def images_by_tensor(learner: Learner, layout: Layout, class_counts: np.ndarray) -> np.ndarray:
    """Count the images behind each tensor of an update, from the site's training images by class.

    The coordinator knows those counts too, so nothing more has to travel.
    """
    if type(learner).images_behind is Learner.images_behind:  # a supernet has thousands of tensors
        return np.full(len(layout.names), class_counts.sum())
    images = [learner.images_behind(name, class_counts.copy()) for name in layout.names]
    for count in images:
        if not (isinstance(count, int | np.integer) and 0 <= count <= class_counts.sum()):
            wanted = "a whole number from 0 to the client's training images"
            raise hooks.mistake(learner.images_behind, wanted, count)
    return np.array(images, int)


def update_weights(learner: Learner, layout: Layout, images: np.ndarray) -> np.ndarray:
    """Give each tensor of an update its weight: the images behind it, or 1 for an increment."""
    is_increment = np.array([learner.is_increment(name) for name in layout.names], bool)
    return np.where(is_increment, np.minimum(images, 1), images).astype(float)


def _outcome(learner: Learner, visit: Visit) -> Outcome:
    hook, result = learner.train_round, learner.train_round(visit)
    if not (isinstance(result, tuple) and len(result) == 3 and hasattr(result[2], "__float__")):
        raise hooks.mistake(hook, "Outcome(shared, personal, loss), with a number as loss", result)
    shared, personal, loss = result
    personal = None if personal is None else hooks.tensors(hook, personal)
    return Outcome(hooks.tensors(hook, shared, visit.shared.layout), personal, float(loss))


def _compressed(learner: Learner, sent: Tensors, received: Tensors) -> Arrays:
    form = learner.compress(sent, received)
    if form is sent:
        return messages.as_arrays(sent, received.layout)
    named = hooks.named(learner.compress, form)
    on_cpu: dict[str, torch.Tensor] = {name: named[name].detach().cpu() for name in named}
    # Tried here, as the server could only leave every client out.
    hooks.tensors(learner.decompress, learner.decompress(on_cpu, received), received.layout)
    try:
        return {name: tensor.numpy() for name, tensor in on_cpu.items()}
    except TypeError as error:
        wanted = "dense tensors of a type that NumPy has, such as float16"
        raise hooks.mistake(learner.compress, wanted, on_cpu) from error
