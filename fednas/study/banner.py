"""The text that `fednas join` prints before a site takes part in a study.

It describes the study in words, and lists what would leave the site. In this file, `settings` are
the study's settings as the coordinator sent them, by dotted keys such as "model.name".
"""

import textwrap
from collections.abc import Iterator

from fednas.console import printable
from fednas.study import disclosure
from fednas.study.disclosure import Settings

WIDTH = 100


def banner(settings: Settings, min_images: int) -> str:
    """Return the whole text, as headings with bulleted lists.

    Args:
        settings: They come from the coordinator, so a value may be missing or hold anything.
        min_images: The fewest images that the site lets any figure or total cover.
    """
    sections = {
        "The study": _describe_study(settings),
        "What the coordinator learns of this site": disclosure.coordinator_learns(
            settings, min_images
        ),
        "What other sites learn": [disclosure.other_sites_learn(settings)],
        "Risks that remain": disclosure.what_remains(settings),
    }
    lines = []
    for heading, items in sections.items():
        lines.append(f"{heading}:")
        lines += [_as_bullet(printable(item)) for item in items]
    return "\n".join([*lines, "No image and no file's name leaves this site.", ""])


def _describe_study(settings: Settings) -> Iterator[str]:
    """Yield sentences on the study's method, network, length, data and privacy."""
    is_personal = settings.get("mode.name") in ("personalized", "transfer")
    result = "a model for each site" if is_personal else "one model for all sites"
    yield f"It makes {result}, by the method {settings.get('baseline.name')}."
    yield _describe_network(settings)
    yield _describe_rounds(settings)
    yield (
        f"Images are read at {settings.get('dataset.image_size')} px. Unless this site's data "
        f"has splits of its own, a share of {settings.get('val_share')} is held out for "
        f"validation, and {settings.get('test_share')} for testing."
    )
    if rename := settings.get("dataset.rename"):
        yield f"It renames classes, each from the first name to the second: {rename}."
    if unseen := settings.get("unseen_clients"):
        yield f"These sites, or this share of them, never train, and are only scored: {unseen}."
    if local := settings.get("keep_local"):
        yield f"These tensors stay at the site: {local}."
    if settings.get("privacy.name") == "dp":
        source = "its system's random source"
        if settings.get("privacy.repeatable"):
            source = "the seed, which protects nothing"
        yield f"The coordinator adds noise for differential privacy, drawn from {source}."
    is_secure = settings.get("secure_aggregation") is True
    yield f"Secure aggregation is {'on' if is_secure else 'OFF'}."


def _describe_rounds(settings: Settings) -> str:
    """Return a sentence on how long the study trains."""
    rounds = f"{settings.get('rounds')} round(s) of {settings.get('local_epochs')} epoch(s)"
    if settings.get("mode.name") == "retrain":
        rounds = f"{settings.get('retrain.rounds')} round(s)"
    elif _searches_cells(settings) and settings.get("mode.name") != "personalized":
        rounds += f", and then retrains for {settings.get('retrain.rounds')} round(s)"
    return f"It trains for up to {rounds}."


def _describe_network(settings: Settings) -> str:
    """Return a sentence on the network that the study trains, or those that it searches among."""
    search, model = settings.get("search.name"), settings.get("model.name")
    if search == "halving" and model in ("supernet", "backbone"):
        names = settings.get("space.architectures")
        listed = ", ".join(map(str, names)) if isinstance(names, list) else names
        return f"It searches among these pretrained networks, which each site fetches: {listed}."
    if _searches_cells(settings):
        size = f"{settings.get('model.channels')} channels and {settings.get('model.cells')}"
        return f"It searches a supernet of {size} cell(s)."
    if search == "evolution" and model == "supernet":
        return f"It searches the space {settings.get('space.name')} by evolution."
    name = settings.get("model.architecture") or model
    start = "pretrained" if settings.get("pretrained") else "random"
    return f"It trains the network {name}, from {start} weights."


def _searches_cells(settings: Settings) -> bool:
    """Tell whether the study searches a DARTS-style supernet by gradient, as the paper does."""
    is_supernet = settings.get("model.name") == "supernet" and not settings.get("genotype")
    return is_supernet and not disclosure.picks_networks(settings)


def _as_bullet(text: str) -> str:
    """Wrap a text as one item of a bulleted list."""
    return textwrap.fill(
        text, WIDTH, initial_indent="  - ", subsequent_indent="    ", break_on_hyphens=False
    )
