"""Any image classifier of the timm library (Wightman, 2019), which is an optional install."""

from pathlib import Path
from typing import Any

from torch import nn

from fednas.errors import FedNASError
from fednas.models.baselines import with_norm
from fednas.models.spec import NetworkSpec


def timm_network(spec: NetworkSpec, architecture: str) -> nn.Module:
    """Its weights are random: nothing is downloaded."""
    network = created(spec, architecture)
    return network if spec.norm == "batch" else with_norm(network, spec)


def created(spec: NetworkSpec, architecture: str, weights: Path | None = None) -> nn.Module:
    options: dict[str, Any] = {"num_classes": spec.classes, "in_chans": spec.in_channels}
    if recipe(architecture).fixed_input_size:
        options["img_size"] = spec.image_size
    if weights is not None:
        source = {"file": str(weights), "custom_load": False}
        options |= {"pretrained": True, "pretrained_cfg_overlay": source}
    return _timm().create_model(architecture, **options)


def recipe(architecture: str) -> Any:
    """What timm knows of the architecture's weights: where they are, and what they expect."""
    timm = _timm()
    try:
        # Not a name such as `hf-hub:…`, which a stranger's card could use to start a download.
        found = timm.is_model(architecture) and timm.models.get_pretrained_cfg(architecture)
    except RuntimeError:  # an unknown tag
        found = None
    if not found:
        raise FedNASError(
            f"timm has no model.architecture={architecture!r:.80}. "
            "timm.list_pretrained() gives the names, such as resnet18.a1_in1k."
        )
    return found


def _timm() -> Any:
    try:
        import timm
    except ImportError as error:
        raise FedNASError("model=timm is an optional install. Run: pip install timm") from error
    return timm
