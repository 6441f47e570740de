"""`fednas join KIT dataset.root=… out=DIR`: take part in a study from one site."""

from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

from fednas.config import composed
from fednas.errors import FedNASError
from fednas.secure import MIN_IMAGES

OURS = ("dataset", "pretrained", "device", "threads", "out")


def main(arguments: Sequence[str]) -> int:
    parser = ArgumentParser("fednas join", description="Take part in a study from this site.")
    parser.add_argument("kit", metavar="KIT", help="the folder that the coordinator gave you")
    parser.add_argument("settings", nargs="*", metavar="key=value", help=", ".join(OURS))
    parser.add_argument(
        "--trust", action="store_true", help="let the study import code that is not part of FedNAS"
    )
    parser.add_argument(
        "--preview", action="store_true", help="only show the study, and what would leave"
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
        help=f"that any total or figure must cover ({MIN_IMAGES})",
    )
    parser.add_argument(
        "--wait", type=float, default=60, metavar="SECONDS", help="for the first connection (60)"
    )
    options = parser.parse_intermixed_args(arguments)
    if options.min_images < 1:
        parser.error("--min-images takes a number of images, 1 or more")
    if not options.wait >= 0:
        parser.error("--wait takes a number of seconds, 0 or more")
    given = {each.partition("=")[0].lstrip("+"): each for each in options.settings}
    for key in given:
        if key.partition(".")[0] not in OURS or key.startswith("dataset.augment"):
            raise FedNASError(f"The coordinator decides {key}. A site gives {', '.join(OURS)}.")
    if "out" not in given and not options.preview:
        raise FedNASError("Name a folder for this site's model and records, as out=runs/study.")

    from fednas.study.joining import join, preview
    from fednas.study.wire import Rules

    kit = Path(options.kit).expanduser()
    rules = Rules(
        settings=options.settings,
        trust=options.trust,
        min_images=options.min_images,
        allow_plain=options.allow_plain,
        keep_messages=options.keep_messages,
    )
    if options.preview:
        preview(kit, rules, options.wait)
    else:
        join(kit, Path(composed([given["out"]])["out"]).expanduser(), rules, options.wait)
    return 0
