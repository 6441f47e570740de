"""Any image classifier of the timm library (Wightman, 2019), which is slow to import."""

import math
from collections.abc import Mapping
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
    """Its weights are random: nothing is downloaded.

    Runs and exports that state no revision count all of a module named `head` as the head, and
    keep timm's own BatchNorm where the spec asks for GroupNorm.
    """
    from timm.layers import BatchNormAct2d, GroupNormAct

    network = _created(spec, architecture)
    network.timm_name = architecture
    for name, module in list(network.named_modules()):
        if hasattr(module, "attention_bias_cache"):  # it would outlive a change of weights
            module.register_forward_pre_hook(_forget_biases)
        if revision > 1 and spec.norm == "group" and isinstance(module, BatchNormAct2d):
            network.set_submodule(name, norm := GroupNormAct(module.num_features, num_groups=1))
            norm.drop, norm.act = module.drop, module.act
    if revision > 1:
        names = network.pretrained_cfg.get("classifier", ())
        network.head_names = (names,) if isinstance(names, str) else tuple(names)
    return network if spec.norm == "batch" else with_norm(network, spec)


def adapted(spec: NetworkSpec, architecture: str, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors as timm fits them to the images' size and channels, without the classifier's.

    Those that it has no place for stay, and those that it did not find are absent.
    """
    reports: dict[nn.Module, Any] = {}

    def watch(parent: nn.Module, *_: object) -> None:  # timm itself only logs what did not fit
        parent.register_load_state_dict_post_hook(reports.__setitem__)

    # Any other number of classes makes timm drop the classifier.
    source = {"state_dict": dict(given), "custom_load": False, "num_classes": spec.classes + 1}
    with register_module_module_registration_hook(watch):
        network = _created(spec, architecture, pretrained=True, pretrained_cfg_overlay=source)
    missing, unused = reports[network]
    loaded = {name: each for name, each in network.state_dict().items() if name not in missing}
    return loaded | {name: given.get(name, torch.empty(0)) for name in unused}


def require_size(spec: NetworkSpec, architecture: str) -> None:
    """Refuses images that the network cannot take, or would see only a part of."""
    if not (fault := _size_fault(spec, architecture)):
        return
    side, usual = max(spec.image_size), recipe(architecture).input_size[-1]
    sides = sorted({math.ceil(side / stride) * stride for stride in USUAL_STRIDES} | {usual})
    fitting = (n for n in sides if not _size_fault(replace(spec, image_size=(n, n)), architecture))
    fix = f"dataset.image_size={n}" if (n := next(fitting, None)) else "another model.architecture"
    height, width = spec.image_size
    raise FedNASError(f"{architecture} cannot take {height} × {width} px: {fault}. Use {fix}.")


def recipe(architecture: str) -> Any:
    """What timm knows of the architecture's weights: where they are, and what they expect."""
    import timm

    try:
        # Not a name such as `hf-hub:…`, which a stranger's card could use to start a download.
        found = timm.is_model(architecture) and timm.models.get_pretrained_cfg(architecture)
    except RuntimeError:  # an unknown tag
        found = None
    if not found:
        raise FedNASError(
            f"timm has no architecture {architecture!r:.80}. "
            "timm.list_pretrained() gives the names, such as resnet18.a1_in1k."
        )
    return found


def outline(architecture: str) -> Any:
    """The network as it was published, with tensors that take no memory."""
    import timm

    recipe(architecture)
    with torch.device("meta"):
        return timm.create_model(architecture)


def _created(spec: NetworkSpec, architecture: str, **options: Any) -> Any:
    import timm

    if recipe(architecture).fixed_input_size:
        options["img_size"] = spec.image_size
    options |= {"num_classes": spec.classes, "in_chans": spec.in_channels}
    return timm.create_model(architecture, **options)


def _forget_biases(attention: Any, _: object) -> None:
    attention.attention_bias_cache.clear()


def _size_fault(spec: NetworkSpec, architecture: str) -> str | None:
    recipe(architecture)  # a wrong name is no fault of the size
    calls = []
    try:
        with torch.random.fork_rng([]), torch.no_grad():
            network = _created(spec, architecture).eval()
            for each in network.modules():
                if isinstance(each, nn.Conv2d):
                    each.register_forward_hook(lambda conv, _, out: calls.append((conv, out.shape)))
            logits = network(torch.zeros(1, spec.in_channels, *spec.image_size))
    except Exception as error:  # each family fails in its own way
        return f"it fails with {type(error).__name__} ({str(error).strip():.120})"
    if logits.shape != (1, spec.classes):
        return "it gives no score for each class"
    for conv, shape in calls[:1]:
        sides = zip(shape[2:], conv.stride, conv.padding, spec.image_size, strict=True)
        if conv.kernel_size == conv.stride and any(n * s - p < side for n, s, p, side in sides):
            return f"its patches of {conv.stride[0]} px would leave out the image's edge"
    return None
