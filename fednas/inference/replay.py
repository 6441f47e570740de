"""A client's own model, made again by the very task that scored it."""

import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import yaml

from fednas.config import CONF
from fednas.config.settings import Settings
from fednas.errors import FedNASError
from fednas.federation.devices import choose_device
from fednas.federation.metrics import accuracies
from fednas.federation.tasks import Predictions
from fednas.federation.threads import thread_count
from fednas.federation.worker import Worker
from fednas.inference.card import Card, Untrusted
from fednas.inference.classifier import Classifier
from fednas.learners.sharing import is_code
from fednas.moved import current_name
from fednas.planning.clients import as_begun, load_federation
from fednas.planning.outset import Outset
from fednas.planning.plan import Plan, Stage
from fednas.spaces import genotype_text
from fednas.store import doubts, stored
from fednas.store.folder import RunFolder
from fednas.store.identity import flattened
from fednas.store.stored import StoredRun

NEEDS_DATA = "A client's model is made again from the run's data."
MOVED = "If the data has moved, say where with --data PATH (in Python, data=PATH)."

log = logging.getLogger(__name__)


def client_model(
    run: StoredRun, index: int, data: str | os.PathLike[str] | None, trust: bool
) -> Classifier:
    plan, folder = _found_plan(_settings(run, data, trust), run), RunFolder(run.folder)
    settings = plan.settings
    with thread_count(settings.threads), torch.inference_mode(False), torch.enable_grad():
        stage, client = _last_stage(plan, run.results), plan.federation.clients[index]
        shelf = folder.checkpoints(stage.checkpoint_name)
        snapshot = shelf.load_round(run.results["selected_round"])
        # What a client keeps of the model is still the start's if it has never trained.
        needs_start = index not in snapshot.personal and stage.phase.learner.first_personal()
        if needs_start and not plan.searches:
            stage = Outset(plan).first_stage(
                lambda each: folder.checkpoints(each.name).load_final()
            )
        task = stage.phase.score_task(client, snapshot, shelf)
        worker = Worker(_device(folder))
        predictions = worker.perform(task)
    assert isinstance(predictions, Predictions)
    reported = run.results["clients"][index].get("test_accuracy")
    accuracy = None if reported is None else accuracies(predictions.test, client.test.labels)[0]
    if accuracy != reported:
        log.warning(
            "Client %r scores %s here, and scored %s in the run. Adaptation gives the same bits "
            "only on the same kind of CPU, with the same versions of FedNAS and PyTorch.",
            *(client.id, f"{accuracy:.2%}", f"{reported:.2%}"),
        )
    card = Card.of(
        task.blueprint.network,
        plan.federation.images.classes,
        plan.dataset,
        settings.model.model_extra,
    ).decoded_as(plan.federation.images.pixels.decoding)
    facts = {"client": client.id, "round": task.round, "test_accuracy": accuracy}
    facts["warnings"] = tuple(doubts.of_model(run.results, index))
    weights = worker.learner_for(task).network.state_dict()
    return Classifier(card.model_copy(update=facts), weights, trust)


def _settings(run: StoredRun, data: str | os.PathLike[str] | None, trust: bool) -> Settings:
    """The run's settings, less whatever would reach beyond its folder and its data."""
    config = run.config | {"executor": _choice("executor/inline"), "logger": _choice("logger/none")}
    if not trust:
        choices = (path.read_text(encoding="utf-8") for path in CONF.rglob("*.yaml"))
        ours = [target for text in choices for target in _targets(yaml.safe_load(text))]
        for target in _targets(config):
            if current_name(str(target)) not in ours:
                raise Untrusted(target)
        if isinstance(config.get("dataset"), dict):  # CIFAR-10 comes from its own host, if need be
            config["dataset"] = {k: v for k, v in config["dataset"].items() if k != "url"}
    if data is not None and isinstance(config.get("dataset"), dict):
        config["dataset"] = config["dataset"] | {"root": os.path.abspath(os.path.expanduser(data))}
    if config.get("genotype"):  # its source may be gone, and the results hold one or each client's
        for_all = run.results["genotype"]
        config["genotype"] = json.dumps(for_all) if for_all else str(run.folder.absolute())
    try:
        return Settings.checked(config)
    except FedNASError as error:
        raise FedNASError(f"Cannot use {run.folder / stored.CONFIG}: {error}") from None


def _choice(name: str) -> dict[str, Any]:
    return yaml.safe_load((CONF / f"{name}.yaml").read_text(encoding="utf-8"))


def _targets(config: Any) -> Iterator[object]:
    """What checking these settings would import."""
    for key, value in flattened(config or {}).items():
        # A callback may be written as a bare name too.
        if key.endswith("_target_") or (key.startswith("callbacks") and value is not None):
            yield value
        elif key in ("keep_local", "search.candidates") and isinstance(value, list):
            yield from filter(is_code, map(str, value))


def _found_plan(settings: Settings, run: StoredRun) -> Plan:
    """A relative path is tried from here, from where the run began, and from above its folder."""
    began_in = RunFolder(run.folder).identity().working_folder
    places = [*([Path(began_in)] if began_in else []), *run.folder.resolve().parents]
    tried, errors = [], []
    for each in (settings, *(_seen_from(place, settings) for place in places)):
        if each not in tried:
            tried.append(each)
            try:
                return _plan(each, run)
            except FedNASError as error:
                errors.append(error)
    raise errors[-1]


def _seen_from(place: Path, settings: Settings) -> Settings:
    def found(path: Any) -> Any:
        return str(place / path) if isinstance(path, str) and os.path.exists(place / path) else path

    dataset = settings.dataset
    paths = {"root": found(dataset.root)}
    if folders := getattr(dataset, "images", None):
        paths["images"] = tuple(map(found, folders))
    moved = {"dataset": dataset.model_copy(update=paths), "pretrained": found(settings.pretrained)}
    return settings.model_copy(update=moved)


def _plan(settings: Settings, run: StoredRun) -> Plan:
    try:
        if settings.dataset.forecast() is not None:
            raise FedNASError("It is not here: fednas prepare, with its settings, downloads it.")
        federation = load_federation(as_begun(settings, RunFolder(run.folder)))
    except FedNASError as error:
        raise FedNASError(f"{NEEDS_DATA} {error}\n{MOVED}") from None
    if federation.fingerprint() != run.results["splits_sha256"]:
        raise FedNASError(
            f"{NEEDS_DATA} The images, labels or splits of "
            f"{settings.dataset.root or settings.dataset.name} are not those of the run.\n{MOVED}"
        )
    return Plan(settings, federation)


def _last_stage(plan: Plan, results: dict[str, Any]) -> Stage:
    """The results name its networks, so no earlier phase's checkpoints are needed."""
    if not (plan.budgets or (plan.searches and plan.retrains)):
        return plan.first_stage()
    genotypes = [genotype_text.from_json(client) for client in results["clients"]]
    if plan.budgets:
        return plan.first_stage(genotypes)
    return plan.retraining(genotypes, results["phases"]["search"]["rounds"])


def _device(folder: RunFolder) -> torch.device:
    """The kind that scored the model, if this computer has one."""
    try:
        return choose_device(folder.identity().environment.get("device", "cpu"))
    except FedNASError:
        return torch.device("cpu")
