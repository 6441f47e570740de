"""What a site's operator reads before taking part: the study in words, and what would leave."""

import textwrap
from collections.abc import Iterator

from fednas.console import printable
from fednas.study import disclosure
from fednas.study.disclosure import Settings

WIDTH = 100


def banner(settings: Settings, min_images: int) -> str:
    """Give the text. All of `settings` comes from the coordinator, so it may hold anything."""
    sections = {
        "The study": _study(settings),
        "What the coordinator learns of this site": disclosure.coordinator_learns(
            settings, min_images
        ),
        "What other sites learn": [disclosure.other_sites_learn(settings)],
        "What remains": disclosure.what_remains(settings),
    }
    lines = []
    for heading, items in sections.items():
        lines.append(f"{heading}:")
        lines += [_item(printable(item)) for item in items]
    return "\n".join([*lines, "No image and no file's name leaves this site.", ""])


def _study(settings: Settings) -> Iterator[str]:
    is_personal = settings.get("mode.name") in ("personalized", "transfer")
    result = "a model for each site" if is_personal else "one model for all sites"
    yield f"It makes {result}, by the method {settings.get('baseline.name')}."
    yield _network(settings)
    rounds = f"{settings.get('rounds')} round(s) of {settings.get('local_epochs')} epoch(s)"
    if settings.get("mode.name") == "retrain":
        rounds = f"{settings.get('retrain.rounds')} round(s)"
    elif _searches_cells(settings) and settings.get("mode.name") != "personalized":
        rounds += f", and then retrains for {settings.get('retrain.rounds')} round(s)"
    yield f"It trains for up to {rounds}."
    yield (
        f"Images are read at {settings.get('dataset.image_size')} px. Unless this site declares "
        f"its splits, a share of {settings.get('val_share')} validates and "
        f"{settings.get('test_share')} tests."
    )
    if rename := settings.get("dataset.rename"):
        yield f"It renames classes, each from the first name to the second: {rename}."
    if unseen := settings.get("unseen_clients"):
        yield f"These sites, or this share of them, never train, and are only scored: {unseen}."
    if local := settings.get("keep_local"):
        yield f"These tensors stay local: {local}."
    if settings.get("privacy.name") == "dp":
        source = "the seed, which protects nothing" if settings.get("privacy.repeatable") else None
        yield f"The coordinator adds noise for differential privacy, from {source or 'its system'}."
    is_secure = settings.get("secure_aggregation") is True
    yield f"Secure aggregation is {'on' if is_secure else 'OFF'}."


def _network(settings: Settings) -> str:
    if settings.get("search.name") == "halving" and settings.get("model.name") in (
        "supernet",
        "backbone",
    ):
        names = settings.get("space.architectures")
        listed = ", ".join(map(str, names)) if isinstance(names, list) else names
        return f"It searches among these pretrained networks, which each site fetches: {listed}."
    size = f"{settings.get('model.channels')} channels and {settings.get('model.cells')} cell(s)"
    if _searches_cells(settings):
        return f"It searches a supernet of {size}."
    if settings.get("search.name") == "evolution" and settings.get("model.name") == "supernet":
        return f"It searches the space {settings.get('space.name')} by evolution."
    name = settings.get("model.architecture") or settings.get("model.name")
    start = "pretrained" if settings.get("pretrained") else "random"
    return f"It trains the network {name}, from {start} weights."


def _searches_cells(settings: Settings) -> bool:
    is_supernet = settings.get("model.name") == "supernet" and not settings.get("genotype")
    return is_supernet and not disclosure.picks_networks(settings)


def _item(text: str) -> str:
    indents = {"initial_indent": "  - ", "subsequent_indent": "    "}
    return textwrap.fill(text, WIDTH, **indents, break_on_hyphens=False)  # type: ignore[arg-type]
