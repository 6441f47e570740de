"""Finds out which data a given genotype (architecture) or given weights were made from.

An `Origin` holds checksums of the data that a run trained on, and of how it was split. Runs store
theirs with what they produce, so that a later run can refuse inputs that may have seen its test
images. A `genotype_setting` is the value of `genotype=`: a run's folder, a file, or JSON text.
"""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors
from pydantic import TypeAdapter, ValidationError

from fednas.config.settings import Settings
from fednas.errors import FedNASError
from fednas.models.skeleton import FEWEST_WITH_NORMAL_CELL
from fednas.planning.simulation import Simulation
from fednas.planning.stored import stored_settings
from fednas.site.origin import Origin
from fednas.site.storage import CARD, SITES, WEIGHTS
from fednas.store.files import UNREADABLE
from fednas.store.folder import CHECKPOINTS, RunFolder
from fednas.store.stored import CONFIG, EXPORT, GENOTYPE, RESULTS, StoredRun

LONGEST_CHAIN = 8  # of runs that each took their genotype from the one before
ORIGINS = TypeAdapter(list[Origin])


def given_origins(settings: Settings) -> dict[str, list[Origin]]:
    """Read the origins of the genotype and of the file of weights that a run's settings name.

    Returns:
        The origins by the setting's key, "genotype" or "pretrained". A list is empty where
        nothing is known.
    """
    origins = {"genotype": _genotype_json(settings.genotype).get("origin", [])}
    if not origins["genotype"] and (search := _search_behind(settings.genotype)):
        origins["genotype"] = _origins_of_run(search, settings)
    if isinstance(settings.pretrained, str):
        weights_file = Path(settings.pretrained).expanduser()
        origins["pretrained"] = _origins_of_weights(weights_file, settings)
    try:
        return {key: ORIGINS.validate_python(unchecked) for key, unchecked in origins.items()}
    except ValidationError:
        raise FedNASError(
            "The `origin` in the given genotype or weights is damaged. Restore the file."
        ) from None


def unsearched_cells(genotype_setting: str | None) -> list[str]:
    """List the kinds of cell in a given genotype that are random, because no search trained them.

    A supernet of one or two cells has only reduction cells, so the list is ["normal"] or empty.
    """
    search = _search_behind(genotype_setting)
    if search is None:
        return _genotype_json(genotype_setting).get("unsearched_cells", [])
    if "search" not in search.results["phases"]:
        return search.results.get("unsearched_cells", [])
    return ["normal"] if search.config["model"]["cells"] < FEWEST_WITH_NORMAL_CELL else []


def run_behind(genotype_setting: str | None) -> StoredRun | None:
    """Return the finished run that a path names, or None if it names none.

    The path may be the run's folder, its results.json or its genotype.json.
    """
    if not genotype_setting:
        return None
    path = os.path.expanduser(genotype_setting)
    folder = os.path.dirname(path) if os.path.basename(path) in (RESULTS, GENOTYPE) else path
    is_run = all(os.path.isfile(os.path.join(folder, name)) for name in (RESULTS, CONFIG))
    return StoredRun(Path(folder)) if is_run else None


def _genotype_json(genotype_setting: str | None) -> dict[str, Any]:
    """Read a given genotype's JSON, with the fields that its run has added, such as "origin".

    For a run in which each client has its own genotype, this is the run's whole results. It is
    empty if nothing can be read.
    """
    if not genotype_setting:
        return {}
    with suppress(OSError, *UNREADABLE):
        if run := run_behind(genotype_setting):
            return run.results["genotype"] or run.results
        path = os.path.expanduser(genotype_setting)
        if path.lstrip().startswith("{"):  # the JSON itself
            fields = json.loads(path)
        else:
            file = Path(path, GENOTYPE) if os.path.isdir(path) else Path(path)
            fields = json.loads(file.read_bytes())
        return dict(fields.get("genotype") or fields)
    return {}


def _search_behind(genotype_setting: str | None) -> StoredRun | None:
    """Find the run whose search chose a given genotype, going back past runs that only trained it.

    Returns:
        None if the genotype was drawn at random, or if that run's folder cannot be found.
    """
    for _ in range(LONGEST_CHAIN):
        run = run_behind(genotype_setting)
        if run is None or {"search", "evolution"} & run.results.get("phases", {}).keys():
            return run
        genotype_setting = str(run.config.get("genotype") or "")
    return None


def _origins_of_weights(path: Path, settings: Settings) -> Any:
    """Return the list of origins of a file of weights, unchecked, or [] if none is known.

    They are sought in the file's metadata, in the model card beside it, and in the run whose folder
    it lies in.

    Args:
        path: The safetensors file.
        settings: The current run's, in case that run's data has to be found and split again.
    """
    with suppress(OSError, *UNREADABLE, safetensors.SafetensorError):
        return json.loads(safetensors.safe_open(path, "numpy").metadata()["origin"])
    with suppress(OSError, *UNREADABLE):
        if path.name == WEIGHTS:
            return json.loads(path.with_name(CARD).read_bytes())["origin"]
    for subfolder in path.absolute().parents[:2]:
        run = run_behind(str(subfolder.parent))
        if run and subfolder.name in (EXPORT, SITES, CHECKPOINTS):
            return _origins_of_run(run, settings)
    return []


def _origins_of_run(run: StoredRun, settings: Settings) -> Any:
    """Return the list of origins of a finished run, unchecked, or [] if they cannot be known.

    If the run stored none, they are worked out by splitting its data again.

    Args:
        run: The earlier run.
        settings: The current run's. Its `dataset.root` is tried if the earlier run's data is gone.
    """
    if "origin" in run.results:
        return run.results["origin"]
    for changes in ({}, {"dataset.root": settings.dataset.root}):
        with suppress(FedNASError):
            earlier_settings = stored_settings(RunFolder(run.folder), changes, data_only=settings)
            if earlier_settings.dataset.forecast():  # not worth a long download
                continue
            simulation = Simulation(earlier_settings)
            if simulation.roster.facts["splits_sha256"] == run.results["splits_sha256"]:
                return [simulation.origin]
            # Its data has changed since, so no checksum can prove that it has not seen the tests.
            # A dry run reads only a sample, whose splits always differ.
            if not (changes or settings.dry_run):
                return [simulation.origin.model_copy(update={"seen": "", "tests": ""})]
    return []
