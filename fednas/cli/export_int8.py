"""`fednas export --int8`: finding the images to calibrate and test on, in a run or at a site."""

import os
from contextlib import chdir
from pathlib import Path

from fednas.config import literal
from fednas.errors import FedNASError
from fednas.inference.classifier import Classifier
from fednas.inference.int8 import Int8Classifier, as_int8
from fednas.inference.replay import dealt_again
from fednas.store.stored import RESULTS, StoredRun
from fednas.study.participant import Participant
from fednas.study.records import STUDY, JoinedStudy


def quantised(
    model: Classifier, folder: Path, data: str | None, trust: bool
) -> tuple[Int8Classifier, float]:
    """With the float model's accuracy on the same images."""
    if (folder / STUDY).is_file():
        site = _site(folder, data, trust)
        return as_int8(model, site.pixels.open(), [site.client], site.client.test)
    if not (folder / RESULTS).is_file() or StoredRun(folder).results.get("simulated") is False:
        raise FedNASError(
            f"--int8 needs training and test images, and {folder} has none. Give the folder of a "
            "simulated run, or the out= of a site's `fednas join`."
        )
    why = "--int8 is calibrated and tested on the run's data."
    federation = dealt_again(StoredRun(folder), data, trust, why).federation
    clients = [each for each in federation.clients if model.card.client in (None, each.id)]
    unseen = {each["id"] for each in StoredRun(folder).results["clients"] if each.get("unseen")}
    clients = [each for each in clients if each.id not in unseen] or clients
    test = sum((each.test for each in clients), federation.test)
    return as_int8(model, federation.images.pixels.open(), clients, test)


def _site(folder: Path, data: str | None, trust: bool) -> Participant:
    """As it took part. It refuses images that are not those of the study."""
    joined = JoinedStudy.of(folder)
    rules, working_folder = joined.rules, joined.working_folder
    settings = [each for each in rules.settings if each.lstrip("+").startswith("dataset")]
    if data:
        settings.append(f"dataset.root={literal(os.path.abspath(os.path.expanduser(data)))}")
    if not trust and any("_target_" in each for each in settings):
        raise FedNASError(f"{folder} reads its images with code of its own. Add --trust.")
    own = rules.model_copy(update={"settings": tuple(settings), "trust": trust})
    site = Participant("site", folder.absolute(), own, joined)
    with chdir(working_folder if os.path.isdir(working_folder) else "."):
        site.accept(joined.config)
    return site
