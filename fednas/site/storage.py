"""What a site has: its images, and a folder with its personal tensors and its scored models.

A site is one hospital, or one simulated client. Its personal tensors are those that it never sends.
A run is a list of stages, each of some rounds; `stage` here is the name of a stage's subfolder.
Files go by stage and round, and no task changes an earlier round's, so a task may come twice.
"""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError

from fednas.atomic import publish, write_bytes
from fednas.data.images import ImageSet, Pixels, Shard
from fednas.data.splits import Client
from fednas.errors import Damaged
from fednas.evaluation.cases import patient_numbers
from fednas.site.messages import Arrays, packed, unpacked
from fednas.tensors import Tensors

SITES = "sites"
CARD = "model.json"  # describes the site's model, as in an export
WEIGHTS = "model.safetensors"
COMMON = "common"  # a folder with the common model, where the coordinator cannot hold it
DETECTOR = "familiar.safetensors"  # by which a model tells unfamiliar images
SEEN = "seen-images.safetensors"  # by which an evaluation leaves out the training images
PREDICTIONS = "predictions.csv"
EVALUATION = "evaluation.json"
PAGE = "report.html"
EARLIER_KEPT = 2  # versions of the personal tensors, since a resumed run may go back a round


@dataclass(frozen=True)
class SiteFolder:
    """The folder in which one site keeps its tensors and models."""

    path: Path

    @property
    def common(self) -> "SiteFolder":
        """The subfolder in which the site keeps the model that all sites share."""
        return SiteFolder(self.path / COMMON)

    def put(self, stage: str, round: int, tensors: Tensors) -> str:
        """Store a round's personal tensors, and return the reference by which tasks name them."""
        reference = f"{round}-{tensors.sha256()}"
        write_bytes(self._file(stage, "personal", reference), packed(tensors.arrays()))
        return reference

    def get(self, stage: str, reference: str) -> Tensors:
        """Load the personal tensors that `put` gave that `reference`, or raise `Damaged`."""
        path = self._file(stage, "personal", reference)
        with suppress(OSError, SafetensorError):
            tensors = Tensors.of_arrays(unpacked(path.read_bytes()))
            if reference.endswith(f"-{tensors.sha256()}"):
                return tensors
        raise Damaged(path)

    def has(self, stage: str, reference: str) -> bool:
        """Tell whether the personal tensors that `put` gave that `reference` are here and whole."""
        with suppress(Damaged):
            return self.get(stage, reference) is not None
        return False

    def drop_personal(self, stage: str, before: int, needed: set[str | None]) -> None:
        """Delete the personal tensors from before round `before`, except the latest two versions.

        Args:
            needed: References of further versions to keep.
        """
        files = self._files(stage, "personal")
        earlier = sorted((name for name in files if _round_of(name) < before), key=_round_of)
        for reference in set(earlier[:-EARLIER_KEPT]) - needed:
            files[reference].unlink(missing_ok=True)

    def store_scored(self, stage: str, round: int, model: Tensors, selected: int | None) -> None:
        """Store the `model` that was scored in that round, and delete those of other rounds.

        Args:
            selected: An earlier round, the best so far, whose model stays too.
        """
        self._drop(stage, "scored", selected)
        content = packed(model.arrays())
        name = f"{round}-{hashlib.sha256(content).hexdigest()}"
        # One that a power cut damages is scored again, so it need not wait for the disk.
        write_bytes(self._file(stage, "scored", name), content, durable=False)

    def put_outputs(self, stage: str, round: int, arrays: Arrays, selected: int | None) -> None:
        """Store that round's logits and features of single images, and delete other rounds'.

        Args:
            selected: An earlier round, the best so far, whose outputs stay too.
        """
        self._drop(stage, "outputs", selected)
        write_bytes(self._file(stage, "outputs", str(round)), packed(arrays), durable=False)

    def outputs(self, stage: str, round: int) -> Arrays:
        """Load what `put_outputs` stored for that round, or return {} if that is lost."""
        with suppress(OSError, SafetensorError):
            return unpacked(self._file(stage, "outputs", str(round)).read_bytes())
        return {}

    def adopt(self, stage: str, round: int, card: Mapping[str, Any], spare: int | None) -> bool:
        """Make the model that was scored in that round the site's final one.

        Args:
            card: The model's description, for model.json.
            spare: Another round whose scored model stays, as a longer run may select it.

        Returns:
            False if that model is not here, or is damaged.
        """
        scored = {"stage": stage, "round": round}
        checksums = {
            path: name.partition("-")[2]
            for name, path in self._files(stage, "scored").items()
            if _round_of(name) == round
        }
        with suppress(OSError, ValueError, KeyError, TypeError):  # it may be adopted already
            current_card = json.loads((self.path / CARD).read_bytes())
            if current_card["scored"] == scored:
                checksums[self.path / WEIGHTS] = current_card["sha256"][WEIGHTS]
        for path, sha256 in checksums.items():
            if path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == sha256:
                if path.name != WEIGHTS:  # these describe the model that it replaces
                    for name in (SEEN, DETECTOR):
                        (self.path / name).unlink(missing_ok=True)
                    self.remove_evaluation()
                fields = {**card, "scored": scored, "sha256": {WEIGHTS: sha256}}
                write_bytes(self.path / CARD, json.dumps(fields, indent=1).encode())
                publish(path, self.path / WEIGHTS)
                self._drop(stage, "scored", spare)
                return True
        return False

    def remove_evaluation(self) -> None:
        """Delete an earlier model's evaluation, but no file of the user's that has such a name."""
        if holds_evaluation(self.path):
            for name in (PAGE, PREDICTIONS, EVALUATION):
                (self.path / name).unlink(missing_ok=True)

    def _drop(self, stage: str, kind: str, kept_round: int | None) -> None:
        """Delete a stage's files of one kind, such as "scored", except those of `kept_round`."""
        for name, path in self._files(stage, kind).items():
            if _round_of(name) != kept_round:
                path.unlink(missing_ok=True)

    def _file(self, stage: str, kind: str, name: str) -> Path:
        """Return the path of a file of one kind, such as "scored". `name` begins with its round."""
        return self.path / stage / f"{kind}-{name}.safetensors"

    def _files(self, stage: str, kind: str) -> dict[str, Path]:
        """Find a stage's files of one kind, such as "scored", by the names that `_file` takes."""
        paths = (self.path / stage).glob(f"{kind}-*.safetensors")
        return {path.stem.partition("-")[2]: path for path in paths}


@dataclass(frozen=True)
class Holdings:
    """What the sites that one worker serves have. The coordinator's code never looks inside."""

    pixels: Pixels
    clients: dict[int, Client]  # each site's splits, by its number
    run: Path  # the run's folder, or a real site's own
    weights: Path | None = None  # the user's own file of pretrained weights
    simulated: bool = True
    min_images: int = 1  # that any figure or total must cover
    secure: bool = False  # whether anything but scores may only leave under masks
    groups: np.ndarray | None = None  # the patient of each row of `pixels`, or ""

    def folder(self, site: int) -> SiteFolder:
        """Return the folder of the site with that number."""
        return simulated_folder(self.run, site) if self.simulated else SiteFolder(self.run)

    def patients(self, shard: Shard) -> np.ndarray:
        """Return a number from 0 for each of a shard's images, equal for one patient's."""
        if self.groups is None:
            return np.arange(len(shard))
        return patient_numbers(self.groups[shard.rows])

    def min_images_of(self, site: int) -> int:
        """Return the fewest images that a figure from the site with that number must cover.

        For the dataset's own test set, which has nothing to protect, that is 1.
        """
        return self.min_images if self.clients[site].is_real or not self.simulated else 1


def simulated_folder(run: Path, index: int) -> SiteFolder:
    """Return the folder of the simulated site number `index`, inside the folder of its `run`."""
    return SiteFolder(run / SITES / str(index))


def holds_evaluation(folder: Path) -> bool:
    """Tell whether a folder has an evaluation.json that FedNAS wrote."""
    with suppress(OSError, ValueError, TypeError, RecursionError):
        return "by_patient" in json.loads((folder / EVALUATION).read_bytes())
    return False


def all_groups(images: ImageSet) -> np.ndarray | None:
    """Name the patient of every image of a dataset, or return None if it names no patients."""
    for names in (images.stated_groups, images.guessed_groups):
        if names is not None:
            return groups_of(images, np.arange(len(names)))
    return None


def groups_of(images: ImageSet, rows: np.ndarray) -> np.ndarray:
    """Return the patient's id for each of those `rows` of a dataset, or "" where it names none."""
    if images.stated_groups is None and images.guessed_groups is None:
        return np.full(len(rows), "", object)
    groups = np.array([images.provenance(row).group for row in rows], object)
    owners = images.owners  # each image's site
    guessed = images.guessed_groups  # from the files' names
    if owners is not None and guessed is not None and len(set(owners[rows])) > 1:
        is_guess = guessed[rows] != ""  # which holds only within its site
        groups[is_guess] = owners[rows][is_guess] + "/" + groups[is_guess]
    return groups


def _round_of(name: str) -> int:
    """Return the round with which a stored file's name begins, such as 3 for "3-checksum"."""
    return int(name.partition("-")[0])
