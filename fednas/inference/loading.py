"""The model in a run's folder or in an exported one. Both may come from a stranger."""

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
    """A run's selected model, one client's own model as it was scored, or an exported model.

    A client's model that is not stored is made again; `data` says where the run's data has moved.
    `trust` lets the folder name Python code that is not part of FedNAS.
    """
    folder = source.folder if isinstance(source, StoredRun) else Path(source).expanduser()
    client = None if client is None else str(client)
    if folder.is_file() and folder.name in (export.CARD, export.WEIGHTS, export.ONNX):
        return _exported(folder.parent, client, trust)
    if (folder / stored.RESULTS).is_file():
        model = _of_run(run := StoredRun(folder), client, data, trust)
        if is_private(run.results):  # which the cards of earlier releases do not say
            model.card = model.card.model_copy(update={"private": True})
        return model
    if (folder / export.CARD).is_file():
        return _exported(folder, client, trust)
    if exports := sorted(card.parent for card in folder.glob(f"client-*/{export.CARD}")):
        return _exported(_export_of_client(folder, exports, client), client, trust)
    raise FedNASError(_why_no_model(folder))


def _export_of_client(folder: Path, exports: list[Path], client: str | None) -> Path:
    """Choose among the folders that `export --client` wrote into RUN/export."""
    if client is not None:
        for path in exports:  # sorted, so a float model comes before its int8 copy
            if export.exported_client(path) == client:
                return path
    raise FedNASError(
        f"{folder} holds the models of single clients. Give one of their folders: "
        f"{some_of(list(map(str, exports)))}."
    )


def _exported(folder: Path, client: str | None, trust: bool) -> Classifier:
    card, weights = export.read_export(folder)
    if client not in (None, card.client):
        held = "the global model" if card.client is None else f"client {card.client!r}"
        raise FedNASError(
            f"{folder} is an export of {held}. For client {client!r}, give the run's folder."
        )
    if card.int8:
        from fednas.inference.int8 import Int8Classifier  # brings in ONNX Runtime

        return Int8Classifier(card, weights)
    return _with_detector(Classifier(card, weights, trust), folder)


def _with_detector(model: Classifier, folder: Path) -> Classifier:
    model.detector = export.read_detector(folder)
    return model


def _of_run(
    run: StoredRun, client: str | None, data: str | os.PathLike[str] | None, trust: bool
) -> Classifier:
    with reading(run.folder / stored.RESULTS, stored.REWRITE):
        results = run.results
        shared, personalized = results["global_model"], is_personalized(results)
        ids = [each["id"] for each in results["clients"]]
        has_model = results["selected_round"] is not None
    if not has_model:
        raise FedNASError(f"{run.folder} has no model: it {stored.FAILED[results['status']]}")
    choices, is_real = choose_from(ids), results.get("simulated") is False
    if client is None and not shared:
        if is_real:
            raise FedNASError(
                f"The sites of {run.folder} hold its models, in the out= of their `fednas join`. "
                f"Where a site has a model of its own, any common one is in {COMMON}/ there."
            )
        raise FedNASError(
            f"{run.folder} has a model for each client, and no global one. "
            f"Choose with --client: {choices}."
        )
    if client is None:
        if personalized:
            log.warning("This is the global model. For a client's own, add --client: %s.", choices)
        return _with_detector(global_model(run.folder, results, data, trust), run.folder / SITES)
    if shared and not personalized:
        raise FedNASError(
            f"{run.folder} has one model for all clients. Remove --client, or train with "
            "mode=personalized."
        )
    if client not in ids:
        raise FedNASError(f"{run.folder} has no client {client!r}. Choose from {choices}.")
    site = simulated_folder(run.folder, ids.index(client)).path
    with suppress(Damaged):
        return _with_detector(Classifier(*export.read_export(site), trust), site)
    if is_real:
        raise FedNASError(f"{client!r} holds its own model, in the out= of its `fednas join`.")
    from fednas.inference.replay import client_model  # brings in Lightning, which takes seconds

    return _with_detector(client_model(run, ids.index(client), data, trust), site)


def global_model(
    run: Path, results: Mapping[str, Any], data: str | os.PathLike[str] | None, trust: bool
) -> Classifier:
    """Load the global model of the run in that folder, which has those results."""
    with reading(run / stored.RESULTS, stored.REWRITE):
        place = results["global_model"]
        card = Card.from_json(place["card"], run / stored.RESULTS)
        holder = int(place["site"]) if "site" in place else None
        checkpoint = Path(place["checkpoint"]).name if holder is None else ""
    if holder is None:
        if not is_private(results):
            card = card.model_copy(update={"warnings": tuple(sanity.of_model(results, None))})
        checkpoints = RunFolder(run).checkpoints(checkpoint)
        return Classifier(card, checkpoints.load_round(results["selected_round"]).shared, trust)
    with suppress(Damaged):
        site = simulated_folder(run, holder)
        return Classifier(*export.read_export(site.common.path), trust)
    from fednas.inference.replay import common_weights  # brings in Lightning, which takes seconds

    return Classifier(card, common_weights(StoredRun(run), holder, data, trust), trust)


def _why_no_model(folder: Path) -> str:
    wanted = "Give a finished run's folder, or one that fednas export wrote"
    if not folder.is_dir():
        return f"There is no folder {folder}. {wanted}."
    if RunFolder(folder).holds_a_run:
        return f"The run in {folder} has not finished. `fednas resume` finishes it."
    inside = min(folder.glob(f"*/{stored.RESULTS}"), default=None)
    return f"{folder} holds no model. {wanted}{f', such as {inside.parent}' if inside else ''}."
