import hashlib
from copy import deepcopy

import pytest
from safetensors.torch import save

from fednas.models import onnx_file, onnx_runtime
from fednas.running import estimate, preview
from fednas.site.blueprint import Blueprint, file_sha256


@pytest.fixture(autouse=True)
def brief_estimates(monkeypatch):
    """No test checks an estimate against the real clock, so its timings need not be long."""
    monkeypatch.setattr(estimate, "ENOUGH_SECONDS", 0)


def remembered(function, key_of):
    """Wrap a pure function, so that it is called once for each key."""
    results = {}

    def wrapped(*arguments, **keywords):
        key = key_of(*arguments, **keywords)
        if key not in results:
            results[key] = function(*arguments, **keywords)
        return deepcopy(results[key])

    return wrapped


@pytest.fixture(scope="session")
def backbone_caches():
    """Reading weights and tracing ONNX graphs would take a third of each tiny backbone run."""

    def weights_key(blueprint, path, strict=False):
        architecture = blueprint.weights and blueprint.weights.architecture
        return file_sha256(path), blueprint.spec, blueprint.network.name, architecture, strict

    def graph_key(network, *arguments, **keywords):
        tensors = {name: x.contiguous() for name, x in network.state_dict().items()}
        return repr((network, arguments, keywords)), hashlib.sha256(save(tensors)).digest()

    return remembered(Blueprint.backbone, weights_key), remembered(onnx_file.to_onnx, graph_key)


@pytest.fixture(scope="module")
def quick_backbones(backbone_caches):
    """For a module whose pretrained networks are all of space=backbones. Nothing is timed ahead."""
    read_weights, to_onnx = backbone_caches
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Blueprint, "backbone", read_weights)
        patch.setattr(onnx_file, "to_onnx", to_onnx)
        patch.setattr(onnx_runtime, "ENOUGH_SECONDS", 0)
        patch.setattr(preview, "estimate_stages", lambda *_: [])
        yield
