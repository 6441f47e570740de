"""What a given genotype and given weights have met, as their files tell."""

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
from fednas.store.stored import CONFIG, GENOTYPE, RESULTS, StoredRun

LONGEST_CHAIN = 8
ORIGINS = TypeAdapter(list[Origin])


def given_origins(settings: Settings) -> dict[str, list[Origin]]:
    """By the key that names the file."""
    found = {"genotype": _fields(settings.genotype).get("origin", [])}
    if not found["genotype"] and (search := _search_behind(settings.genotype)):
        found["genotype"] = _of_run(search, settings)
    if isinstance(settings.pretrained, str):
        found["pretrained"] = _of_weights(Path(settings.pretrained).expanduser(), settings)
    try:
        return {key: ORIGINS.validate_python(each) for key, each in found.items()}
    except ValidationError:
        raise FedNASError(
            "The `origin` in the given genotype or weights is damaged. Restore the file."
        ) from None


def unsearched_cells(given: str | None) -> list[str]:
    """Those of a given genotype that are random, as its search had none of their kind."""
    search = _search_behind(given)
    if search and "search" in search.results["phases"]:
        return ["normal"] * (search.config["model"]["cells"] < FEWEST_WITH_NORMAL_CELL)
    return (search.results if search else _fields(given)).get("unsearched_cells", [])


def run_behind(given: str | None) -> StoredRun | None:
    """The finished run that `genotype=` names, by its folder or by one of its files."""
    path = os.path.expanduser(given or "")
    folder = os.path.dirname(path) if os.path.basename(path) in (RESULTS, GENOTYPE) else path
    is_run = all(os.path.isfile(os.path.join(folder, name)) for name in (RESULTS, CONFIG))
    return StoredRun(Path(folder)) if given and is_run else None


def _fields(given: str | None) -> dict[str, Any]:
    """The JSON of a genotype, as a run wrote it, or the results that hold each client's own."""
    with suppress(OSError, *UNREADABLE):
        if run := run_behind(given):
            return run.results["genotype"] or run.results
        path = os.path.expanduser(given or "{}")
        file = Path(path, GENOTYPE) if os.path.isdir(path) else Path(path)
        fields = json.loads(path if path.lstrip().startswith("{") else file.read_bytes())
        return dict(fields.get("genotype") or fields)
    return {}


def _search_behind(given: str | None) -> StoredRun | None:
    """Past any runs that only retrained it. None if it was drawn, or its folder is not at hand."""
    for _ in range(LONGEST_CHAIN):
        run = run_behind(given)
        if run is None or {"search", "evolution"} & run.results.get("phases", {}).keys():
            return run
        given = str(run.config.get("genotype") or "")
    return None


def _of_weights(path: Path, settings: Settings) -> Any:
    with suppress(OSError, *UNREADABLE, safetensors.SafetensorError):
        return json.loads(safetensors.safe_open(path, "numpy").metadata()["origin"])
    with suppress(OSError, *UNREADABLE):
        if path.name == WEIGHTS:
            return json.loads(path.with_name(CARD).read_bytes())["origin"]
    for inside in path.absolute().parents[:2]:
        run = run_behind(str(inside.parent))
        if run and inside.name in ("export", SITES, CHECKPOINTS):
            return _of_run(run, settings)
    return []


def _of_run(run: StoredRun, settings: Settings) -> Any:
    """A run that stored none is dealt again, from its own data or else from ours."""
    if "origin" in run.results:
        return run.results["origin"]
    for moved in ({}, {"dataset.root": settings.dataset.root}):
        with suppress(FedNASError):
            theirs = stored_settings(RunFolder(run.folder), moved, data_only=settings)
            if theirs.dataset.forecast():  # not worth a long download
                continue
            dealt = Simulation(theirs)
            if dealt.roster.facts["splits_sha256"] == run.results["splits_sha256"]:
                return [dealt.origin]
            # Its data has changed since, so nothing can clear it. A dry run has only a sample.
            if not (moved or settings.dry_run):
                return [dealt.origin.model_copy(update={"seen": "", "tests": ""})]
    return []
