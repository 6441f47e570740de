"""Writes the files that a site works out for itself once a run has ended.

A site is one hospital of a real study, or one client of a simulation. The files are its model's
detector of unfamiliar images, the model's evaluation on the site's test images, and a record of
the images that the model has seen. They name files and patients, so none is ever sent or logged.
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

from fednas.data.images import Shard
from fednas.errors import FedNASError
from fednas.evaluation.unfamiliar import Detector
from fednas.federation.federated import Federated
from fednas.federation.stage import Stage
from fednas.inference import export
from fednas.inference.card import Card, client_card
from fednas.inference.classifier import Classifier
from fednas.inference.evaluating import require_no_foreign_files
from fednas.inference.loading import load_global_model
from fednas.inference.scored_model import ScoredModel
from fednas.inference.seen import SeenImages
from fednas.inference.site_images import SiteImages
from fednas.planning.simulation import Simulation
from fednas.site.storage import SITES, SiteFolder, simulated_folder

log = logging.getLogger(__name__)


def write_real_site_files(
    folder: Path, model: Classifier, site_images: SiteImages, is_unseen: bool
) -> None:
    """Write a real site's detector, its three files of evaluation, and its record of seen images.

    Args:
        folder: The `out` of `fednas join`, which holds the study's model.
        model: That model, loaded.
        site_images: The site's images, split as they were in the study.
        is_unseen: Whether the study held this site out of training.
    """
    site = SiteFolder(folder)
    kept_outputs = site.outputs(*export.read_scored_round(folder))
    scored = ScoredModel(model.card, lambda: model, site_images, [kept_outputs])
    detector = _fit_detector(scored, folder)
    if site.common.path.is_dir():  # the common model has the same features
        export.store_detector(site.common.path, detector)

    site_images = _as_tested(site_images, model.card, is_unseen)
    seen = SeenImages.of(site_images)
    if len(site_images.test):
        require_no_foreign_files(folder, "Move that file")
        evaluation = scored.evaluate(site_images.test, detector)
        evaluation.cohorts = seen.cohorts()
        evaluation.write_data(folder)
        evaluation.write_page(folder, model)
    seen.save(folder)  # last, as it marks the folder as complete


def write_simulated_site_files(
    run: Path, simulation: Simulation, stage: Stage, results: Mapping[str, Any]
) -> None:
    """Write each simulated site's files, without the page, and the global model's detector.

    Args:
        run: The run's folder, in which the sites have adopted their models.
        stage: The run's last stage, which scored those models.
        results: What results.json is about to hold.
    """
    round = results["selected_round"]
    if round is None or not isinstance(stage, Federated):
        return
    federation, roster = simulation.federation, simulation.roster
    members = [member for member in roster.clients if stage.serves(member)]
    folders = {member.index: simulated_folder(run, member.index) for member in members}
    load_global = cache(partial(load_global_model, run, results, data=None, trust=True))

    global_detector = None
    if results["global_model"]:
        # Tuning that stays at the sites gives them other features than the global model's.
        shares_features = round == 0 or all(map(stage.shares_all, members))
        sources = folders.values() if shares_features else ()
        kept_outputs = [folder.outputs(stage.folder, round) for folder in sources]
        card = Card.model_validate(results["global_model"]["card"])
        pooled = SiteImages.of_all(federation, stage.unseen)
        global_detector = _fit_detector(
            ScoredModel(card, load_global, pooled, kept_outputs), run / SITES
        )

    for index, folder in folders.items():
        card = client_card(stage.blueprints[index], roster, results, index)
        site_images = SiteImages.of_client(federation.images, federation.clients[index])
        load_model = load_global if card.client is None else _loader_of(folder.path)
        scored = ScoredModel(card, load_model, site_images, [folder.outputs(stage.folder, round)])
        detector = global_detector if card.client is None else _fit_detector(scored, folder.path)

        site_images = _as_tested(site_images, card, index in stage.unseen)
        folder.remove_evaluation()  # of a shorter run, which this one extends
        if len(site_images.test):
            with _only_warning(f"{folder.path} gets no predictions."):
                scored.evaluate(site_images.test, detector).write_data(folder.path)
        if not simulation.settings.dataset.is_benchmark:  # which can always be read again
            SeenImages.of(site_images).save(folder.path)


def _fit_detector(scored: ScoredModel, folder: Path) -> Detector | None:
    """Fit a model's detector of unfamiliar images, if it can have one, and store it in `folder`."""
    detector = None
    with _only_warning(f"The model in {folder} cannot tell unfamiliar images."):
        detector = scored.fit_detector()
    export.store_detector(folder, detector)
    return detector


def _loader_of(folder: Path) -> Callable[[], Classifier]:
    """Return a function that loads, at most once, the model that this run has put in `folder`."""
    return cache(lambda: Classifier(*export.read_export(folder), trust=True))


def _as_tested(site_images: SiteImages, card: Card, is_unseen: bool) -> SiteImages:
    """Make all of an unseen site's images test images, if the model is the global one.

    Args:
        card: Describes the model that serves the site.
        is_unseen: Whether the site was held out of training. A personal model adapts even then.
    """
    if card.client is not None or not is_unseen:
        return site_images
    everything = site_images.train + site_images.val + site_images.test
    return SiteImages(site_images.images, Shard.empty(), Shard.empty(), everything)


@contextmanager
def _only_warning(consequence: str) -> Iterator[None]:
    """Turn an error inside into a warning that begins with `consequence`, so the run is kept."""
    try:
        yield
    except FedNASError as error:
        log.warning("%s %s", consequence, error)
