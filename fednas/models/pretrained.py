"""Pretrained weights: where they come from, what they expect of images, and whether they fit."""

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
REVISION = r"^[0-9a-f]{40}$"
NON_COMMERCIAL = re.compile(r"\bnc\b|non.?commercial", re.IGNORECASE)
COUNTER = "num_batches_tracked"  # which many files leave out
# A file's classifier may have another name than the network's.
CLASSIFIER = re.compile(r"(fc|head|classifier)\d*\.(\d+\.)?(weight|bias)")

Builder = Callable[[NetworkSpec], nn.Module]

log = logging.getLogger(__name__)


class _Misfit(Exception):
    pass


def normalisation(architecture: str, channels: int) -> dict[str, tuple[float, ...]]:
    """The `mean` and `std` that the weights were trained with."""
    if channels not in (1, 3):
        raise FedNASError(
            f"Pretrained weights take colour or grey images, and these have {channels} "
            "channels. Use pretrained=false."
        )
    mean, std = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    if architecture != RESNET18:  # spares the import of timm
        mean, std = (recipe := timm_models.recipe(architecture)).mean, recipe.std
    expected = {"mean": tuple(mean), "std": tuple(std)}
    return expected if channels == 3 else {key: (fmean(each),) for key, each in expected.items()}


def repository_of(architecture: str) -> str:
    if architecture == RESNET18:
        return f"timm/{RESNET18}"
    if repository := timm_models.recipe(architecture).hf_hub_id:
        return repository
    raise FedNASError(f"timm has no weights for {architecture}. Give pretrained=FILE.safetensors.")


def licence_of(architecture: str) -> str | None:
    """Give the licence that timm records for the Hub's weights."""
    return "apache-2.0" if architecture == RESNET18 else timm_models.recipe(architecture).license


def forbids_commercial_use(licence: str | None) -> bool:
    return bool(NON_COMMERCIAL.search(licence or ""))


def files_of(
    architectures: Sequence[str], own: Path | None, revisions: Mapping[str, str] | None = None
) -> list[Path]:
    """Give the user's own file, or those in the user's folder, or else the Hub's.

    Args:
        revisions: By architecture: the Hub's revision that a run has begun with.
    """
    if own is None:
        pinned = revisions or {}
        announce_download([name for name in architectures if name not in pinned])
        return [fetched(repository_of(name), pinned.get(name)) for name in architectures]
    paths = [own / f"{name}.safetensors" if own.is_dir() else own for name in architectures]
    for path in paths:
        if not path.is_file():
            raise FedNASError(f"There is no {path}. Add it, or take it out of space.architectures.")
    return paths


def revision_of(path: Path) -> str | None:
    """Give the revision of a file in the Hub's cache, whose folder is named after it."""
    return path.parent.name if re.fullmatch(REVISION, path.parent.name) else None


def announce_download(architectures: Sequence[str]) -> None:
    if missing := [name for name in architectures if not _cached(repository_of(name), None)]:
        weights = (x for name in missing for x in timm_models.outline(name).parameters())
        total = size(sum(weight.nbytes for weight in weights))
        log.info("About %s of pretrained weights to download: %s.", total, ", ".join(missing))


def _cached(repository: str, revision: str | None) -> Path | None:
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


def fetched(repository: str, revision: str | None = None) -> Path:
    """Give the cache's copy of a repository's weights on the Hugging Face Hub."""
    import huggingface_hub as hub

    # A copy at hand wins, so that a run needs no network.
    if copy := _cached(repository, revision):
        return copy
    try:
        with activity(lambda: f"Fetching {repository}"):
            return Path(hub.hf_hub_download(repository, HUB_FILE, revision=revision))
    except Exception as error:  # each version of the hub's HTTP client has errors of its own
        # Another revision may well hold the same file. Its checksum is checked in any case.
        if revision and (copy := _cached(repository, None)):
            return copy
        address = f"https://huggingface.co/{repository}/resolve/{revision or 'main'}/{HUB_FILE}"
        raise FedNASError(
            f"Cannot fetch {repository} ({type(error).__name__}), and there is no copy here. On "
            f"any computer, save {address}, and give it as pretrained=PATH/{HUB_FILE}. For "
            "space=backbones, save each architecture's as FOLDER/NAME.safetensors, and give "
            "pretrained=FOLDER."
        ) from error


def backbone(
    path: Path, spec: NetworkSpec, build: Builder | str, *, strict: bool = True
) -> dict[str, Tensor]:
    """Every tensor of a network but its classifier's. `build` may be one of timm's names.

    A `strict` reading also refuses a file that holds more than that and a classifier.
    """
    try:
        found = safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise FedNASError(
            f"{path} is damaged, or no safetensors file ({error}). Fetch it again, or write one "
            "with safetensors.torch.save_file."
        ) from None
    try:
        with torch.random.fork_rng([]):
            return _fitted(found, spec, _network_to_fit(spec, build), strict)
    except _Misfit as cause:
        raise FedNASError(
            f"{path} does not fit this network: {cause}. Give this network's weights alone, "
            "under the names of its state_dict."
        ) from None


def _network_to_fit(spec: NetworkSpec, build: Builder | str) -> nn.Module:
    if not isinstance(build, str):
        return build(spec)
    with torch.device("meta"):  # only its tensors' names and shapes are needed
        return timm_models.timm_network(spec, build, revision=2)


def _fitted(
    found: dict[str, Tensor], spec: NetworkSpec, network: nn.Module, strict: bool
) -> dict[str, Tensor]:
    own = network.state_dict()
    found = _without_prefix(found, own)
    head, new = (tuple(f"{name}." for name in each(network)) for each in (head_of, classifiers))
    if architecture := getattr(network, "timm_name", None):
        try:
            found, new = timm_models.adapted(spec, architecture, found), head
        except Exception as error:  # each family converts files with code of its own
            raise _Misfit(f"{' '.join(str(error).split()):.300}") from None
    elif spec.pretrained and spec.in_channels == 1 and "conv1.weight" in found:
        found["conv1.weight"] = found["conv1.weight"].sum(1, keepdim=True)
    if not any(name in found for name in own if name.startswith(head) and not name.startswith(new)):
        new = head  # a head of several layers, on a file that has none of them
    body = {name: _tensor(found, name, own[name]) for name in own if not name.startswith(new)}
    for name in found if strict else ():
        of_classifier = name.startswith(new) or CLASSIFIER.fullmatch(name)
        if not (name in body or of_classifier or name.endswith(COUNTER)):
            raise _Misfit(f"the network has no place for its {name}")
    return body


def _without_prefix(found: dict[str, Tensor], own: Collection[str]) -> dict[str, Tensor]:
    """Wrappers put their names in front, as DataParallel's `module.`."""
    splits = ((name, dot.end()) for name in found for dot in re.finditer(r"^|\.", name))
    counts = Counter(name[:at] for name, at in splits if name[at:] in own)
    prefix = max(sorted(counts), key=counts.__getitem__, default="")
    if 2 * counts[prefix] < min(len(own), len(found)):  # a chance likeness of a few names
        return found
    return {name.removeprefix(prefix): tensor for name, tensor in found.items()}


def _tensor(found: dict[str, Tensor], name: str, own: Tensor) -> Tensor:
    if name not in found:
        if name.endswith(COUNTER):
            return torch.zeros_like(own, device="cpu")
        raise _Misfit(f"it has no tensor {name}")
    if found[name].shape != own.shape:
        raise _Misfit(f"its {name} is {[*found[name].shape]}, not {[*own.shape]}")
    if not (tensor := found[name].to(own.dtype)).isfinite().all():
        raise _Misfit(f"its {name} is not finite")
    return tensor
