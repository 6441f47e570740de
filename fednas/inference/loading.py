"""Loads the model in a run's folder, a site's folder or an export. Each may come from a stranger.

A client is one site, such as a hospital. A run has a global model that all clients share, or a
personal model for each client, or both. In the arguments here, `data` is where the run's dataset
has moved to, and `trust` lets the folder name Python code that is not part of FedNAS.
"""

import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fednas.errors import Damaged, FedNASError, choose_from, some_of
from fednas.inference import export
from fednas.inference.card import Card, is_personalized, is_private
from fednas.inference.classifier import Classifier
from fednas.site.storage import COMMON, SITES, simulated_folder
from fednas.store import sanity, stored
from fednas.store.files import reading
from fednas.store.folder import RunFolder
from fednas.store.stored import StoredRun

log = logging.getLogger(__name__)


def load_model(
    source: str | os.PathLike[str] | StoredRun,
    client: str | int | None = None,
    *,
    data: str | os.PathLike[str] | None = None,
    trust: bool = False,
) -> Classifier:
    """Load a run's selected model, one client's own model as it was scored, or an export.

    Args:
        source: A run, or the folder of a run, of a real site or of an export.
        client: The id of the client whose personal model is wanted. None is the global model.
        data: Where the run's data has moved to. A model that is not stored is made again from it.
        trust: Whether the folder may name Python code that is not part of FedNAS.
    """
    folder = source.folder if isinstance(source, StoredRun) else Path(source).expanduser()
    client = None if client is None else str(client)
    if folder.is_file() and folder.name in (export.CARD, export.WEIGHTS, export.ONNX):
        return _load_export(folder.parent, client, trust)
    if (folder / stored.RESULTS).is_file():
        run = StoredRun(folder)
        model = _load_from_run(run, client, data, trust)
        if is_private(run.results):  # which the cards of earlier releases do not say
            model.card = model.card.model_copy(update={"private": True})
        return model
    if (folder / export.CARD).is_file():
        return _load_export(folder, client, trust)
    if exports := sorted(card.parent for card in folder.glob(f"client-*/{export.CARD}")):
        return _load_export(_choose_export(folder, exports, client), client, trust)
    raise FedNASError(_explain_missing_model(folder))


def load_global_model(
    run: Path, results: Mapping[str, Any], data: str | os.PathLike[str] | None, trust: bool
) -> Classifier:
    """Load a simulated run's global model, without its detector of unfamiliar images.

    The weights lie in a checkpoint, or at a site where the coordinator never has the whole model.

    Args:
        run: The run's folder.
        results: What its results.json holds, or is about to hold.
    """
    with reading(run / stored.RESULTS, stored.REWRITE):
        location = results["global_model"]
        card = Card.from_json(location["card"], run / stored.RESULTS)
        holder = int(location["site"]) if "site" in location else None
        checkpoint = Path(location["checkpoint"]).name if holder is None else ""
    if holder is None:
        if not is_private(results):
            card = card.model_copy(update={"warnings": tuple(sanity.model_warnings(results, None))})
        checkpoints = RunFolder(run).checkpoints(checkpoint)
        return Classifier(card, checkpoints.load_round(results["selected_round"]).shared, trust)
    with suppress(Damaged):
        return Classifier(*export.read_export(simulated_folder(run, holder).common.path), trust)
    from fednas.inference.replay import rebuild_common_weights  # brings in Lightning, which is slow

    return Classifier(card, rebuild_common_weights(StoredRun(run), holder, data, trust), trust)


def _choose_export(folder: Path, exports: list[Path], client: str | None) -> Path:
    """Return the one of `exports` that holds the model of the client with id `client`.

    Args:
        folder: RUN/export, into which `fednas export --client` has written them.
        exports: Its subfolders, sorted, so that a float model comes before its int8 copy.
    """
    if client is not None:
        for path in exports:
            if export.read_client_id(path) == client:
                return path
    raise FedNASError(
        f"{folder} holds the models of single clients. Give one of their folders: "
        f"{some_of(list(map(str, exports)))}."
    )


def _load_export(folder: Path, client: str | None, trust: bool) -> Classifier:
    """Load the model in an export's or a site's folder. Any `client` must be the one it is for."""
    card, weights = export.read_export(folder)
    if client not in (None, card.client):
        owner = "the global model" if card.client is None else f"client {card.client!r}"
        raise FedNASError(
            f"{folder} is an export of {owner}. For client {client!r}, give the run's folder."
        )
    if card.int8:
        from fednas.inference.int8 import Int8Classifier  # brings in ONNX Runtime

        return Int8Classifier(card, weights)
    return export.attach_detector(Classifier(card, weights, trust), folder)


def _load_from_run(
    run: StoredRun, client: str | None, data: str | os.PathLike[str] | None, trust: bool
) -> Classifier:
    """Load a finished run's global model, or the personal model of the client with id `client`."""
    with reading(run.folder / stored.RESULTS, stored.REWRITE):
        results = run.results
        has_global_model = bool(results["global_model"])
        personalized = is_personalized(results)
        ids = [entry["id"] for entry in results["clients"]]
        has_model = results["selected_round"] is not None
    if not has_model:
        raise FedNASError(f"{run.folder} has no model: it {stored.FAILED[results['status']]}")
    choices = choose_from(ids)

    if client is not None:
        if has_global_model and not personalized:
            raise FedNASError(
                f"{run.folder} has one model for all clients. Remove --client, or train with "
                "mode=personalized."
            )
        if client not in ids:
            raise FedNASError(f"{run.folder} has no client {client!r}. Choose from {choices}.")
        return _load_personal_model(run, ids.index(client), data, trust)
    if has_global_model:
        if personalized:
            log.warning("This is the global model. For a client's own, add --client: %s.", choices)
        model = load_global_model(run.folder, results, data, trust)
        return export.attach_detector(model, run.folder / SITES)
    if results.get("simulated") is False:
        raise FedNASError(
            f"The sites of {run.folder} hold its models, in the out= of their `fednas join`. "
            f"Where a site has a model of its own, any common one is in {COMMON}/ there."
        )
    raise FedNASError(
        f"{run.folder} has a model for each client, and no global one. "
        f"Choose with --client: {choices}."
    )


def _load_personal_model(
    run: StoredRun, index: int, data: str | os.PathLike[str] | None, trust: bool
) -> Classifier:
    """Load the model of the run's client number `index`, or make it again if it is not stored."""
    site = simulated_folder(run.folder, index).path
    try:
        model = Classifier(*export.read_export(site), trust)
    except Damaged:
        if run.results.get("simulated") is False:
            client = run.results["clients"][index]["id"]
            raise FedNASError(
                f"{client!r} holds its own model, in the out= of its `fednas join`."
            ) from None
        from fednas.inference.replay import rebuild_client_model  # brings in Lightning

        model = rebuild_client_model(run, index, data, trust)
    return export.attach_detector(model, site)


def _explain_missing_model(folder: Path) -> str:
    """Return the error message for a folder that holds neither a finished run nor an export."""
    advice = "Give a finished run's folder, or one that fednas export wrote"
    if not folder.is_dir():
        return f"There is no folder {folder}. {advice}."
    if RunFolder(folder).holds_a_run:
        return f"The run in {folder} has not finished. `fednas resume` finishes it."
    if results_below := sorted(folder.glob(f"*/{stored.RESULTS}")):
        advice += f", such as {results_below[0].parent}"
    return f"{folder} holds no model. {advice}."
