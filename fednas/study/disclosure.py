"""The list of all that a site sends to the coordinator, in the words that its operator is shown.

This is the only such list, for what is inside sums and outside them. A test holds it to the fields
and arrays of real messages. `settings` are a study's, by dotted keys such as "search.name".
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

Settings = Mapping[str, Any]

# By name, since a site imports no learner before its operator has agreed to the study.
SEND_FEATURE_MEANS = ("fednas.learners.fedproto.FedProto", "fednas.learners.feddbe.FedDbe")


class Disclosure(NamedTuple):
    """One kind of information that leaves a site."""

    text: str  # for the operator; it may have the placeholders {min_images} and {values}
    names: tuple[str, ...]  # of the JSON fields and arrays that carry it; arrays end in "[]"


PROFILE = Disclosure(
    "Its name, class names, and numbers of images by class and split; the images' size, channels "
    "and intensity scale, and which frame of a clip it reads; its --min-images; and its versions "
    "of FedNAS and PyTorch.",
    ("version", "torch", "classes", "shape", "decoding", "counts", "only_tests", "min_images"),
)
CHECKSUMS = Disclosure(
    "Checksums of its data, under a key that stays on this machine, and whether given weights or "
    "a given genotype have met its test images.",
    ("sha256", "tests_sha256", "origin", "leaks"),
)
FIGURES = Disclosure(
    "Figures of this site, each over {min_images} images or more, and withheld otherwise: its "
    "training loss, accuracies, AUROC, calibration error, the 95% intervals of its gain over "
    "training alone, and the confusion matrix's rows of classes that large. Also whatever the "
    "method logs or says of its model, such as its genotype.",
    ("loss", "logged", "val", "test", "unadapted_test", "alone_test", "gain", "description"),
)
BOOKKEEPING = Disclosure(
    "How much it computed, checksums of tensors that it keeps, and one word on a failure.",
    ("macs", "finite", "withheld", "personal", "found", "trouble"),
)
MEASUREMENTS = Disclosure(
    "The size of candidate networks, and their speed on this machine.", ("measured[]",)
)
LONE_SCORES = Disclosure(
    "Where no other site has the same budget or trains: its mean validation error of each "
    "candidate network, and its gain from tuning.",
    ("scores[]",),
)
MASKING = Disclosure(
    "Its public key and sealed secrets for other sites; which tensors it adds to a sum; and, to "
    "within a factor of 16, the size of any whose size the coordinator cannot foresee.",
    (
        *("public_key", "rotation_secrets", "nonce[]", "weights[]", "images[]", "exponents[]"),
        *("named[]", "sealed_seeds[]", "self_seeds[]", "pair_seeds[]"),
    ),
)
MASKED = Disclosure(
    "Under masks, so that it reads only totals over two sites or more and {min_images} images or "
    "more: {values}.",
    ("masked[]",),
)
PLAIN = Disclosure(
    "In the clear, if they cover {min_images} images or more: {values}. From these, a coordinator "
    "can tell whether an image was used here, and can recover single images' features and labels.",
    ("flat[]", "scores[]", "by_class[]", "covariance[]", "scale[]", "norms[]", "compressed[]"),
)


def solves_heads(settings: Settings) -> bool:
    """Tell whether the study solves classifier heads in closed form, from sums of features."""
    return bool(settings.get("closed_form_head")) or picks_networks(settings)


def picks_networks(settings: Settings) -> bool:
    """Tell whether the study searches by scoring whole networks, rather than by gradient."""
    return settings.get("search.name") in ("halving", "evolution")


def sends_feature_means(settings: Settings) -> bool:
    """Tell whether the study's method sends means of a site's features, as FedProto does."""
    return settings.get("baseline._target_") in SEND_FEATURE_MEANS


def disclosures(settings: Settings) -> list[Disclosure]:
    """List what the coordinator gets from a site in a study with those settings."""
    listed = [PROFILE, CHECKSUMS, FIGURES, BOOKKEEPING]
    if settings.get("search.name") == "halving":
        listed.append(MEASUREMENTS)
    if settings.get("secure_aggregation") is not True:
        return [*listed, PLAIN]
    if picks_networks(settings):
        listed.append(LONE_SCORES)
    return [*listed, MASKING, MASKED]


def coordinator_learns(settings: Settings, min_images: int) -> Iterator[str]:
    """Yield a sentence for each kind of information that the coordinator gets from a site.

    Args:
        settings: The study's settings.
        min_images: The fewest images that the site lets any figure or total cover.
    """
    is_secure = settings.get("secure_aggregation") is True
    values = "the tensors that it trains, except those that stay local"
    if sends_feature_means(settings):
        values += "; means of its images' features, by class or over all classes, not rotated"
    elif not str(settings.get("baseline._target_")).startswith("fednas."):
        values += "; any other tensors that the study's own code adds"
    if solves_heads(settings):
        if not is_secure:
            rotated = ""
        elif settings.get("privacy.repeatable"):
            rotated = ", under a rotation that the coordinator knows"
        else:
            rotated = ", rotated by a secret that only the sites share"
        values += f"; sums of its images' features{rotated}; BN statistics; validation errors"
    if is_secure:
        values += "; its recalls of classes too small for a figure"
    for disclosure in disclosures(settings):
        yield disclosure.text.format(min_images=min_images, values=values)


def other_sites_learn(settings: Settings) -> str:
    """Return a paragraph on what the other sites of the study learn."""
    text = (
        "The study's settings and class names, the number of sites and how many answered, their "
        "keyed checksums, and the common model with its test accuracy"
    )
    if solves_heads(settings):
        text += "; also all sites' validation losses and numbers of images by class, pooled"
    if sends_feature_means(settings):
        text += "; also the pooled means of features"
    return (
        f"{text}. With two sites, each can work out the other's part of that. If the sites' class "
        "names or images do not match, the study ends before it begins, and all hear who has what."
    )


def what_remains(settings: Settings) -> Iterator[str]:
    """Yield a sentence for each risk to privacy that remains under the study's protection."""
    yield "Any model says something about its images, and the more the fewer they are."
    if settings.get("secure_aggregation") is not True:
        return
    yield "A coordinator who also runs a site sees the others' total; with two sites, this site's."
    if solves_heads(settings):
        yield (
            "A coordinator who runs a site, or later gets the common head, can undo the rotation, "
            "and then tell from the pooled sums whether an image was used."
        )
    if sends_feature_means(settings):
        yield (
            "The coordinator reads the pooled means of features. A mean over few images says much "
            "about each of them. If only one other site has a class, that site can work out this "
            "site's mean of it."
        )
    if settings.get("privacy.name") == "dp":
        yield "If a private round samples this site alone, the coordinator sees its clipped update."
