"""Hydra's side of the configuration: where `conf/` is, and how its result becomes settings."""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fednas.errors import FedNASError
from fednas.store.files import shallow
from fednas.store.identity import flattened

PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries conf/ and experiments/ inside the package; a clone has them beside it.
HOME = PACKAGE if (PACKAGE / "conf").is_dir() else PACKAGE.parent
CONF, EXPERIMENTS = HOME / "conf", HOME / "experiments"
GLOBAL = "@package _global_"
TEXT_KEYS = (
    *("pretrained", "label"),
    *("out", "genotype", "dataset.root", "dataset.splits_url", "dataset.images_url"),
    *(f"dataset.columns.{name}" for name in ("path", "label", "client", "group", "split")),
    *(f"dataset.{name}" for name in ("columns.image", "images", "ignore", "url", "sheet")),
    *(f"dataset.{name}" for name in ("repository", "subset", "revision", "group", "rename")),
)
# These also take a list of texts. A column's own name may be in brackets, so that needs a comma.
LISTS = {
    "dataset.images": r"\[.*\]",
    "dataset.ignore": r"\[.*\]",
    "dataset.columns.label": r"\[.*,.*\]",
}
TOO_DEEP = (
    "The settings are nested too deeply. Check their brackets, and any YAML file of your own."
)
NOT_A_CHOICE = "Config group override must be"  # Hydra raises this as a plain ValueError


def _register(overrides: Sequence[str]) -> None:
    """Teach Hydra our resolvers, and our presets if one is asked for: they are slow to read."""
    store, known = ConfigStore.instance().store, ConfigStore.instance().repo.get("experiment", ())
    if any("experiment" in each.partition("=")[0] for each in overrides):
        for preset in (path for path in EXPERIMENTS.glob("*.yaml") if path.name not in known):
            store(preset.stem, OmegaConf.load(preset), group="experiment", package="_global_")
    for model in {path.stem for path in CONF.glob("model/*.yaml")} - {"supernet", "derived"}:
        node = {"defaults": [{"override /model@_global_.model": model}]}
        store(model, node, group="baseline_model", package="_global_")
    OmegaConf.register_new_resolver("by", _by, replace=True)
    OmegaConf.register_new_resolver("min", min, replace=True)
    OmegaConf.register_new_resolver("largest", _largest, replace=True)


def _by(choice: str, table: Mapping[str, Any]) -> Any:
    """`${by:${baseline.name},{ditto: 0.001, else: 0.01}}` picks a value by a name."""
    return table[choice] if choice in table else table["else"]


def _largest(values: Any) -> Any:
    """`${largest:${space.sizes}}` picks from a list, and passes anything else on."""
    return max(values) if OmegaConf.is_list(values) and values else values


def composed(overrides: Sequence[str], folder: Path | None = None) -> dict[str, Any]:
    """The resolved configuration that the command line makes of these overrides."""
    return resolved(unresolved(for_hydra(overrides, folder)))


def for_hydra(overrides: Sequence[str], folder: Path | None, sweeping: bool = False) -> list[str]:
    """`folder` holds choices of the user's own."""
    if folder and not folder.is_dir():
        raise FedNASError(f"There is no folder {folder} of your own choices. Check the path.")
    if folder:
        _refuse_hidden_choices(overrides, folder)
    search = [f"hydra.searchpath=[{literal(f'file://{folder.absolute()}')}]"] if folder else []
    return [*(quoted(each, sweeping) for each in overrides), *search]


def _refuse_hidden_choices(overrides: Sequence[str], folder: Path) -> None:
    """Where a user's choice has the name of one of ours, Hydra would silently take ours."""
    files = {path: path.read_text("utf-8", errors="replace") for path in folder.glob("*/*.yaml")}
    for path, content in files.items():
        group, name = path.parent.name, path.stem
        built_in = CONF / group / path.name
        if not built_in.is_file() or built_in.read_text("utf-8") == content:
            continue
        # It is chosen as group=a,b, or by another of the user's files, such as a preset.
        choosing = rf"(?m)(^|[\s/+]){re.escape(group)}(@\S+)?[=:].*\b{re.escape(name)}\b"
        places = [*overrides, *(files[other] for other in files if other != path)]
        if any(re.search(choosing, place) for place in places):
            raise FedNASError(
                f"{group}={name} is built in, and would be used in place of {path}. Rename that "
                f"file, such as to my_{path.name}, and use {group}=my_{name}."
            )


def parsed(written: Sequence[str]) -> list[Override]:
    with explained():
        return OverridesParser.create().parse_overrides(list(written))


def unresolved(written: list[str], with_hydra: bool = False) -> DictConfig:
    _register(written)
    with explained(), initialize_config_dir(str(CONF), version_base="1.3"):
        return compose("config", written, return_hydra_config=with_hydra)


def resolved(config: DictConfig) -> dict[str, Any]:
    with explained():
        return shallow(OmegaConf.to_container(config, resolve=True, throw_on_missing=True))


def quoted(argument: str, sweeping: bool = False) -> str:
    """Quote a path, a genotype or a column's name, which Hydra's parser would reject or alter."""
    key, equals, value = argument.partition("=")
    if not equals or key.lstrip("+") not in TEXT_KEYS or value == "null":
        return argument
    if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":
        return argument
    if (form := LISTS.get(key.lstrip("+"))) and re.fullmatch(form, value):
        lists = re.split(r"(?<=\]),(?=\[)", value)  # a sweep may have several
        return f"{key}={','.join(map(_texts, lists))}"
    is_list = sweeping and key not in ("out", "label") and not re.search(r"Genotype|^\s*\{", value)
    values = value.split(",") if is_list and not Path(value).expanduser().exists() else [value]
    return f"{key}={','.join(map(literal, values))}"


def _texts(written: str) -> str:
    """A list, with each entry as text. One that has quotes of its own is left to Hydra."""
    entries = [each.strip() for each in written[1:-1].split(",")]
    if any(each.startswith(("'", '"')) for each in entries):
        return written
    return f"[{','.join(map(literal, filter(None, entries)))}]"


def literal(text: str) -> str:
    # OmegaConf would read `${` as a reference, and the backslashes before it as escapes.
    text = re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + r"\${", text)
    return QuotedString(text, Quote.single).with_quotes()


@contextmanager
def explained() -> Iterator[None]:
    """Hydra's errors, without their search paths and links."""
    try:
        yield
    except Exception as error:
        from_hydra = isinstance(error, HydraException | OmegaConfBaseException | RecursionError)
        if from_hydra or str(error).startswith(NOT_A_CHOICE):
            raise FedNASError(_advice(error)) from error
        raise


def _advice(error: Exception) -> str:
    message = str(error).strip() or type(error).__name__
    first_line = message.splitlines()[0]
    if isinstance(error, RecursionError) or "maximum recursion depth" in message:
        return TOO_DEEP
    if isinstance(error, MissingConfigException) and error.options and error.missing_cfg_file:
        group, _, choice = error.missing_cfg_file.rpartition("/")
        if group == "hydra/launcher" and choice.startswith(("joblib", "submitit")):
            what = '"fednas[launchers]"' if HOME == PACKAGE else "-r requirements/launchers.txt"
            return f"That launcher is an optional install. Run: pip install {what}"
        return f"There is no {group}={choice}. Choose from {', '.join(error.options)}."
    if isinstance(error, OverrideParseException):
        return (
            f"Cannot read {error.override!r:.200}. Write settings as key=value, "
            "and quote a value with spaces or brackets: \"key='a value'\"."
        )
    if unknown := re.match(r"Could not override '([^']+)'", message):
        close = difflib.get_close_matches(unknown[1], _known_keys(), n=1, cutoff=0.75)
        hint = f"Did you mean {close[0]}? " if close and close[0] != unknown[1] else ""
        return f"{unknown[1]} is not a setting of this run. {hint}--cfg job lists the settings."
    if message.startswith(NOT_A_CHOICE):
        return (
            "A group takes a choice's name, such as logger=none, and not null or a number. "
            "--help lists the choices."
        )
    if message.startswith("Ambiguous value"):
        return f"{first_line}. To run once for each value, add -m."
    return f"{first_line.rstrip('.')}. --cfg job lists the settings."


def _known_keys() -> list[str]:
    keys = {"experiment", "baseline_model"}
    for path in CONF.rglob("*.yaml"):
        group = path.relative_to(CONF).parts[0]
        is_global = path.parent == CONF or GLOBAL in path.read_text(encoding="utf-8")
        content: Any = OmegaConf.to_container(OmegaConf.load(path))
        keys |= {group, *flattened(content, "" if is_global else f"{group}.")}
    return sorted(keys)
