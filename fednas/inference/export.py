"""Writes and reads an exported model: a folder with its card, its weights and its ONNX graph.

The card (model.json) describes the model, and holds the other files' checksums. A site (a hospital,
or a simulated client) keeps its model in the same form, without the graph. A `Detector` tells
images that are unlike the model's training images, and is stored beside the weights.
"""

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
from fednas.inference.classifier import Classifier, explain_missing_detector
from fednas.site.origin import shareable
from fednas.site.storage import CARD, DETECTOR, WEIGHTS
from fednas.store import migrate
from fednas.store.files import reading, write_json
from fednas.tensors import Tensors

if TYPE_CHECKING:
    import onnx

ONNX = "model.onnx"
UNFAMILIARITY = "unfamiliarity"  # the graph's second output
WITH_DETECTOR = f"An image is unfamiliar where the output {UNFAMILIARITY} is above 1."
DETECTOR_FORMAT = "1"
RESTORE = "Copy or export it again."

log = logging.getLogger(__name__)


def write_export(model: Classifier, folder: Path) -> Path:
    """Write a float model's card, weights, ONNX graph and any detector. Returns `folder`."""
    from fednas.models.onnx_file import with_card  # takes seconds to import

    card = shareable_card(model)
    graph = build_graph(model)
    onnx_file = with_card(graph, json.dumps(card.stored()))
    if card.megabytes and card.megabytes < len(onnx_file) / 1e6:
        # The run measured for its sites' models, and only the global one has a detector.
        card, onnx_file = embed_card_with_size(card, graph)
    # The weights may be copied alone, and given as `pretrained`.
    metadata = {"origin": json.dumps(card.origin)} if card.origin else None
    arrays = Tensors.of(model.network.state_dict()).arrays()
    files = {WEIGHTS: safetensors.numpy.save(arrays, metadata), ONNX: onnx_file}
    if model.detector:
        files[DETECTOR] = _serialise(model.detector)
    return write_files(card, files, folder)


def shareable_card(model: Classifier) -> Card:
    """Return a model's card as an export has it, for a file that other people may get."""
    card = model.card
    changes: dict[str, Any] = {"origin": tuple(shareable(card.origin))}
    changes["unfamiliar"] = WITH_DETECTOR if model.detector else explain_missing_detector(card)
    if card.private:  # an earlier release's card may hold what its ε does not cover
        changes |= {"origin": (), "test_accuracy": None, "warnings": ()}
    return card.model_copy(update=changes)


def build_graph(model: Classifier) -> "onnx.ModelProto":
    """Return a model's network as ONNX, with any detector's score as a second output."""
    from fednas.models.onnx_file import OUTPUT, to_onnx  # takes seconds to import

    steps = model.card.preprocessing
    if model.detector is None:
        return to_onnx(model.network, steps.channels, steps.size)
    with model.detector.attached_to(model.network):
        return to_onnx(model.network, steps.channels, steps.size, (OUTPUT, UNFAMILIARITY))


def embed_card_with_size(card: Card, graph: "onnx.ModelProto") -> tuple[Card, bytes]:
    """Return the card with the size of its ONNX file, and that file, which holds the card."""
    from fednas.models.onnx_file import with_card  # takes seconds to import

    content = graph.SerializeToString()
    for _ in range(3):  # stating the size changes it
        card = card.model_copy(update={"megabytes": len(content) / 1e6})
        content = with_card(graph, json.dumps(card.stored()))
    return card, content


def write_files(card: Card, files: dict[str, bytes], folder: Path) -> Path:
    """Write an export's card and its other `files`, given by name. Returns `folder`."""
    _refuse_foreign_files(folder)
    is_site_folder = "scored" in _read_card_fields(folder)
    if is_site_folder and (card.int8 or card.operating_point):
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
    """Read the model in an export's or a site's folder, and check it against its checksum.

    Returns:
        Its card, and its `state_dict`. For an int8 model, the bytes of its ONNX file instead.
    """
    fields = _read_card_fields(folder)
    if not fields:
        raise Damaged(folder / CARD, "If it is from FedNAS, export it again.")
    migrate.require_format(fields.get("format"), [FORMAT], folder / CARD)
    card_fields = {name: value for name, value in fields.items() if name in Card.model_fields}
    card = Card.from_json(card_fields, folder / CARD)
    name = ONNX if card.int8 else WEIGHTS
    with reading(folder / name, RESTORE):
        content = (folder / name).read_bytes()
        if _sha256(content) != fields["sha256"][name]:
            raise ValueError("another checksum")
        return card, content if card.int8 else safetensors.torch.load(content)


def store_detector(folder: Path, detector: Detector | None) -> None:
    """Write a detector beside the model in `folder`. For None, remove an earlier model's."""
    if detector:
        write_bytes(folder / DETECTOR, _serialise(detector))
    else:
        (folder / DETECTOR).unlink(missing_ok=True)


def attach_detector(model: Classifier, folder: Path) -> Classifier:
    """Give `model` the detector that lies in `folder`, if there is one, and return the model.

    A detector that an export's card lists must be there, and be whole.
    """
    path = folder / DETECTOR
    with reading(path, RESTORE):
        checksum = _read_card_fields(folder).get("sha256", {}).get(DETECTOR)
        if checksum or path.exists():
            content = path.read_bytes()
            model.detector = Detector(**safetensors.torch.load(content))
            if checksum not in (None, _sha256(content)) or not model.detector.fits(model.network):
                raise ValueError("it is another model's detector")
    return model


def read_scored_round(folder: Path) -> tuple[str, int]:
    """Return the stage's name and the round in which the model in a site's folder was scored."""
    scored = _read_card_fields(folder).get("scored", {})
    return scored.get("stage", ""), scored.get("round", 0)


def read_client_id(folder: Path) -> str | None:
    """Return the id of the client whose model an export holds, or None for a global model."""
    return _read_card_fields(folder).get("client")


def _refuse_foreign_files(folder: Path) -> None:
    """Refuse a folder in which an export would replace anything but an earlier export."""
    if folder.exists() and not folder.is_dir():
        raise FedNASError(f"{folder} is a file, and an export is a folder. Choose another --out.")
    taken = [name for name in (CARD, WEIGHTS, ONNX, DETECTOR) if (folder / name).exists()]
    if taken and not _read_card_fields(folder):
        raise FedNASError(
            f"{folder} is no FedNAS export, and its {taken[0]} would be replaced. "
            "Choose another --out."
        )


def _read_card_fields(folder: Path) -> dict[str, Any]:
    """Read a folder's model.json. Returns {} if it is missing, damaged or not from FedNAS."""
    try:
        fields = json.loads((folder / CARD).read_bytes())
    except (FileNotFoundError, ValueError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) and "fednas" in fields else {}


def _serialise(detector: Detector) -> bytes:
    """Return a detector's tensors as a safetensors file."""
    return safetensors.torch.save(asdict(detector), {"format": DETECTOR_FORMAT})


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
