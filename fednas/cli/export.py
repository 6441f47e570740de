"""`fednas export DIR`: write a run's model as safetensors and ONNX."""

import re
from collections.abc import Sequence
from pathlib import Path

from fednas.cli.model_options import chosen_model, model_parser
from fednas.console import printable
from fednas.store.identity import checksum


def main(arguments: Sequence[str]) -> int:
    parser = model_parser("export", "Write a model as safetensors and ONNX.")
    parser.add_argument(
        "--out", metavar="DIR", help="where to write; DIR/export or DIR/export/client-ID by default"
    )
    options = parser.parse_args(arguments)
    model = chosen_model(options)
    card = model.card
    folder = model.export(options.out or _default_out(Path(options.folder), card.client))
    owner = "the global model" if card.client is None else f"the model of client {card.client!r}"
    score = "" if card.test_accuracy is None else f", test accuracy {card.test_accuracy:.2%}"
    facts = f"{printable(card.network.name)}, round {card.round}{score}"
    print(f"Exported {owner} ({facts}) to {folder}")
    return 0


def _default_out(run: Path, client: str | None) -> Path:
    if client is None:
        return run / "export"
    # An id may hold a slash, or differ from another only in case, which some systems ignore.
    name = re.sub(r"[^a-z0-9_-]", "_", client.lower())[:40]
    suffix = "" if name == client else f"-{checksum(ascii(client))}"
    return run / "export" / f"client-{name}{suffix}"
