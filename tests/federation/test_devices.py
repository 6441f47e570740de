import pytest
import torch

from fednas.errors import FedNASError
from fednas.federation.devices import choose_device


@pytest.fixture
def gpus(monkeypatch):
    def pretend(count):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)

    return pretend


@pytest.mark.parametrize(
    ("count", "wanted", "chosen"),
    [(0, "auto", "cpu"), (2, "auto", "cuda"), (2, "cuda:1", "cuda:1"), (2, "cpu", "cpu")],
)
def test_the_device_is_chosen(gpus, count, wanted, chosen):
    gpus(count)
    assert choose_device(wanted) == torch.device(chosen)


@pytest.mark.parametrize(
    "wanted", ["gpu", "", "mps", "cuda:2", "cuda:", "cuda:-1", "cuda:01", "cuda:١"]
)
def test_a_device_that_is_not_there_is_refused(gpus, wanted):
    gpus(2)
    with pytest.raises(FedNASError, match=f"device={wanted}.* Use "):
        choose_device(wanted)


@pytest.mark.skipif(torch.backends.mps.is_available(), reason="MPS works here")
def test_mps_is_passed_over_if_a_trial_step_fails(gpus, monkeypatch):
    gpus(0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert choose_device("auto").type == "cpu"
