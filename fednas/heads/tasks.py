"""The tasks that the coordinator sends to sites in order to solve a closed-form linear head.

A task runs at the site. It gets the site's `Worker`, which holds the images, and `arrays`, the
payload that came with the task. `SiteHeads` holds the site's features and heads. A `Result` is a
small answer with arrays, or with an `Addend`: the site's term in a sum over sites.
"""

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
        """Compute the site's features and do the task. Answer `finite=False` if they overflow."""
        try:
            with one_numpy_thread():
                return self.work(SiteHeads.of(worker, self, self.head, arrays), arrays)
        except NotFinite:
            return self.answer(finite=False), {}

    def work(self, heads: SiteHeads, arrays: Arrays) -> Result:
        """Do the task on the site's features and heads. Each subclass implements this."""
        raise NotImplementedError


class PoolingWork(HeadWork):
    """A task whose answer also holds the batch norm statistics that the site has measured."""

    needs_masks: ClassVar[bool] = True

    norms: tuple[str, ...] = ()  # the names of the statistics that may be sent

    def measured_norms(self, heads: SiteHeads) -> dict[str, np.ndarray]:
        """Return the measured batch norm statistics that may be sent, by their names in a sum."""
        measured = heads.features.norms()
        return {NORMS + name: measured[name].astype(np.float64) for name in self.norms}


class SumFeatures(PoolingWork):
    """Asks for the sums of the training features, with the `CLASS_WEIGHTS` in its payload."""

    kind: Literal["sum_features"] = "sum_features"

    def work(self, heads: SiteHeads, arrays: Arrays) -> Result:
        """Sum the weighted training features, rotated first under secure aggregation."""
        class_weights = arrays[CLASS_WEIGHTS]
        rows, labels = heads.train
        images = int(np.count_nonzero(class_weights[labels]))
        if not self.masked_as and images < heads.features.worker.holdings.min_images_of(self.site):
            return Answer(withheld=True), {}
        _ = heads.val  # compute these features now, while the sites work side by side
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
        """Solve a head from this site's images alone, and scale it to its share of the mean."""
        train = heads.train
        shares = arrays[CLASS_SHARES]
        counted = shares[train.labels] > 0
        heads.train = Features(train.rows[counted], train.labels[counted])
        values = {MEAN_HEAD: heads.alone * shares} | self.measured_norms(heads)
        return Answer(), with_norms(values, int(counted.sum()))


class KeepHead(HeadWork):
    """Has a site that alone trains a network solve that network's first head, and keep it."""

    kind: Literal["keep_head"] = "keep_head"

    def work(self, heads: SiteHeads, arrays: Arrays) -> Result:
        """Solve the head, store it in the site's folder, and answer with a reference to it."""
        worker = heads.features.worker
        head = torch.from_numpy(heads.chosen())
        start = head_tensors(worker.learner(self).network, head[1:].T, head[0])
        start |= {name: torch.from_numpy(values) for name, values in heads.features.norms().items()}
        folder = worker.holdings.folder(self.site)
        return Answer(personal=folder.put(self.stage, self.round, Tensors.of(start))), {}


class ScoreHead(HeadWork):
    """Asks for a head's mean squared error and accuracy on validation images."""

    kind: Literal["score_head"] = "score_head"

    def work(self, heads: SiteHeads, arrays: Arrays) -> Result:
        """Return the common head's mean squared error and accuracy, as this site's addend."""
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
        """Return the site's table of validation losses, by head and scale, as its addend."""
        images = len(heads.val.labels)
        return Answer(), Addend.of(Tensors.of_arrays({LOSSES: heads.losses}), images, 1, 8 * images)


def with_norms(values: Mapping[str, np.ndarray], images: int) -> Addend:
    """Make a site's addend, in which batch norm statistics are weighted by its images.

    Args:
        values: Arrays by name. Those whose names start with `NORMS` are such statistics, and all
            others have the weight 1.
        images: The number of images behind them.
    """
    tensors = Tensors.of_arrays(values)
    return Addend.of(tensors, images, [images if name.startswith(NORMS) else 1 for name in tensors])
