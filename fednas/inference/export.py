"""An exported model's folder: a card, the weights, and the same network as ONNX."""

import hashlib
import json
import logging
from pathlib import Path
from typing import Any

import safetensors.numpy
import safetensors.torch
from torch import nn

from fednas.atomic import write_bytes
from fednas.errors import Damaged, FedNASError
from fednas.inference.card import FORMAT, Card
from fednas.site.origin import shareable
from fednas.site.storage import CARD, WEIGHTS
from fednas.store import migrate
from fednas.store.files import reading, write_json
from fednas.tensors import Tensors

ONNX = "model.onnx"

log = logging.getLogger(__name__)


def write_export(card: Card, network: nn.Module, folder: Path) -> Path:
    from fednas.models.onnx_file import to_onnx, with_card  # takes seconds to import

    card = card.model_copy(update={"origin": tuple(shareable(card.origin))})
    arrays = Tensors.of(network.state_dict()).arrays()
    # The weights may be copied alone, and given as `pretrained`.
    metadata = {"origin": json.dumps(card.origin)} if card.origin else None
    model = to_onnx(network, card.preprocessing.channels, card.preprocessing.size)
    files = {WEIGHTS: safetensors.numpy.save(arrays, metadata)}
    return write_files(card, files | {ONNX: with_card(model, json.dumps(card.stored()))}, folder)


def write_files(card: Card, files: dict[str, bytes], folder: Path) -> Path:
    _refuse_foreign_files(folder)
    if card.int8 and "scored" in (_card_fields(folder) or {}):
        raise FedNASError(f"{folder} holds a site's only float model. Choose another --out.")
    # The card goes first: it marks the folder as ours, and its checksums expose a write cut short.
    checksums = {name: _sha256(content) for name, content in files.items()}
    write_json(folder / CARD, card.stored() | {"sha256": checksums})
    if WEIGHTS not in files:
        (folder / WEIGHTS).unlink(missing_ok=True)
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


def exported_client(folder: Path) -> str | None:
    """Tell whose model an export holds, without reading its weights."""
    return (_card_fields(folder) or {}).get("client")


def _refuse_foreign_files(folder: Path) -> None:
    """An earlier export may be replaced, and nothing else."""
    if folder.exists() and not folder.is_dir():
        raise FedNASError(f"{folder} is a file, and an export is a folder. Choose another --out.")
    taken = [name for name in (CARD, WEIGHTS, ONNX) if (folder / name).exists()]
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


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
