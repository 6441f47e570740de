"""What a site has: its images, and a folder with its personal tensors and its scored models.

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
CARD, WEIGHTS = "model.json", "model.safetensors"  # as in an export
COMMON = "common"  # a folder with the common model, where the coordinator cannot hold it
DETECTOR = "familiar.safetensors"  # by which a model tells unfamiliar images
SEEN = "seen-images.safetensors"  # by which an evaluation leaves out the training images
PREDICTIONS, EVALUATION, PAGE = "predictions.csv", "evaluation.json", "report.html"
EARLIER_KEPT = 2  # versions of the personal tensors, since a resumed run may go back a round


@dataclass(frozen=True)
class SiteFolder:
    path: Path

    @property
    def common(self) -> "SiteFolder":
        return SiteFolder(self.path / COMMON)

    def put(self, stage: str, round: int, tensors: Tensors) -> str:
        """Keep personal tensors. Gives the reference by which a later task names them."""
        reference = f"{round}-{tensors.sha256()}"
        write_bytes(self._file(stage, "personal", reference), packed(tensors.arrays()))
        return reference

    def get(self, stage: str, reference: str) -> Tensors:
        path = self._file(stage, "personal", reference)
        with suppress(OSError, SafetensorError):
            tensors = Tensors.of_arrays(unpacked(path.read_bytes()))
            if reference.endswith(f"-{tensors.sha256()}"):
                return tensors
        raise Damaged(path)

    def has(self, stage: str, reference: str) -> bool:
        with suppress(Damaged):
            return self.get(stage, reference) is not None
        return False

    def drop_personal(self, stage: str, before: int, needed: set[str | None]) -> None:
        files = self._files(stage, "personal")
        earlier = sorted((each for each in files if _round(each) < before), key=_round)
        for reference in set(earlier[:-EARLIER_KEPT]) - needed:
            files[reference].unlink(missing_ok=True)

    def put_scored(self, stage: str, round: int, model: Tensors, selected: int | None) -> None:
        self._drop(stage, "scored", selected)
        content = packed(model.arrays())
        name = f"{round}-{hashlib.sha256(content).hexdigest()}"
        # One that a power cut damages is scored again, so it need not wait for the disk.
        write_bytes(self._file(stage, "scored", name), content, durable=False)

    def put_outputs(self, stage: str, round: int, arrays: Arrays, selected: int | None) -> None:
        """Keep what that round's model gave for single images, until another round is selected."""
        self._drop(stage, "outputs", selected)
        write_bytes(self._file(stage, "outputs", str(round)), packed(arrays), durable=False)

    def outputs(self, stage: str, round: int) -> Arrays:
        """Give what `put_outputs` kept, or nothing if it is lost."""
        with suppress(OSError, SafetensorError):
            return unpacked(self._file(stage, "outputs", str(round)).read_bytes())
        return {}

    def adopt(self, stage: str, round: int, card: Mapping[str, Any], spare: int | None) -> bool:
        """Make that round's model the site's own. False if it is not here."""
        scored = {"stage": stage, "round": round}
        files = self._files(stage, "scored")
        found = [(files[name], name.partition("-")[2]) for name in files if _round(name) == round]
        with suppress(OSError, ValueError, KeyError, TypeError):
            if (before := json.loads((self.path / CARD).read_bytes()))["scored"] == scored:
                found.append((self.path / WEIGHTS, before["sha256"][WEIGHTS]))
        for path, sha256 in found:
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

    def _drop(self, stage: str, kind: str, but: int | None) -> None:
        for name, path in self._files(stage, kind).items():
            if _round(name) != but:
                path.unlink(missing_ok=True)

    def _file(self, stage: str, kind: str, name: str) -> Path:
        return self.path / stage / f"{kind}-{name}.safetensors"

    def _files(self, stage: str, kind: str) -> dict[str, Path]:
        paths = (self.path / stage).glob(f"{kind}-*.safetensors")
        return {path.stem.partition("-")[2]: path for path in paths}


@dataclass(frozen=True)
class Holdings:
    """What the sites that one worker serves have. The coordinator's code never looks inside."""

    pixels: Pixels
    clients: dict[int, Client]
    run: Path  # the run's folder, or a real site's own
    weights: Path | None = None  # the user's own file of pretrained weights
    simulated: bool = True
    min_images: int = 1  # that any figure or total must cover
    secure: bool = False  # whether anything but scores may only leave under masks
    groups: np.ndarray | None = None  # the patient of each row of `pixels`, or ""

    def folder(self, site: int) -> SiteFolder:
        return simulated_folder(self.run, site) if self.simulated else SiteFolder(self.run)

    def patients(self, shard: Shard) -> np.ndarray:
        """Number those images' patients from 0."""
        if self.groups is None:
            return np.arange(len(shard))
        return patient_numbers(self.groups[shard.rows])

    def min_images_of(self, site: int) -> int:
        """Give that site's `min_images`. The dataset's own test set has nothing to protect."""
        return self.min_images if self.clients[site].is_real or not self.simulated else 1


def simulated_folder(run: Path, index: int) -> SiteFolder:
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
    """Name the patient of each of those rows, or give "" where the data names none."""
    if images.stated_groups is None and images.guessed_groups is None:
        return np.full(len(rows), "", object)
    groups = np.array([images.provenance(row).group for row in rows], object)
    owners, guessed = images.owners, images.guessed_groups
    if owners is not None and guessed is not None and len(set(owners[rows])) > 1:
        is_guess = guessed[rows] != ""  # which holds only within its site
        groups[is_guess] = owners[rows][is_guess] + "/" + groups[is_guess]
    return groups


def _round(name: str) -> int:
    return int(name.partition("-")[0])
