"""Fits a site's own linear head, and the scale that turns its outputs into calibrated logits.

A head is a matrix of (1 + width) × classes, with the biases first. The common head is solved from
all sites' images. Validation images choose the head and its scale. A site has few of them, so the
pooled losses of all sites count too.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy.special import softmax

from fednas.heads import ridge
from fednas.heads.ridge import Features, PrincipalAxes
from fednas.learners.supervised import class_weights
from fednas.options import CountOrZero, NonNegative, Options

# How strongly a site's head is pulled towards the common one, in images' worth of evidence.
PULLS = (30.0, 10.0, 3.0, 1.0, 0.3, 0.1, 0.03)
SCALES = 2 ** np.arange(0, 11.1, 0.25)  # inverse temperatures
UNFITTED_SCALE = 8.0  # where there is no validation image at all
# The pooled losses count as at most this many of a site's own validation images.
POOLED_IMAGES = 100
FEW_IMAGES = 3  # a class with this many images at a site gets half of its correction
# The layers of a table of losses: weighted by the measure that selects, unweighted, and the
# variance of the first layer's difference from the common head's.
BY_MEASURE, BY_IMAGE, VARIANCE = LAYERS = range(3)


class Validation(Options):
    """The number of validation images at all sites whose losses are pooled."""

    images: CountOrZero = 0
    effective_images: NonNegative = 0.0  # far fewer, where a rare class counts as much as others

    @classmethod
    def of(cls, images: int, train_counts: np.ndarray, balanced: bool) -> Self:
        """Describe validation images whose classes are mixed as the training images' are.

        Args:
            images: The number of validation images.
            train_counts: The training images, counted by class.
            balanced: Whether every class counts alike.
        """
        weights = measure_weights(np.repeat(np.arange(len(train_counts)), train_counts), balanced)
        efficiency = ridge.effective_images(weights) / len(weights) if len(weights) else 0
        return cls(images=images, effective_images=round(images * efficiency, 1))

    @property
    def caution(self) -> float:
        """The standard errors by which a site's own head must beat the common one.

        With few images, those errors are themselves unsure, and chance would often pick a head
        that has unlearnt a rare class.
        """
        return 0.5 + 30 / max(1, self.effective_images)


class Choice(NamedTuple):
    """The head that validation chose, and the factor that turns its outputs into logits."""

    head: int  # its place among the candidates
    scale: float


def measure_weights(labels: np.ndarray, balanced: bool) -> np.ndarray:
    """Return each image's weight in plain or `balanced` accuracy. The weights average 1."""
    if balanced and len(labels):
        return class_weights(np.bincount(labels))[labels]
    return np.ones(len(labels))


def fit_site_heads(train: Features, common: np.ndarray, balanced: bool) -> list[np.ndarray]:
    """Fit a site's own heads by ridge regression, pulled towards the common head.

    Args:
        train: The site's training features.
        common: The head solved from all sites' sums.
        balanced: Whether each of the site's classes counts alike.

    Returns:
        The common head, and then one head for each of `PULLS`.
    """
    images = len(train.labels)
    unchanged = [common] * (1 + len(PULLS))
    if not images:
        return unchanged
    shares = measure_weights(train.labels, balanced) / images
    mean = shares @ train.rows
    centred = train.rows - mean
    principal = PrincipalAxes.of_rows(centred, shares)
    if not ridge.varies(mean, principal):
        return unchanged

    residuals = _residuals(train, common, shares)
    targets = principal.axes.T @ (centred.T @ (residuals * shares[:, None]))
    heads = [common]
    effective_images = ridge.effective_images(shares)
    for pull in PULLS:
        penalty = pull * principal.variances.sum() / effective_images
        weight = principal.axes @ (targets / (principal.variances + penalty)[:, None])
        bias = shares @ residuals * effective_images / (effective_images + pull) - mean @ weight
        heads.append(common + np.vstack([bias, weight]))
    return heads


def _residuals(train: Features, common: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Return what the site's correction should add to the common head's outputs.

    Args:
        train: The site's training features and labels.
        common: The common head.
        shares: Each image's weight. They add up to 1.

    Returns:
        An array of images × classes.
    """
    classes = common.shape[1]
    outputs = ridge.outputs(common, train.rows) - 1 / classes
    targets = ridge.one_hot(train.labels, classes) - 1 / classes
    # A penalised head's outputs fall short for every class. Making up for that here would raise
    # the site's own classes alone, so the targets shrink to match.
    agreement = shares @ (outputs * targets).sum(1)
    spread = shares @ np.square(outputs).sum(1)
    if agreement > spread:
        targets *= spread / agreement
    residuals = targets - outputs
    # The correction moves outputs among the classes that the site has. One that it lacks, or
    # hardly has, keeps what the other sites taught.
    counts = np.bincount(train.labels, minlength=classes)
    evidence = counts / (counts + FEW_IMAGES)
    centre = residuals @ evidence / evidence.sum()
    return (residuals - centre[:, None]) * evidence


def brier_scores(logits: np.ndarray, labels: np.ndarray, doubt: float = 0.0) -> np.ndarray:
    """Return each image's squared distance between its probabilities and its one-hot label.

    Args:
        logits: An array whose last two dimensions are images × classes.
        labels: The images' class numbers.
        doubt: The label smoothing: the share of each label that is spread over all classes.
    """
    classes = logits.shape[-1]
    targets = (1 - doubt) * ridge.one_hot(labels, classes) + doubt / classes
    return np.square(softmax(logits, -1) - targets).sum(-1)


def loss_table(heads: list[np.ndarray], val: Features, balanced: bool, images: int) -> np.ndarray:
    """Sum the Brier scores over a site's validation images, for each head at each of `SCALES`.

    Args:
        heads: The candidate heads, the common one first.
        val: The site's validation features and labels.
        balanced: Whether every class counts alike in the first layer.
        images: The validation images of all sites whose tables will be added to this one.

    Returns:
        An array of `LAYERS` × heads × scales.
    """
    # As in Platt (1999): being right on n images supports a probability of about n / (n + 1).
    doubt = 1 / (images + 1)
    weights = measure_weights(val.labels, balanced)
    all_outputs = np.stack([ridge.outputs(head, val.rows) for head in heads])
    table = np.empty((len(LAYERS), len(heads), len(SCALES)))
    for step, scale in enumerate(SCALES):
        losses = brier_scores(scale * all_outputs, val.labels, doubt)  # heads × images
        table[BY_MEASURE, :, step] = losses @ weights
        table[BY_IMAGE, :, step] = losses.sum(1)
        table[VARIANCE, :, step] = np.square(losses - losses[0]) @ np.square(weights)
    return table


def choose(
    site_losses: np.ndarray | None, pooled_losses: np.ndarray | None, pooled: Validation
) -> Choice:
    """Choose a site's head by its class-weighted loss, and then its scale by its plain loss.

    Args:
        site_losses: This site's `loss_table`, or None where its own images have no say.
        pooled_losses: The sum of all sites' tables, or None without them.
        pooled: The validation images behind that sum.
    """
    tables = []
    if site_losses is not None:
        tables.append(site_losses)
    if pooled_losses is not None:
        share = min(1, POOLED_IMAGES / max(1, pooled.images))
        tables.append(pooled_losses * np.array([share, share, share**2])[:, None, None])
    if not any(table.any() for table in tables):
        return Choice(0, UNFITTED_SCALE)
    losses = np.sum(tables, 0)
    cautious = losses[BY_MEASURE] + pooled.caution * np.sqrt(losses[VARIANCE].clip(0))
    head = int(cautious.min(1).argmin())
    return Choice(head, float(SCALES[losses[BY_IMAGE, head].argmin()]))
