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
from fednas.planning.simulation import Simulation
from fednas.planning.stored import stored_settings
from fednas.site.origin import Origin
from fednas.site.storage import CARD, SITES, WEIGHTS
from fednas.store import stored
from fednas.store.folder import CHECKPOINTS, RunFolder
from fednas.store.stored import StoredRun

LONGEST_CHAIN = 8
ORIGINS = TypeAdapter(list[Origin])


def given_origins(settings: Settings) -> dict[str, list[Origin]]:
    """By the key that names the file."""
    found: dict[str, Any] = {"genotype": genotype_fields(settings.genotype).get("origin", [])}
    run = None if found["genotype"] else search_behind(settings.genotype)
    found["genotype"] = _of_run(run, settings) if run else found["genotype"]
    if isinstance(settings.pretrained, str):
        found["pretrained"] = _of_weights(Path(settings.pretrained).expanduser(), settings)
    try:
        return {key: ORIGINS.validate_python(each) for key, each in found.items()}
    except ValidationError:
        raise FedNASError(
            "The `origin` in the given genotype or weights is damaged. Restore the file."
        ) from None


def genotype_fields(given: str | None) -> dict[str, Any]:
    """The JSON of a genotype, as a run wrote it."""
    path = os.path.expanduser(given or "")
    with suppress(OSError, ValueError, RecursionError):
        file = Path(path, stored.GENOTYPE) if given and os.path.isdir(path) else Path(path)
        fields = json.loads(path if path.lstrip().startswith("{") else file.read_bytes())
        fields = (isinstance(fields, dict) and fields.get("genotype")) or fields
        return fields if isinstance(fields, dict) else {}
    return {}


def search_behind(given: str | None) -> StoredRun | None:
    """Past any runs that only retrained it. None if it was drawn, or its folder is not at hand."""
    for _ in range(LONGEST_CHAIN):
        path = os.path.expanduser(given or "")
        is_its_file = os.path.basename(path) in (stored.RESULTS, stored.GENOTYPE)
        folder = (os.path.dirname(path) or ".") if is_its_file else path
        if not given or not _is_finished(folder):
            return None
        run = StoredRun(Path(folder))
        if {"search", "evolution"} & run.results.get("phases", {}).keys():
            return run
        given = str(run.config.get("genotype") or "")
    return None


def _of_weights(path: Path, settings: Settings) -> Any:
    with suppress(OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError):
        return json.loads(safetensors.safe_open(path, "numpy").metadata()["origin"])
    with suppress(OSError, ValueError, KeyError, TypeError):
        if path.name == WEIGHTS:
            return json.loads(path.with_name(CARD).read_bytes())["origin"]
    for inside in path.absolute().parents[:2]:
        if inside.name in ("export", SITES, CHECKPOINTS) and _is_finished(inside.parent):
            return _of_run(StoredRun(inside.parent), settings)
    return []


def _of_run(run: StoredRun, settings: Settings) -> Any:
    """A run that stored none is dealt again from our data, if that is read in the same way."""
    if "origin" in run.results:
        return run.results["origin"]
    try:
        theirs = stored_settings(RunFolder(run.folder), data_only=settings)
    except FedNASError:
        return []
    for root in dict.fromkeys((theirs.dataset.root, settings.dataset.root)):
        dataset = theirs.dataset.model_copy(update={"root": root})
        with suppress(FedNASError):
            if not dataset.forecast():  # not worth a long download
                dealt = Simulation(theirs.model_copy(update={"dataset": dataset}))
                if dealt.roster.facts["splits_sha256"] == run.results["splits_sha256"]:
                    return [dealt.origin]
                if root == theirs.dataset.root == settings.dataset.root:  # it has changed since
                    return [dealt.origin.model_copy(update={"seen": "", "tests": ""})]
    return []


def _is_finished(folder: str | Path) -> bool:
    return all(os.path.isfile(os.path.join(folder, x)) for x in (stored.RESULTS, stored.CONFIG))
