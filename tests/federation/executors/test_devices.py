import pytest
import torch

from fednas.errors import FedNASError
from fednas.federation.executors import devices, vetting
from fednas.federation.executors.devices import choose_device


@pytest.fixture
def gpus(monkeypatch):
    def pretend(count):
        monkeypatch.setattr(devices, "fault_of", lambda device: None)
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


@pytest.mark.parametrize(("fault", "chosen"), [(None, "mps"), ("it aborted", "cpu")])
def test_mps_is_taken_only_if_it_passes_its_check(gpus, monkeypatch, fault, chosen):
    gpus(0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(devices, "fault_of", vetting.fault_of)
    monkeypatch.setattr(vetting, "_brief_check", lambda device: (fault, False))
    assert choose_device("auto").type == chosen
