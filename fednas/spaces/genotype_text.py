"""Genotypes as text: FedNAS's JSON, DARTS's printed form and published names.

A genotype describes one network. It is a `Genotype` for DARTS's cells, and `Choices` for any other
search space. No text is ever evaluated as code.
"""

import ast
import codecs
import json
import os
import re
import warnings
from pathlib import Path
from typing import Any

from fednas.errors import FedNASError
from fednas.models.space import CELL_KINDS, NODES
from fednas.spaces.choices import Choice, Choices
from fednas.spaces.genotype import PUBLISHED, Genotype

FORMAT = 1  # of the JSON for DARTS's cells
CHOICES_FORMAT = 2  # for the other spaces
MAX_BYTES = 64 * 1024
PRINTED_FIELDS = ("normal", "normal_concat", "reduce", "reduce_concat")
FORMS = f"a genotype.json, {' or '.join(PUBLISHED)}, or DARTS's printed Genotype(...)"
TOO_LARGE = f"A genotype may be {MAX_BYTES // 1024} KB at most, and this is larger. Give {FORMS}."


def to_json(genotype: Genotype | Choices) -> dict[str, Any]:
    """Return the genotype as a dict for JSON, with its format's number."""
    if isinstance(genotype, Choices):
        fields = {"format": CHOICES_FORMAT, "space": genotype.space, "choices": dict(genotype)}
        return fields | {"text": str(genotype)}
    cells = {kind: [list(edge) for edge in getattr(genotype, kind)] for kind in CELL_KINDS}
    return {"format": FORMAT, **cells}


def from_json(fields: Any) -> Any:
    """Read a genotype from parsed JSON, which may also be a results file that holds one."""
    if isinstance(fields, dict) and "genotype" in fields:
        fields = fields["genotype"]
    version = fields.get("format", FORMAT) if isinstance(fields, dict) else FORMAT
    if version not in (FORMAT, CHOICES_FORMAT):
        raise FedNASError(
            f"This genotype has format {version!r:.20}, and this FedNAS reads "
            f"formats {FORMAT} and {CHOICES_FORMAT}. Upgrade FedNAS."
        )
    if version == CHOICES_FORMAT and "choices" in fields:
        return _choices_from_json(fields)
    if not isinstance(fields, dict) or not all(kind in fields for kind in CELL_KINDS):
        raise FedNASError(f"A genotype needs a normal and a reduce cell. Give {FORMS}.")
    if version != FORMAT:
        raise FedNASError(
            f"These cells have format {version}, and this FedNAS reads cells of format {FORMAT}. "
            "Upgrade FedNAS."
        )
    for kind in CELL_KINDS:
        if fields.get(f"{kind}_concat", NODES) not in (NODES, list(NODES)):
            raise FedNASError(f"{kind}_concat must be {list(NODES)}: a cell joins all its nodes.")
    return Genotype(fields["normal"], fields["reduce"])


def _choices_from_json(fields: dict[str, Any]) -> Choices:
    """Check and read the parsed JSON of a genotype of any space but DARTS's."""
    space = fields.get("space")
    choices = fields["choices"]
    is_table = isinstance(choices, dict) and all(
        isinstance(choice, Choice) for choice in choices.values()
    )
    if not (isinstance(space, str) and is_table):
        raise FedNASError(
            "This genotype needs the name of its space, and choices that are words or numbers. "
            "Give a genotype.json as a run wrote it."
        )
    return Choices(space, tuple(choices.items()), str(fields.get("text", "")))


def parse(text: str) -> Any:
    """Read a genotype from JSON text, or from DARTS's printed `Genotype(…)`."""
    if len(text) > MAX_BYTES:
        raise FedNASError(TOO_LARGE)
    try:
        is_json = text.lstrip().startswith("{")
        return from_json(json.loads(text) if is_json else _printed_fields(text))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise FedNASError(f"Cannot read the genotype {text[:60]!r}. Give {FORMS}.") from error


def load(setting: str) -> Any:
    """Read the genotype that the `genotype` setting stands for.

    Args:
        setting: A published name, the path of a file or a run's folder, or the genotype's text.
    """
    for name, genotype in PUBLISHED.items():
        if setting.strip().lower() == name.lower():
            return genotype
    path = os.path.expanduser(setting)
    if os.path.isdir(path):
        path = os.path.join(path, "genotype.json")
    if os.path.isfile(path):
        text = read_text(Path(path))
        try:
            return parse(text)
        except FedNASError as error:
            raise FedNASError(f"{path}: {error}") from error
    if "Genotype" in setting or setting.lstrip().startswith("{"):
        return parse(setting)
    raise FedNASError(f"There is no genotype file {path[:200]!r}. Give {FORMS}.")


def read_text(path: Path) -> str:
    """Read a small genotype file in UTF-8 or UTF-16, and refuse one above `MAX_BYTES`."""
    if path.stat().st_size > MAX_BYTES:
        raise FedNASError(f"{path}: {TOO_LARGE}")
    raw = path.read_bytes()
    is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # PowerShell's `>`
    return raw.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")


def _printed_fields(text: str) -> dict[str | None, Any]:
    """Parse the arguments of a printed `Genotype(…)` into a dict by field name.

    It ignores what comes before that call, such as a name, an import or a log line's time.
    """
    call = re.search(r"\bGenotype\s*\(.*", text.strip(), re.DOTALL)
    with warnings.catch_warnings(action="ignore"):  # Python's remarks on odd literals
        tree = ast.parse(call[0] if call else "", mode="eval")
    match tree.body:
        case ast.Call(func=ast.Name(id="Genotype"), args=values, keywords=keywords):
            nodes: dict[str | None, ast.expr] = dict(zip(PRINTED_FIELDS, values, strict=False))
            nodes.update((keyword.arg, keyword.value) for keyword in keywords)
            return {name: _literal(node) for name, node in nodes.items()}
    raise ValueError("not a call of Genotype")


def _literal(node: ast.expr) -> Any:
    """Return the value of a syntax node that is a literal, or a `range(…)` as a short list."""
    match node:
        case ast.Call(func=ast.Name(id="range"), args=bounds):
            # One more than a cell has is enough to refuse a huge range without building it.
            return list(range(*map(ast.literal_eval, bounds))[: len(NODES) + 1])
    return ast.literal_eval(node)
