"""`fednas export DIR`: write a run's model as safetensors and ONNX."""

import re
from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

import fednas
from fednas.console import printable
from fednas.store.identity import checksum


def model_parser(command: str, description: str) -> ArgumentParser:
    """`fednas predict` is told in the same way which model to take."""
    parser = ArgumentParser(f"fednas {command}", description=description)
    parser.add_argument("folder", metavar="DIR", help="a finished run's folder, or an exported one")
    parser.add_argument("--client", metavar="ID", help="that client's own model, as it was scored")
    parser.add_argument("--data", metavar="PATH", help="where the run's dataset.root has moved to")
    parser.add_argument("--trust", action="store_true", help="let DIR import code of your own")
    return parser


def main(arguments: Sequence[str]) -> int:
    parser = model_parser("export", "Write a model as safetensors and ONNX.")
    parser.add_argument("--out", metavar="DIR", help="by default DIR/export, or client-ID in that")
    parser.add_argument("--int8", action="store_true", help="int8 weights; needs the run's data")
    given = parser.parse_args(arguments)
    model = fednas.load_model(given.folder, given.client, data=given.data, trust=given.trust)
    source, before = Path(given.folder).expanduser(), None
    if given.int8:
        from fednas.cli.export_int8 import quantised  # brings in Lightning, which takes seconds

        model, before = quantised(model, source, given.data, given.trust)
    card = model.card
    folder = model.export(given.out or f"{_default_out(source, card.client)}{'-int8' * card.int8}")
    owner = "the global model" if card.client is None else f"the model of client {card.client!r}"
    score = "" if card.test_accuracy is None else f", test accuracy {card.test_accuracy:.2%}"
    score += "" if before is None else f" in int8 and {before:.2%} in float"
    cost = f", {card.megabytes:.3g} MB, {card.latency_ms:.3g} ms" if card.latency_ms else ""
    name = (card.network.genotype or {}).get("text") if card.network.name == "backbone" else None
    facts = f"{printable(name or card.network.name)}, round {card.round}{score}{cost}"
    print(f"Exported {owner} ({facts}) to {folder}")
    return 0


def _default_out(run: Path, client: str | None) -> Path:
    if client is None:
        return run / "export"
    # An id may hold a slash, or differ from another only in case, which some systems ignore.
    name = re.sub(r"[^a-z0-9_-]", "_", client.lower())[:40]
    suffix = "" if name == client else f"-{checksum(ascii(client))}"
    return run / "export" / f"client-{name}{suffix}"
