"""The cache of compiled kernels changes no result, and its failures end no run."""

import os
import subprocess
import sys

import numba
import pytest

from fednas.models.levels.fused.compiling import kernel
from tests.support import REPOSITORY

TWO_PASSES = """
import os
import numba
import torch
from fednas.models.derived import DerivedNetwork
from fednas.models.spec import NetworkSpec
from fednas.tensors import Tensors
from tests.models.genotypes import EVERY_OPERATION

# The child goes first, and fills the cache. A fork spares a second import of torch.
if child := os.fork():
    os.waitpid(child, 0)

from fednas.models.levels.fused import convolutions

torch.set_num_threads(1)
torch.manual_seed(0)
network = DerivedNetwork(NetworkSpec(1, (9, 9), 3), 4, 1, EVERY_OPERATION)
logits = network(torch.randn(5, 1, 9, 9)).detach()
print(Tensors.of(network.state_dict() | {"logits": logits}).sha256())
print(len(convolutions.forward_in_bands.compiled.stats.cache_hits))
"""


def test_a_cold_and_a_warm_cache_give_the_same_bits(tmp_path):
    options = {"env": os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}, "cwd": REPOSITORY}

    output = subprocess.check_output([sys.executable, "-c", TWO_PASSES], text=True, **options)

    cold_bits, cold_hits, warm_bits, warm_hits = output.split()
    assert (cold_hits, warm_hits) == ("0", "1")
    assert cold_bits == warm_bits


@pytest.fixture
def new_kernel(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    def new_kernel():
        @kernel
        def double(x):
            return 2 * x

        return double

    return new_kernel


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_a_damaged_cache_is_repaired(new_kernel, tmp_path, pattern):
    new_kernel()(1)
    (file,) = tmp_path.rglob(pattern)
    file.write_bytes(file.read_bytes()[:40])

    assert new_kernel()(2) == 4
    later = new_kernel()
    assert later(3) == 6
    assert later.stats.cache_hits


def test_a_full_disk_only_costs_compiling(new_kernel, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(numba.core.caching.IndexDataCacheFile, "_open_for_write", full)

    assert new_kernel()(2) == 4


def test_nowhere_to_write_only_costs_compiling(new_kernel, monkeypatch, tmp_path):
    def read_only(*_):
        raise PermissionError

    monkeypatch.setattr(numba.core.caching._CacheLocator, "ensure_cache_path", read_only)

    assert new_kernel()(2) == 4
    assert not list(tmp_path.iterdir())
