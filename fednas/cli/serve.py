"""`fednas serve KITS key=value…`: run a study over the enrolled sites, which hold all the data."""

from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

from fednas.config import composed
from fednas.errors import FedNASError

# These say where images lie and how they are dealt, which a real study's sites decide.
NOT_OURS = ("partition", "official_test", "executor", "device", "threads", "dry_run")
OURS_OF_DATASET = ("image_size", "augment", "bits", "window", "rename")


def main(arguments: Sequence[str]) -> int:
    parser = ArgumentParser("fednas serve", description="Run a study over the enrolled sites.")
    parser.add_argument("kits", metavar="KITS", help="the folder that `fednas enrol` wrote")
    parser.add_argument("settings", nargs="*", metavar="key=value", help="as for a simulation")
    parser.add_argument(
        "--deadline",
        type=float,
        metavar="SECONDS",
        help="after which a round goes on without a site",
    )
    parser.add_argument("--config-dir", type=Path, metavar="DIR", help="choices of your own")
    options = parser.parse_intermixed_args(arguments)
    if options.deadline is not None and not options.deadline > 0:
        parser.error("--deadline takes a number of seconds above 0")
    for key in (each.partition("=")[0].lstrip("+") for each in options.settings):
        group, _, name = key.partition(".")
        of_data = group == "dataset" and name and name.partition(".")[0] not in OURS_OF_DATASET
        if (group in NOT_OURS and key != "partition") or of_data:
            raise FedNASError(
                f"The coordinator has no data and trains nothing, so it has no use for {key}. Each "
                "site gives its own dataset settings, device and threads to `fednas join`."
            )
    # The default dataset suits a simulation, and lacks keys such as dataset.rename.
    choices = [each for each in options.settings if not each.lstrip("+").startswith("dataset.")]
    is_default = composed(choices, options.config_dir)["dataset"]["name"] == "digits"
    reader = ["dataset=folder"] if is_default else []
    config = composed([*options.settings, *reader], options.config_dir)

    from fednas.study.hub import open_hub

    with open_hub(Path(options.kits).expanduser()) as hub:
        from fednas.cli.summary import conclude
        from fednas.study.coordinator import masks_by_default, serve

        if not any(each.lstrip("+").startswith("secure_aggregation=") for each in options.settings):
            config["secure_aggregation"] = masks_by_default(config | {"device": "cpu"})
        return conclude(serve(hub, config | {"device": "cpu"}, options.deadline))
