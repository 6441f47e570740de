"""Tests that need an NVIDIA GPU. `make test-gpu` runs them, and fails where there is none."""

import os

import pytest
import torch


@pytest.fixture(autouse=True)
def gpu():
    if not torch.cuda.is_available():
        refuse = pytest.fail if os.environ.get("FEDNAS_TEST_GPU") else pytest.skip
        refuse("torch has no CUDA device here")
    torch.manual_seed(0)
    return torch.device("cuda", 0)
