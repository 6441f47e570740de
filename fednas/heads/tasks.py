"""What the coordinator asks of sites in order to solve a head."""

from collections.abc import Mapping
from typing import ClassVar, Literal

import numpy as np
import torch

from fednas.heads import personal, ridge, wire
from fednas.heads.at_site import HeadSpec, SiteHeads
from fednas.heads.features import NORMS, NotFinite
from fednas.heads.ridge import Features, FeatureSums
from fednas.models.heads import head_tensors
from fednas.on_device import one_numpy_thread
from fednas.site.addend import Addend
from fednas.site.messages import Answer, Arrays, Result, Work
from fednas.site.worker import Worker
from fednas.tensors import Tensors

CLASS_WEIGHTS, CLASS_SHARES = "class_weights", "class_shares"  # in a payload
ERRORS, LOSSES, MEAN_HEAD = "errors", "losses", "mean_head"  # in a total
WORST_ERROR = 4.0  # that one image's squared error counts as


class HeadWork(Work):
    """A task on a network's features. Its payload may hold a common head beside the weights."""

    head: HeadSpec

    def perform(self, worker: Worker, arrays: Arrays) -> Result:
        try:
            with one_numpy_thread():
                return self.work(SiteHeads.of(worker, self, self.head, arrays), arrays)
        except NotFinite:
            return self.answer(finite=False), {}

    def work(self, heads: SiteHeads, arrays: Arrays) -> Result:
        raise NotImplementedError


class PoolingWork(HeadWork):
    """Its answer also has the BN statistics that it has measured."""

    needs_masks: ClassVar[bool] = True

    norms: tuple[str, ...] = ()  # those that may travel

    def measured_norms(self, heads: SiteHeads) -> dict[str, np.ndarray]:
        measured = heads.features.norms()
        return {NORMS + name: measured[name].astype(np.float64) for name in self.norms}


class SumFeatures(PoolingWork):
    """Asks for the sums of the training features, with the `CLASS_WEIGHTS` in its payload."""

    kind: Literal["sum_features"] = "sum_features"

    def work(self, heads: SiteHeads, arrays: Arrays) -> Result:
        class_weights, (rows, labels) = arrays[CLASS_WEIGHTS], heads.train
        images = int(np.count_nonzero(class_weights[labels]))
        if not self.masked_as and images < heads.features.worker.holdings.min_images_of(self.site):
            return Answer(withheld=True), {}
        _ = heads.val  # now, while the sites work side by side
        if rotation := heads.rotation(rows.shape[1]):
            rows = rotation.rotate(rows)
        sums = FeatureSums.of(Features(rows, labels), class_weights)
        if not self.masked_as:
            return Answer(), wire.compact(sums) | self.measured_norms(heads)
        return Answer(), with_norms(wire.additive(sums) | self.measured_norms(heads), images)


class AverageHead(PoolingWork):
    """Asks for the site's own head, with each class's column scaled by `CLASS_SHARES`.

    Where a head goes on to be trained and averaged, the coordinator will read it. With the rotated
    form too, it could work out the rotation. So such a head starts from the sites' mean.
    """

    kind: Literal["average_head"] = "average_head"

    def work(self, heads: SiteHeads, arrays: Arrays) -> Result:
        train, shares = heads.train, arrays[CLASS_SHARES]
        counted = shares[train.labels] > 0
        heads.train = Features(train.rows[counted], train.labels[counted])
        values = {MEAN_HEAD: heads.alone * shares} | self.measured_norms(heads)
        return Answer(), with_norms(values, int(counted.sum()))


class KeepHead(HeadWork):
    """Has a site that alone trains a network solve that network's first head, and keep it."""

    kind: Literal["keep_head"] = "keep_head"

    def work(self, heads: SiteHeads, arrays: Arrays) -> Result:
        worker, head = heads.features.worker, torch.from_numpy(heads.chosen())
        start = head_tensors(worker.learner(self).network, head[1:].T, head[0])
        start |= {name: torch.from_numpy(x) for name, x in heads.features.norms().items()}
        folder = worker.holdings.folder(self.site)
        return Answer(personal=folder.put(self.stage, self.round, Tensors.of(start))), {}


class ScoreHead(HeadWork):
    """Asks for a head's mean squared error and accuracy on validation images."""

    kind: Literal["score_head"] = "score_head"

    def work(self, heads: SiteHeads, arrays: Arrays) -> Result:
        rows, labels = heads.val
        outputs = ridge.outputs(heads.common, rows)
        errors = np.square(outputs - ridge.one_hot(labels, outputs.shape[1])).sum(1)
        by_image = np.column_stack([errors.clip(0, WORST_ERROR), outputs.argmax(1) == labels])
        means = personal.measure_weights(labels, self.head.balanced) @ by_image / len(labels)
        return Answer(), Addend.of(Tensors.of_arrays({ERRORS: means}), len(labels), 1, WORST_ERROR)


class SumLosses(HeadWork):
    """Asks for the validation losses by which sites choose their heads and scales."""

    needs_masks: ClassVar[bool] = True

    kind: Literal["sum_losses"] = "sum_losses"

    def work(self, heads: SiteHeads, arrays: Arrays) -> Result:
        images = len(heads.val.labels)
        return Answer(), Addend.of(Tensors.of_arrays({LOSSES: heads.losses}), images, 1, 8 * images)


def with_norms(values: Mapping[str, np.ndarray], images: int) -> Addend:
    """Make an addend in which BN's statistics are weighted by images, and all else is summed."""
    tensors = Tensors.of_arrays(values)
    return Addend.of(tensors, images, [images if name.startswith(NORMS) else 1 for name in tensors])
