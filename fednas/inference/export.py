"""An exported model's folder: a card, the weights, and the same network as ONNX."""

import hashlib
import json
import logging
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors.numpy
import safetensors.torch

from fednas.atomic import write_bytes
from fednas.errors import Damaged, FedNASError
from fednas.evaluation.unfamiliar import Detector
from fednas.inference.card import FORMAT, Card
from fednas.inference.classifier import Classifier, without_detector
from fednas.site.origin import shareable
from fednas.site.storage import CARD, DETECTOR, WEIGHTS
from fednas.store import migrate
from fednas.store.files import reading, write_json
from fednas.tensors import Tensors

if TYPE_CHECKING:
    import onnx

ONNX, UNFAMILIARITY = "model.onnx", "unfamiliarity"
WITH_DETECTOR = f"An image is unfamiliar where the output {UNFAMILIARITY} is above 1."
DETECTOR_FORMAT = "1"

log = logging.getLogger(__name__)


def write_export(model: Classifier, folder: Path) -> Path:
    from fednas.models.onnx_file import with_card  # takes seconds to import

    card, arrays = card_to_share(model), Tensors.of(model.network.state_dict()).arrays()
    # The weights may be copied alone, and given as `pretrained`.
    metadata = {"origin": json.dumps(card.origin)} if card.origin else None
    files = {WEIGHTS: safetensors.numpy.save(arrays, metadata)}
    files[ONNX] = with_card(graph_of(model), json.dumps(card.stored()))
    if model.detector:
        files[DETECTOR] = _packed(model.detector)
    return write_files(card, files, folder)


def card_to_share(model: Classifier) -> Card:
    """Give a model's card as an export has it."""
    card = model.card
    changes: dict[str, Any] = {"origin": tuple(shareable(card.origin))}
    changes["unfamiliar"] = WITH_DETECTOR if model.detector else without_detector(card)
    if card.private:  # an earlier release's card may hold what its ε does not cover
        changes |= {"origin": (), "test_accuracy": None, "warnings": ()}
    return card.model_copy(update=changes)


def graph_of(model: Classifier) -> "onnx.ModelProto":
    """Give a model's network as ONNX, with any score of unfamiliar images as a second output."""
    from fednas.models.onnx_file import OUTPUT, to_onnx  # takes seconds to import

    shape = model.card.preprocessing.channels, model.card.preprocessing.size
    if model.detector is None:
        return to_onnx(model.network, *shape)
    with model.detector.attached_to(model.network):
        return to_onnx(model.network, *shape, (OUTPUT, UNFAMILIARITY))


def write_files(card: Card, files: dict[str, bytes], folder: Path) -> Path:
    _refuse_foreign_files(folder)
    if "scored" in (_card_fields(folder) or {}) and (card.int8 or card.operating_point):
        raise FedNASError(f"{folder} holds a site's model as it was scored. Choose another --out.")
    # The card goes first: it marks the folder as ours, and its checksums expose a write cut short.
    checksums = {name: _sha256(content) for name, content in files.items()}
    write_json(folder / CARD, card.stored() | {"sha256": checksums})
    for name in {WEIGHTS, DETECTOR} - files.keys():
        (folder / name).unlink(missing_ok=True)
    for name, content in files.items():
        write_bytes(folder / name, content)
    for warning in card.warnings:
        log.warning("%s", warning)
    return folder


def read_export(folder: Path) -> tuple[Card, Any]:
    """With its tensors, or with the bytes of an int8 model's ONNX file."""
    if (fields := _card_fields(folder)) is None:
        raise Damaged(folder / CARD, "If it is from FedNAS, export it again.")
    migrate.require_format(fields.get("format"), [FORMAT], folder / CARD)
    known = {name: value for name, value in fields.items() if name in Card.model_fields}
    name = ONNX if (card := Card.from_json(known, folder / CARD)).int8 else WEIGHTS
    with reading(folder / name, "Copy or export it again."):
        if _sha256(content := (folder / name).read_bytes()) != fields["sha256"][name]:
            raise ValueError("another checksum")
        return card, content if card.int8 else safetensors.torch.load(content)


def store_detector(folder: Path, detector: Detector | None) -> None:
    """Put a detector beside a site's model, or remove that of an earlier one."""
    if detector:
        write_bytes(folder / DETECTOR, _packed(detector))
    else:
        (folder / DETECTOR).unlink(missing_ok=True)


def read_detector(folder: Path) -> Detector | None:
    """Give the detector in a model's folder. One that an export's card lists must be whole."""
    path, checksum = folder / DETECTOR, (_card_fields(folder) or {}).get("sha256", {}).get(DETECTOR)
    if not (checksum or path.exists()):
        return None
    with reading(path, "Copy or export it again."):
        if checksum not in (None, _sha256(content := path.read_bytes())):
            raise ValueError("another checksum")
        return Detector(**safetensors.torch.load(content))


def scored_in(folder: Path) -> tuple[str, int]:
    """Give the stage and the round in which a site's model was scored."""
    scored = (_card_fields(folder) or {}).get("scored", {})
    return scored.get("stage", ""), scored.get("round", 0)


def exported_client(folder: Path) -> str | None:
    """Tell whose model an export holds, without reading its weights."""
    return (_card_fields(folder) or {}).get("client")


def _refuse_foreign_files(folder: Path) -> None:
    """An earlier export may be replaced, and nothing else."""
    if folder.exists() and not folder.is_dir():
        raise FedNASError(f"{folder} is a file, and an export is a folder. Choose another --out.")
    taken = [name for name in (CARD, WEIGHTS, ONNX, DETECTOR) if (folder / name).exists()]
    if taken and _card_fields(folder) is None:
        raise FedNASError(
            f"{folder} is no FedNAS export, and its {taken[0]} would be replaced. "
            "Choose another --out."
        )


def _card_fields(folder: Path) -> dict[str, Any] | None:
    try:
        fields = json.loads((folder / CARD).read_bytes())
    except (FileNotFoundError, ValueError, RecursionError):
        return None
    return fields if isinstance(fields, dict) and "fednas" in fields else None


def _packed(detector: Detector) -> bytes:
    return safetensors.torch.save(asdict(detector), {"format": DETECTOR_FORMAT})


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
