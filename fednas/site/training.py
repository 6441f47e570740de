"""The task that trains: one round of a learner (a method's LightningModule) at one site.

The site receives the global tensors, trains, stores its personal tensors, and answers with the
rest. A `Job` has the learner, the site's images and folder, and the tensors that it received. A
`Layout` gives the names and shapes of tensors in a flat vector. An increment is a tensor that is
summed over sites, where the others are averaged. w are a network's weights, and α its architecture.
"""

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

EXPECTED_COUNT = 2.0**20  # a usual bound on an integer buffer's change, such as BN's count


class Clipping(Options):
    """The bound on the norm of one site's update, under differential privacy."""

    norm: Positive  # S, the largest L2 norm of the whole update
    alpha_share: Positive  # S_α / S, where S_α is the largest norm of α's part

    def clipped_change(self, received: Tensors, trained: Tensors) -> Tensors:
        """Return `trained` minus `received`, in float64, scaled down where it exceeds the bound."""
        change = received.updated(trained).flat - received.flat.double()
        for positions, bound in self._bounds(received.layout):
            part = change[positions]
            change[positions] = part * (bound / max(bound, part.norm().item()))
        return Tensors(received.layout, change)

    def _bounds(self, layout: Layout) -> list[tuple[Tensor | slice, float]]:
        """List the parts of the flat vector that are clipped apart, as (positions, largest norm).

        α and w each have their own bound, since α's tiny update would vanish under a common one.
        """
        alpha = set(filter(is_architecture, layout.names))
        if not alpha:
            return [(slice(None), self.norm)]
        weights = set(layout.names) - alpha
        return [
            (layout.positions(alpha), self.norm * self.alpha_share),
            (layout.positions(weights), self.norm * math.sqrt(1 - self.alpha_share**2)),
        ]


class Update(Answer):
    """The header of a site's answer to `Train`. The payload has the trained tensors."""

    loss: float | None = None
    logged: dict[str, float] = {}  # noqa: RUF012  # the learner's `self.log`


class Train(Work):
    """A task that asks a site to train for one round, from the global tensors in its payload."""

    answer = Update
    needs_masks: ClassVar[bool] = True

    kind: Literal["train"] = "train"
    selected: Reference | None = (
        None  # the best round's personal tensors, which must not be deleted
    )
    clipping: Clipping | None = None  # under differential privacy with masks
    # A private round hides who was sampled, so the others add masked zeros.
    sampled: bool = True

    def perform(self, worker: "Worker", arrays: Arrays) -> Result:
        """Train for one round from the global tensors in `arrays`, and store the personal ones.

        Returns:
            The answer's header, and the trained tensors, or their changes for a masked sum. What
            is not finite, or would describe too few images, is left out.
        """
        job = self.job(worker, arrays)
        min_images = worker.holdings.min_images_of(self.site)
        if not self.sampled:
            return Update(), self._masked_addend(job, job.received)
        learner = job.learner
        learner.take_logged()  # discards what an earlier task has logged
        batch_size = self.blueprint.training.batch_size
        with worker.counting_macs(self) as count_macs, tuning_cudnn(learner.network, batch_size):
            model, learner_state, loss = _train_checked(learner, job.visit)
        sent, personal = learner.sharing.split(model, learner_state)
        is_personal_finite = not personal or personal.is_finite()
        if not (np.isfinite(loss) and sent.is_finite() and is_personal_finite):
            return Update(macs=count_macs(), finite=False), {}

        update = Update(macs=count_macs(), personal=self._store_personal(job, personal))
        has_enough_images = len(job.client.train) >= min_images
        if has_enough_images:
            update = update.model_copy(update={"loss": loss, "logged": learner.take_logged()})
        if self.masked_as:
            return update, self._masked_addend(job, sent)
        if not has_enough_images:
            return update.model_copy(update={"withheld": True}), {}
        images = images_by_tensor(learner, sent.layout, self._class_counts(job))
        covered = {name for name, count in zip(sent, images, strict=True) if count >= min_images}
        return update, _compress(learner, sent.only(covered), job.received)

    def job(self, worker: "Worker", arrays: Arrays) -> "Job":
        """Put together the model that training starts from, given the task's payload."""
        return worker.prepare_job(self, arrays)

    def _class_counts(self, job: "Job") -> np.ndarray:
        """Count the site's training images of each class."""
        return np.bincount(job.client.train.labels, minlength=self.blueprint.spec.classes)

    def _store_personal(self, job: "Job", personal: Tensors | None) -> str | None:
        """Store the new personal tensors in the site's folder, and delete outdated ones.

        Returns:
            The reference by which a later task names them, or None if nothing was stored.
        """
        if not personal or self.max_images:  # a search's trial stores nothing
            return None
        if job.kept and job.kept.layout != personal.layout:  # it kept those of another network
            earlier = job.kept.only({name for name in job.kept if name.startswith(KEPT)})
            personal = Tensors.union([personal, earlier])
        job.folder.drop_personal(self.stage, self.round, {self.personal, self.selected})
        return job.folder.put(self.stage, self.round, personal)

    def _masked_addend(self, job: "Job", sent: Tensors) -> Addend:
        """Turn the trained tensors in `sent` into this site's contribution to a masked sum.

        It holds their changes from the global tensors. Those are small, and so become integers
        with little loss. Under differential privacy they are clipped, and not weighted.
        """
        received = job.received
        if self.clipping:
            change = self.clipping.clipped_change(received, sent)
            return Addend.of(change, len(job.client.train), expected=self.clipping.norm)
        layout = received.layout
        values = received.updated(sent).flat.clone()
        averaged = {name for name in layout.names if not job.learner.is_increment(name)}
        if len(averaged) == len(layout.names):
            values -= received.flat
        else:  # increments are changes already
            positions = layout.positions(averaged)
            values[positions] -= received.flat[positions]
        is_sent = np.array([name in sent for name in layout.names], bool)
        is_float = np.array([dtype.is_floating_point for dtype in layout.dtypes], bool)
        expected = np.where(is_float, 2 * received.largest().clip(1), EXPECTED_COUNT)
        images = images_by_tensor(job.learner, layout, self._class_counts(job))
        weights = np.where(is_sent, update_weights(job.learner, layout, images), 0)
        return Addend.of(Tensors(layout, values), images, weights, expected)


def images_by_tensor(learner: Learner, layout: Layout, class_counts: np.ndarray) -> np.ndarray:
    """Count the training images that each tensor of a site's update describes.

    The coordinator knows the class counts too, so it can work this out for itself.

    Args:
        learner: Its hook `images_behind` may give a tensor fewer than all images.
        layout: The update's tensors.
        class_counts: The site's training images of each class.
    """
    if type(learner).images_behind is Learner.images_behind:  # a supernet has thousands of tensors
        return np.full(len(layout.names), class_counts.sum())
    images = [learner.images_behind(name, class_counts.copy()) for name in layout.names]
    for count in images:
        if not (isinstance(count, int | np.integer) and 0 <= count <= class_counts.sum()):
            wanted = "a whole number from 0 to the client's training images"
            raise hooks.wrong_result_error(learner.images_behind, wanted, count)
    return np.array(images, int)


def update_weights(learner: Learner, layout: Layout, images: np.ndarray) -> np.ndarray:
    """Return each tensor's weight in the sum: its number of images, or 1 for an increment.

    Args:
        learner: Says which tensors are increments.
        layout: The update's tensors.
        images: The training images that each tensor describes. With none, its weight is 0.
    """
    is_increment = np.array([learner.is_increment(name) for name in layout.names], bool)
    return np.where(is_increment, np.minimum(images, 1), images).astype(float)


def _train_checked(learner: Learner, visit: Visit) -> Outcome:
    """Call the learner's `train_round` hook, and check the form of what it returns.

    Args:
        learner: The learner to train.
        visit: The round's number, its starting tensors, and the site's training batches.
    """
    hook = learner.train_round
    result = hook(visit)
    if not (isinstance(result, tuple) and len(result) == 3 and hasattr(result[2], "__float__")):
        raise hooks.wrong_result_error(
            hook, "Outcome(shared, personal, loss), with a number as loss", result
        )
    shared, personal, loss = result
    personal = None if personal is None else hooks.as_tensors(hook, personal)
    return Outcome(hooks.as_tensors(hook, shared, visit.shared.layout), personal, float(loss))


def _compress(learner: Learner, sent: Tensors, received: Tensors) -> Arrays:
    """Turn an update into the arrays to send, through the learner's `compress` hook.

    Args:
        learner: The learner that has trained.
        sent: The trained tensors that leave the site.
        received: The global tensors that the round began with.
    """
    compressed = learner.compress(sent, received)
    if compressed is sent:
        return messages.as_arrays(sent, received.layout)
    named = hooks.check_named_tensors(learner.compress, compressed)
    on_cpu: dict[str, torch.Tensor] = {name: named[name].detach().cpu() for name in named}
    # A faulty `decompress` shows here with its cause. The server could only leave every client out.
    hooks.as_tensors(learner.decompress, learner.decompress(on_cpu, received), received.layout)
    try:
        return {name: tensor.numpy() for name, tensor in on_cpu.items()}
    except TypeError as error:
        wanted = "dense tensors of a type that NumPy has, such as float16"
        raise hooks.wrong_result_error(learner.compress, wanted, on_cpu) from error
