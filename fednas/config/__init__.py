"""Composes a run's configuration with Hydra, from the YAML files in `conf/` and the overrides.

An override is one `key=value` argument of the command line. A group is a folder of `conf/`, such
as `baseline`, and a choice is one of its files, selected as `baseline=ditto`. A preset is a file of
`experiments/`, selected as `experiment=NAME`. The result is a plain dict, which `settings.py` then
checks and gives types.
"""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fednas.errors import FedNASError
from fednas.store.files import require_shallow
from fednas.store.identity import flattened

PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries conf/ and experiments/ inside the package; a clone has them beside it.
HOME = PACKAGE if (PACKAGE / "conf").is_dir() else PACKAGE.parent
CONF = HOME / "conf"
EXPERIMENTS = HOME / "experiments"
GLOBAL = "@package _global_"  # marks a choice whose keys are top-level, and not its group's
# The keys whose values are free text, such as paths, which must reach the run exactly as typed.
TEXT_KEYS = (
    *("pretrained", "label"),
    *("out", "genotype", "dataset.root", "dataset.splits_url", "dataset.images_url"),
    *(f"dataset.columns.{name}" for name in ("path", "label", "client", "group", "split")),
    *(f"dataset.{name}" for name in ("columns.image", "images", "ignore", "url", "sheet")),
    *(f"dataset.{name}" for name in ("repository", "subset", "revision", "group", "rename")),
)
# Text keys that also take a list, and the pattern of a value that is one. A single column's name
# may be in brackets, so a list of columns needs a comma.
LIST_PATTERNS = {
    "dataset.images": r"\[.*\]",
    "dataset.ignore": r"\[.*\]",
    "dataset.columns.label": r"\[.*,.*\]",
}
TOO_DEEP = (
    "The settings are nested too deeply. Check their brackets, and any YAML file of your own."
)
NOT_A_CHOICE = "Config group override must be"  # Hydra raises this as a plain ValueError


def composed(overrides: Sequence[str], folder: Path | None = None) -> dict[str, Any]:
    """Compose and resolve the whole configuration, as the command line would.

    Args:
        overrides: `key=value` arguments, as the user typed them.
        folder: The folder of the user's own choices, from `--config-dir`.
    """
    return resolve(compose_unresolved(for_hydra(overrides, folder)))


def for_hydra(overrides: Sequence[str], folder: Path | None, sweeping: bool = False) -> list[str]:
    """Turn the user's overrides into Hydra's: quote their text, and put `folder` on its path.

    Args:
        overrides: `key=value` arguments, as the user typed them.
        folder: The folder of the user's own choices, from `--config-dir`.
        sweeping: Whether this is a sweep (`-m`), in which commas separate a key's values.
    """
    hydra_overrides = [quote_override(override, sweeping) for override in overrides]
    if folder:
        if not folder.is_dir():
            raise FedNASError(f"There is no folder {folder} of your own choices. Check the path.")
        _refuse_hidden_choices(overrides, folder)
        hydra_overrides.append(f"hydra.searchpath=[{literal(f'file://{folder.absolute()}')}]")
    return hydra_overrides


def _refuse_hidden_choices(overrides: Sequence[str], folder: Path) -> None:
    """Raise an error if the run selects a choice in the user's `folder` that has a built-in's name.

    Hydra would silently take the built-in one. A copy with the same settings does no harm.
    """
    files = {path: path.read_text("utf-8", errors="replace") for path in folder.glob("*/*.yaml")}
    for path, content in files.items():
        group, name = path.parent.name, path.stem
        built_in = CONF / group / path.name
        if not built_in.is_file() or _have_same_settings(built_in.read_text("utf-8"), content):
            continue
        # It is chosen as group=a,b, or by another of the user's files, such as a preset.
        selecting = rf"(?m)(^|[\s/+]){re.escape(group)}(@\S+)?[=:].*\b{re.escape(name)}\b"
        texts = [*overrides, *(files[other] for other in files if other != path)]
        if any(re.search(selecting, text) for text in texts):
            raise FedNASError(
                f"{group}={name} is built in, and would be used in place of {path}. Rename that "
                f"file, such as to my_{path.name}, and use {group}=my_{name}."
            )


def _have_same_settings(first_yaml: str, second_yaml: str) -> bool:
    """Tell whether two YAML texts differ at most in their comments and layout."""
    try:
        return yaml.safe_load(first_yaml) == yaml.safe_load(second_yaml)
    except (yaml.YAMLError, RecursionError):
        return False


def parse_overrides(hydra_overrides: Sequence[str]) -> list[Override]:
    """Parse the overrides that `for_hydra` has prepared into Hydra's `Override` objects."""
    with explain_hydra_errors():
        return OverridesParser.create().parse_overrides(list(hydra_overrides))


def compose_unresolved(hydra_overrides: list[str], with_hydra: bool = False) -> DictConfig:
    """Compose the configuration, and leave its `${...}` references as they are.

    Args:
        hydra_overrides: The overrides that `for_hydra` has prepared.
        with_hydra: Whether to include Hydra's own settings, under the key `hydra`.
    """
    _register_with_hydra(hydra_overrides)
    with explain_hydra_errors(), initialize_config_dir(str(CONF), version_base="1.3"):
        return compose("config", hydra_overrides, return_hydra_config=with_hydra)


def resolve(config: DictConfig) -> dict[str, Any]:
    """Convert a composed configuration to a plain dict, with its `${...}` references filled in."""
    with explain_hydra_errors():
        return require_shallow(OmegaConf.to_container(config, resolve=True, throw_on_missing=True))


def _register_with_hydra(overrides: Sequence[str]) -> None:
    """Register our resolvers, the group `baseline_model`, and the presets if an override needs one.

    The presets are slow to read, so a run without `experiment=` does without them.
    """
    store = ConfigStore.instance()
    if any("experiment" in override.partition("=")[0] for override in overrides):
        registered = store.repo.get("experiment", ())
        for preset in EXPERIMENTS.glob("*.yaml"):
            if preset.name not in registered:
                node: Any = OmegaConf.load(preset)
                store.store(preset.stem, node, group="experiment", package="_global_")
    for model in {path.stem for path in CONF.glob("model/*.yaml")} - {"supernet", "derived"}:
        node = {"defaults": [{"override /model@_global_.model": model}]}
        store.store(model, node, group="baseline_model", package="_global_")
    OmegaConf.register_new_resolver("by", _look_up, replace=True)
    OmegaConf.register_new_resolver("min", min, replace=True)
    OmegaConf.register_new_resolver("largest", _largest, replace=True)


def _look_up(name: str, table: Mapping[str, Any]) -> Any:
    """Return the table's entry for `name`, or its entry `else` if it has none.

    YAML files call this as `${by:${baseline.name},{ditto: 0.001, else: 0.01}}`.
    """
    return table[name] if name in table else table["else"]


def _largest(values: Any) -> Any:
    """Return a list's largest entry, for `${largest:...}`. Return any other value as it is."""
    return max(values) if OmegaConf.is_list(values) and values else values


def quote_override(override: str, sweeping: bool = False) -> str:
    """Quote the value of a `key=value` override if it is free text, such as a path.

    Hydra's parser would reject or alter such text. Any other override is returned unchanged.

    Args:
        sweeping: Whether this is a sweep, in which commas separate several values to quote.
    """
    key, equals, value = override.partition("=")
    plain_key = key.lstrip("+")
    if not equals or plain_key not in TEXT_KEYS or value == "null":
        return override
    has_quotes = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
    if has_quotes:
        return override
    if plain_key in LIST_PATTERNS and re.fullmatch(LIST_PATTERNS[plain_key], value):
        lists = re.split(r"(?<=\]),(?=\[)", value)  # a sweep may have several
        return f"{key}={','.join(map(_quote_entries, lists))}"
    has_own_commas = key in ("out", "label") or re.search(r"Genotype|^\s*\{", value)
    is_swept = sweeping and not has_own_commas and not Path(value).expanduser().exists()
    values = value.split(",") if is_swept else [value]
    return f"{key}={','.join(map(literal, values))}"


def _quote_entries(list_text: str) -> str:
    """Quote each entry of a list written as `[a,b]`, unless the user has quoted any of them."""
    entries = [entry.strip() for entry in list_text[1:-1].split(",")]
    if any(entry.startswith(("'", '"')) for entry in entries):
        return list_text
    return f"[{','.join(literal(entry) for entry in entries if entry)}]"


def literal(text: str) -> str:
    """Quote and escape any text, so that Hydra and OmegaConf read it back as exactly that text."""
    # OmegaConf would read `${` as a reference, and the backslashes before it as escapes.
    text = re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + r"\${", text)
    return QuotedString(text, Quote.single).with_quotes()


@contextmanager
def explain_hydra_errors() -> Iterator[None]:
    """Turn an error that Hydra or OmegaConf raises inside the block into a short `FedNASError`."""
    try:
        yield
    except Exception as error:
        from_hydra = isinstance(error, HydraException | OmegaConfBaseException | RecursionError)
        if from_hydra or str(error).startswith(NOT_A_CHOICE):
            raise FedNASError(_describe_hydra_error(error)) from error
        raise


def _describe_hydra_error(error: Exception) -> str:
    """Write a message for the user that names the cause of Hydra's error, and its fix."""
    message = str(error).strip() or type(error).__name__
    first_line = message.splitlines()[0]
    if isinstance(error, RecursionError) or "maximum recursion depth" in message:
        return TOO_DEEP
    if isinstance(error, MissingConfigException) and error.options and error.missing_cfg_file:
        group, _, choice = error.missing_cfg_file.rpartition("/")
        if group == "hydra/launcher" and choice.startswith(("joblib", "submitit")):
            extra = '"fednas[launchers]"' if HOME == PACKAGE else "-r requirements/launchers.txt"
            return f"That launcher is an optional install. Run: pip install {extra}"
        return f"There is no {group}={choice}. Choose from {', '.join(error.options)}."
    if isinstance(error, OverrideParseException):
        return (
            f"Cannot read {error.override!r:.200}. Write settings as key=value, "
            "and quote a value with spaces or brackets: \"key='a value'\"."
        )
    if match := re.match(r"Could not override '([^']+)'", message):
        key = match[1]
        similar = difflib.get_close_matches(key, _list_known_keys(), n=1, cutoff=0.75)
        hint = f"Did you mean {similar[0]}? " if similar and similar[0] != key else ""
        return f"{key} is not a setting of this run. {hint}--cfg job lists the settings."
    if message.startswith(NOT_A_CHOICE):
        return (
            "A group takes a choice's name, such as logger=none, and not null or a number. "
            "--help lists the choices."
        )
    if message.startswith("Ambiguous value"):
        return f"{first_line}. To run once for each value, add -m."
    return f"{first_line.rstrip('.')}. --cfg job lists the settings."


def _list_known_keys() -> list[str]:
    """List every group and dotted key that some file in `conf/` has, to suggest one for a typo."""
    keys = {"experiment", "baseline_model"}
    for path in CONF.rglob("*.yaml"):
        group = path.relative_to(CONF).parts[0]
        is_global = path.parent == CONF or GLOBAL in path.read_text(encoding="utf-8")
        content: Any = OmegaConf.to_container(OmegaConf.load(path))
        keys |= {group, *flattened(content, "" if is_global else f"{group}.")}
    return sorted(keys)
