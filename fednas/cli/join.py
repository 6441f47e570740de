"""`fednas join KIT dataset.root=… out=DIR` takes part in a study from one site, such as a clinic.

The site trains on its own images, and answers the study's coordinator. KIT is the folder with the
site's certificate and the coordinator's address.
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path

from fednas.config import composed
from fednas.errors import FedNASError
from fednas.secure import MIN_IMAGES

# The settings that a site gives for itself. The coordinator decides all others.
SITE_SETTINGS = ("dataset", "pretrained", "device", "threads", "out")


def main(arguments: Sequence[str]) -> int:
    """Run `fednas join` with the command line's remaining arguments, and return the exit code."""
    options = _parse(arguments)
    overrides = {text.partition("=")[0].lstrip("+"): text for text in options.settings}  # by key
    for key in overrides:
        if key.partition(".")[0] not in SITE_SETTINGS or key.startswith("dataset.augment"):
            raise FedNASError(
                f"The coordinator decides {key}. A site gives {', '.join(SITE_SETTINGS)}."
            )
    if "out" not in overrides and not options.preview:
        raise FedNASError("Name a folder for this site's model and records, as out=runs/study.")

    from fednas.study.joining import join, preview
    from fednas.study.wire import JoinOptions

    kit = Path(options.kit).expanduser()
    rules = JoinOptions(
        settings=options.settings,
        trust=options.trust,
        min_images=options.min_images,
        allow_plain=options.allow_plain,
        keep_messages=options.keep_messages,
    )
    if options.preview:
        preview(kit, rules, options.wait)
    else:
        out = Path(composed([overrides["out"]])["out"]).expanduser()
        join(kit, out, rules, options.wait)
    return 0


def _parse(arguments: Sequence[str]) -> Namespace:
    """Parse the command's arguments, and check the options that are numbers."""
    parser = ArgumentParser("fednas join", description="Take part in a study from this site.")
    parser.add_argument("kit", metavar="KIT", help="the folder that the coordinator gave you")
    parser.add_argument("settings", nargs="*", metavar="key=value", help=", ".join(SITE_SETTINGS))
    parser.add_argument(
        "--trust", action="store_true", help="let the study import code that is not part of FedNAS"
    )
    parser.add_argument(
        "--preview", action="store_true", help="only show the study, and what this site would send"
    )
    parser.add_argument(
        "--allow-plain", action="store_true", help="accept a study without secure aggregation"
    )
    parser.add_argument(
        "--keep-messages", action="store_true", help="store all that is sent, in OUT/sent"
    )
    parser.add_argument(
        "--min-images",
        type=int,
        default=MIN_IMAGES,
        metavar="N",
        help=f"the fewest images that any total or figure may cover (default: {MIN_IMAGES})",
    )
    parser.add_argument(
        "--wait",
        type=float,
        default=60,
        metavar="SECONDS",
        help="how long to wait for the first connection (default: 60)",
    )
    options = parser.parse_intermixed_args(arguments)
    if options.min_images < 1:
        parser.error("--min-images takes a number of images, 1 or more")
    if not options.wait >= 0:
        parser.error("--wait takes a number of seconds, 0 or more")
    return options
