"""Pretrained weights: where they come from, what they expect of images, and whether they fit.

An architecture is one of timm's names, such as `resnet18.a1_in1k`. Its weights are in a repository
on the Hugging Face Hub, or in a user's safetensors file. A revision is a commit on the Hub.
"""

import logging
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from statistics import fmean

import safetensors.torch
import torch
from torch import Tensor, nn

from fednas.console import size
from fednas.errors import FedNASError
from fednas.heartbeat import activity
from fednas.models import timm_models
from fednas.models.heads import classifiers, head_of
from fednas.models.spec import NetworkSpec

RESNET18 = "resnet18.a1_in1k"  # Wightman et al., 2021; Apache 2.0. It serves our own ResNets too
HUB_FILE = "model.safetensors"
REVISION = r"^[0-9a-f]{40}$"  # a commit on the Hub
NON_COMMERCIAL = re.compile(r"\bnc\b|non.?commercial", re.IGNORECASE)
COUNTER = "num_batches_tracked"  # batch norm's counter, which many files leave out
# A file's classifier may have another name than the network's.
CLASSIFIER = re.compile(r"(fc|head|classifier)\d*\.(\d+\.)?(weight|bias)")

Builder = Callable[[NetworkSpec], nn.Module]

log = logging.getLogger(__name__)


class _Misfit(Exception):
    """A weights file does not fit the network. The message says how."""


def normalisation(architecture: str, channels: int) -> dict[str, tuple[float, ...]]:
    """Return the pixel `mean` and `std` that the architecture's weights were trained with.

    Args:
        channels: The images' channels, 3 or 1. Grey images get the average over the three colours.
    """
    if channels not in (1, 3):
        raise FedNASError(
            f"Pretrained weights take colour or grey images, and these have {channels} "
            "channels. Use pretrained=false."
        )
    mean, std = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    if architecture != RESNET18:  # spares the import of timm
        recipe = timm_models.recipe(architecture)
        mean, std = recipe.mean, recipe.std
    if channels == 1:
        return {"mean": (fmean(mean),), "std": (fmean(std),)}
    return {"mean": tuple(mean), "std": tuple(std)}


def repository_of(architecture: str) -> str:
    """Return the id of the Hub repository that holds the architecture's weights."""
    if architecture == RESNET18:
        return f"timm/{RESNET18}"
    repository = timm_models.recipe(architecture).hf_hub_id
    if repository:
        return repository
    raise FedNASError(f"timm has no weights for {architecture}. Give pretrained=FILE.safetensors.")


def licence_of(architecture: str) -> str | None:
    """Return the licence that timm records for the architecture's weights on the Hub."""
    return "apache-2.0" if architecture == RESNET18 else timm_models.recipe(architecture).license


def forbids_commercial_use(licence: str | None) -> bool:
    """Tell whether a licence's name marks it as non-commercial, as `cc-by-nc-4.0` does."""
    return bool(NON_COMMERCIAL.search(licence or ""))


def weight_files(
    architectures: Sequence[str], user_path: Path | None, revisions: Mapping[str, str] | None = None
) -> list[Path]:
    """Return the path of each architecture's weights, downloading them if need be.

    Args:
        user_path: The user's weights file, or a folder of `ARCHITECTURE.safetensors` files. With
            None, the weights come from the Hub.
        revisions: By architecture, the Hub's revision that a run has begun with and must keep.
    """
    if user_path is None:
        pinned = revisions or {}
        announce_download([name for name in architectures if name not in pinned])
        return [fetch_weights(repository_of(name), pinned.get(name)) for name in architectures]
    paths = [
        user_path / f"{name}.safetensors" if user_path.is_dir() else user_path
        for name in architectures
    ]
    for path in paths:
        if not path.is_file():
            raise FedNASError(f"There is no {path}. Add it, or take it out of space.architectures.")
    return paths


def revision_of(path: Path) -> str | None:
    """Return the revision of a file in the Hub's cache, read from its folder's name, or None."""
    return path.parent.name if re.fullmatch(REVISION, path.parent.name) else None


def announce_download(architectures: Sequence[str]) -> None:
    """Log which of these architectures' weights are not cached yet, and their total size."""
    missing = [name for name in architectures if not _find_in_cache(repository_of(name), None)]
    if missing:
        networks = (timm_models.outline(name) for name in missing)
        total = size(sum(weight.nbytes for network in networks for weight in network.parameters()))
        log.info("About %s of pretrained weights to download: %s.", total, ", ".join(missing))


def _find_in_cache(repository: str, revision: str | None) -> Path | None:
    """Find a repository's cached weights file, if any. Without a `revision`, any will do."""
    import huggingface_hub as hub
    from huggingface_hub.file_download import repo_folder_name

    copy = hub.try_to_load_from_cache(repository, HUB_FILE, revision=revision)
    if isinstance(copy, str):
        return Path(copy)
    if revision:
        return None
    # Another tool may have moved the cache's `main` to a revision whose weights it never fetched.
    folder = Path(
        hub.constants.HF_HUB_CACHE, repo_folder_name(repo_id=repository, repo_type="model")
    )
    copies = [path for path in folder.glob(f"snapshots/*/{HUB_FILE}") if path.is_file()]
    return max(copies, key=lambda path: path.lstat().st_mtime, default=None)


def fetch_weights(repository: str, revision: str | None = None) -> Path:
    """Return the path of a repository's weights, downloading them only if they are not cached."""
    import huggingface_hub as hub

    # A copy at hand wins, so that a run needs no network.
    copy = _find_in_cache(repository, revision)
    if copy:
        return copy
    try:
        with activity(lambda: f"Fetching {repository}"):
            return Path(hub.hf_hub_download(repository, HUB_FILE, revision=revision))
    except Exception as error:  # each version of the hub's HTTP client has errors of its own
        # Another revision may well hold the same file. Its checksum is checked in any case.
        copy = _find_in_cache(repository, None) if revision else None
        if copy:
            return copy
        address = f"https://huggingface.co/{repository}/resolve/{revision or 'main'}/{HUB_FILE}"
        raise FedNASError(
            f"Cannot fetch {repository} ({type(error).__name__}), and there is no copy here. On "
            f"any computer, save {address}, and give it as pretrained=PATH/{HUB_FILE}. For "
            "space=backbones, save each architecture's as FOLDER/NAME.safetensors, and give "
            "pretrained=FOLDER."
        ) from error


def load_body_weights(
    path: Path, spec: NetworkSpec, build: Builder | str, *, strict: bool = True
) -> dict[str, Tensor]:
    """Load pretrained weights for every tensor of a network but its classifier's.

    Args:
        path: A safetensors file.
        spec: The images' shape, the number of classes and the kind of norm.
        build: A function that builds the network from `spec`, or one of timm's names.
        strict: Whether to refuse a file that holds more than this network and a classifier.

    Returns:
        The tensors under the names of the network's `state_dict`.
    """
    try:
        in_file = safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise FedNASError(
            f"{path} is damaged, or is not a safetensors file ({error}). Fetch it again, or "
            "write one with safetensors.torch.save_file."
        ) from None
    try:
        with torch.random.fork_rng([]):
            return _fit_to_network(in_file, spec, _network_to_fit(spec, build), strict)
    except _Misfit as cause:
        raise FedNASError(
            f"{path} does not fit this network: {cause}. Give this network's weights alone, "
            "under the names of its state_dict."
        ) from None


def _network_to_fit(spec: NetworkSpec, build: Builder | str) -> nn.Module:
    """Build the network that a file must fit, from a function or from one of timm's names."""
    if not isinstance(build, str):
        return build(spec)
    with torch.device("meta"):  # only its tensors' names and shapes are needed
        return timm_models.timm_network(spec, build, revision=2)


def _fit_to_network(
    in_file: dict[str, Tensor], spec: NetworkSpec, network: nn.Module, strict: bool
) -> dict[str, Tensor]:
    """Match a file's tensors to the network's, and return all but the classifier's.

    Args:
        in_file: The tensors of a weights file, by name.
        spec: The images' shape, to which the first layer may have to be adapted.
        network: Gives the names, shapes and dtypes that are needed.
        strict: Whether to raise `_Misfit` for a tensor that the network has no place for.
    """
    needed = network.state_dict()
    in_file = _strip_prefix(in_file, needed)
    head_prefixes = tuple(f"{name}." for name in head_of(network))
    # The layers that start afresh, and are not loaded.
    fresh_prefixes = tuple(f"{name}." for name in classifiers(network))
    architecture = getattr(network, "timm_name", None)
    if architecture:
        try:
            in_file = timm_models.adapt_weights(spec, architecture, in_file)
        except Exception as error:  # each family converts files with code of its own
            raise _Misfit(f"{' '.join(str(error).split()):.300}") from None
        fresh_prefixes = head_prefixes
    elif spec.pretrained and spec.in_channels == 1 and "conv1.weight" in in_file:
        in_file["conv1.weight"] = in_file["conv1.weight"].sum(1, keepdim=True)
    hidden_in_head = [
        name
        for name in needed
        if name.startswith(head_prefixes) and not name.startswith(fresh_prefixes)
    ]
    if not any(name in in_file for name in hidden_in_head):
        fresh_prefixes = head_prefixes  # the file has no layer of the head at all
    body = {
        name: _checked_tensor(in_file, name, needed[name])
        for name in needed
        if not name.startswith(fresh_prefixes)
    }
    if strict:
        for name in in_file:
            of_classifier = name.startswith(fresh_prefixes) or CLASSIFIER.fullmatch(name)
            if not (name in body or of_classifier or name.endswith(COUNTER)):
                raise _Misfit(f"the network has no place for its {name}")
    return body


def _strip_prefix(in_file: dict[str, Tensor], needed: Collection[str]) -> dict[str, Tensor]:
    """Remove the prefix that a wrapper, such as DataParallel's `module.`, put on a file's names.

    Args:
        in_file: The tensors of a weights file, by name.
        needed: The network's tensor names. The prefix that reveals the most of them is removed.
    """
    matches: Counter[str] = Counter()
    for name in in_file:
        for boundary in re.finditer(r"^|\.", name):
            if name[boundary.end() :] in needed:
                matches[name[: boundary.end()]] += 1
    prefix = max(sorted(matches), key=matches.__getitem__, default="")
    if 2 * matches[prefix] < min(len(needed), len(in_file)):  # a chance likeness of a few names
        return in_file
    return {name.removeprefix(prefix): tensor for name, tensor in in_file.items()}


def _checked_tensor(in_file: dict[str, Tensor], name: str, template: Tensor) -> Tensor:
    """Return the file's tensor `name` in the dtype of `template`, the network's tensor.

    Raises `_Misfit` if it is missing, has another shape than `template`, or is not finite.
    """
    if name not in in_file:
        if name.endswith(COUNTER):
            return torch.zeros_like(template, device="cpu")
        raise _Misfit(f"it has no tensor {name}")
    if in_file[name].shape != template.shape:
        raise _Misfit(f"its {name} is {[*in_file[name].shape]}, not {[*template.shape]}")
    tensor = in_file[name].to(template.dtype)
    if not tensor.isfinite().all():
        raise _Misfit(f"its {name} is not finite")
    return tensor
