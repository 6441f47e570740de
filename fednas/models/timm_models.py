"""Any image classifier of the timm library (Wightman, 2019), which is slow to import.

An architecture is one of timm's names, such as `resnet18.a1_in1k`. A `NetworkSpec` gives the
images' shape, the number of classes, and batch or group norm.
"""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from fednas.errors import FedNASError
from fednas.models.baselines import with_norm
from fednas.models.spec import NetworkSpec

USUAL_STRIDES = (4, 8, 14, 16, 32, 64, 128)  # of patches and of whole networks


def timm_network(spec: NetworkSpec, architecture: str, revision: Literal[1, 2] = 1) -> nn.Module:
    """Build a timm network for the spec, with random weights. Nothing is downloaded.

    Args:
        revision: 2 for new networks. Stored runs and exports that state none get 1. That counts
            all of a module named `head` as the head, and keeps timm's BatchNorm with an activation
            where the spec asks for GroupNorm.
    """
    from timm.layers import BatchNormAct2d, GroupNormAct

    network = _create(spec, architecture)
    network.timm_name = architecture
    for name, module in list(network.named_modules()):
        if hasattr(module, "attention_bias_cache"):  # it would outlive a change of weights
            module.register_forward_pre_hook(_forget_biases)
        if revision > 1 and spec.norm == "group" and isinstance(module, BatchNormAct2d):
            norm = GroupNormAct(module.num_features, num_groups=1)
            norm.drop = module.drop
            norm.act = module.act
            network.set_submodule(name, norm)
    if revision > 1:
        names = network.pretrained_cfg.get("classifier", ())
        network.head_names = (names,) if isinstance(names, str) else tuple(names)
    return network if spec.norm == "batch" else with_norm(network, spec)


def adapt_weights(
    spec: NetworkSpec, architecture: str, weights: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Let timm fit pretrained `weights` to the spec's image size and channels.

    Returns:
        The adapted tensors by name, without the classifier's. Those that the network has no place
        for stay, and those that `weights` lacks stay absent, so that the caller can report both.
    """
    reports: dict[nn.Module, Any] = {}  # by module: its missing and its unused tensor names

    def watch(parent: nn.Module, *_: object) -> None:
        """Have the module `parent` report what does not fit it, which timm itself only logs."""
        parent.register_load_state_dict_post_hook(reports.__setitem__)

    # Any other number of classes makes timm drop the classifier.
    source = {"state_dict": dict(weights), "custom_load": False, "num_classes": spec.classes + 1}
    with register_module_module_registration_hook(watch):
        network = _create(spec, architecture, pretrained=True, pretrained_cfg_overlay=source)
    missing, unused = reports[network]
    loaded = {name: tensor for name, tensor in network.state_dict().items() if name not in missing}
    return loaded | {name: weights.get(name, torch.empty(0)) for name in unused}


def require_size(spec: NetworkSpec, architecture: str) -> None:
    """Raise if the architecture cannot take the spec's images, or would see only a part of them.

    The message suggests a size that fits.
    """
    problem = _size_problem(spec, architecture)
    if not problem:
        return
    sides = {math.ceil(max(spec.image_size) / stride) * stride for stride in USUAL_STRIDES}
    sides.add(recipe(architecture).input_size[-1])
    fix = "another model.architecture"
    for side in sorted(sides):
        if not _size_problem(replace(spec, image_size=(side, side)), architecture):
            fix = f"dataset.image_size={side}"
            break
    height, width = spec.image_size
    raise FedNASError(f"{architecture} cannot take {height} × {width} px: {problem}. Use {fix}.")


def recipe(architecture: str) -> Any:
    """Return timm's `PretrainedCfg`, which says where the weights are and what they expect."""
    import timm

    config = None
    # Not a name such as `hf-hub:…`, which a stranger's model card could use to start a download.
    with suppress(RuntimeError):  # an unknown tag
        if timm.is_model(architecture):
            config = timm.models.get_pretrained_cfg(architecture)
    if not config:
        raise FedNASError(
            f"timm has no architecture {architecture!r:.80}. "
            "timm.list_pretrained() gives the names, such as resnet18.a1_in1k."
        )
    return config


def outline(architecture: str) -> Any:
    """Build the architecture as it was published, on the meta device, where it takes no memory."""
    import timm

    recipe(architecture)
    with torch.device("meta"):
        return timm.create_model(architecture)


def _create(spec: NetworkSpec, architecture: str, **options: Any) -> Any:
    """Call `timm.create_model` for the spec's classes and images, with further `options`."""
    import timm

    if recipe(architecture).fixed_input_size:
        options["img_size"] = spec.image_size
    options |= {"num_classes": spec.classes, "in_chans": spec.in_channels}
    return timm.create_model(architecture, **options)


def _forget_biases(attention: Any, _: object) -> None:
    """As a forward pre-hook, clear an attention layer's cache of position biases."""
    attention.attention_bias_cache.clear()


def _size_problem(spec: NetworkSpec, architecture: str) -> str | None:
    """Try the network on a blank image of the spec's size, and describe what goes wrong, if any."""
    recipe(architecture)  # so that a wrong name is not blamed on the size
    calls = []  # each convolution that runs, with the shape of its output
    try:
        with torch.random.fork_rng([]), torch.no_grad():
            network = _create(spec, architecture).eval()
            for layer in network.modules():
                if isinstance(layer, nn.Conv2d):
                    layer.register_forward_hook(
                        lambda conv, _, out: calls.append((conv, out.shape))
                    )
            logits = network(torch.zeros(1, spec.in_channels, *spec.image_size))
    except Exception as error:  # each family fails in its own way
        return f"it fails with {type(error).__name__} ({str(error).strip():.120})"
    if logits.shape != (1, spec.classes):
        return "it gives no score for each class"
    if not calls:
        return None
    first, shape = calls[0]
    if first.kernel_size == first.stride:  # it cuts the image into patches
        axes = zip(shape[2:], first.stride, first.padding, spec.image_size, strict=True)
        if any(patches * stride - padding < side for patches, stride, padding, side in axes):
            return f"its patches of {first.stride[0]} px would leave out the image's edge"
    return None
