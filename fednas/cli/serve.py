"""`fednas serve KITS key=value…` runs the coordinator of a study over real sites.

The sites, such as hospitals, hold all the data and do all the training. KITS is the folder of
certificates that `fednas enrol` wrote for them.
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fednas.config import composed
from fednas.errors import FedNASError

# These say how a simulation divides its images and where it trains, which real sites decide.
SITE_SETTINGS = ("partition", "official_test", "executor", "device", "threads", "dry_run")
# The only keys under `dataset` that the coordinator sets. They must be the same at all sites.
SHARED_DATASET_SETTINGS = ("image_size", "augment", "bits", "window", "rename")


def main(arguments: Sequence[str]) -> int:
    """Run `fednas serve` with the command line's remaining arguments, and return the exit code."""
    options = _parse(arguments)
    keys = [_key_of(override) for override in options.settings]
    _refuse_site_settings(keys)
    config = _compose(options.settings, options.config_dir) | {"device": "cpu"}

    from fednas.study.hub import open_hub

    with open_hub(Path(options.kits).expanduser()) as hub:
        # Imported here, so that sites can connect while torch loads.
        from fednas.cli.summary import conclude
        from fednas.study.coordinator import is_secure_by_default, serve

        if "secure_aggregation" not in keys:
            config["secure_aggregation"] = is_secure_by_default(config)
        return conclude(serve(hub, config, options.deadline))


def _parse(arguments: Sequence[str]) -> Namespace:
    """Parse the command's arguments."""
    parser = ArgumentParser("fednas serve", description="Run a study over the enrolled sites.")
    parser.add_argument("kits", metavar="KITS", help="the folder that `fednas enrol` wrote")
    parser.add_argument("settings", nargs="*", metavar="key=value", help="as for a simulation")
    parser.add_argument(
        "--deadline",
        type=float,
        metavar="SECONDS",
        help="how long a round waits for a site before it goes on without it",
    )
    parser.add_argument(
        "--config-dir", type=Path, metavar="DIR", help="a folder with Hydra configs of your own"
    )
    options = parser.parse_intermixed_args(arguments)
    if options.deadline is not None and not options.deadline > 0:
        parser.error("--deadline takes a number of seconds above 0")
    return options


def _key_of(override: str) -> str:
    """Return the key of a "key=value" argument, without Hydra's leading plus signs."""
    return override.partition("=")[0].lstrip("+")


def _refuse_site_settings(keys: Sequence[str]) -> None:
    """Raise FedNASError if any of these dotted keys is for each site to set."""
    for key in keys:
        group, _, rest = key.partition(".")
        if group == "dataset" and rest:
            is_site_setting = rest.partition(".")[0] not in SHARED_DATASET_SETTINGS
        else:
            is_site_setting = group in SITE_SETTINGS and key != "partition"
        if is_site_setting:
            raise FedNASError(
                f"The coordinator has no data and trains nothing, so it has no use for {key}. Each "
                "site gives its own dataset settings, device and threads to `fednas join`."
            )


def _compose(overrides: Sequence[str], config_dir: Path | None) -> dict[str, Any]:
    """Compose the study's settings from "key=value" arguments, with dataset=folder by default.

    The usual default dataset suits a simulation, and lacks keys such as dataset.rename.

    Args:
        config_dir: A folder with the user's own Hydra configs, if any.
    """
    others = [override for override in overrides if not _key_of(override).startswith("dataset.")]
    if composed(others, config_dir)["dataset"]["name"] == "digits":
        overrides = [*overrides, "dataset=folder"]
    return composed(overrides, config_dir)
