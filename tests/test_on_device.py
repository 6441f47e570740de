import pytest
import torch
from threadpoolctl import OpenBLASController

from fednas import on_device
from fednas.check.cases import Case
from fednas.on_device import constant, tf32_settings, without_tf32
from fednas.site.blueprint import LearnerSpec
from fednas.site.scoring import Score
from tests.check.jobs import started

META = torch.device("meta")


def test_a_constant_is_kept_by_value_and_type():
    with torch.inference_mode():
        whole = constant((1, 2), META)
    assert constant((1, 2), META) is whole
    assert not whole.is_inference()
    assert (whole.dtype, constant((1.0, 2.0), META).dtype) == (torch.int64, torch.float32)


def test_the_callers_tf32_settings_come_back():
    before = tf32_settings()
    with pytest.raises(KeyError), without_tf32():
        assert {}[tf32_settings()]
    assert tf32_settings() == before
    assert torch.backends.cudnn.allow_tf32


def with_a_norm(spec):
    layers = torch.nn.BatchNorm2d(3), torch.nn.Flatten(), torch.nn.Linear(360, spec.classes)
    return torch.nn.Sequential(*layers)


def test_only_training_passes_may_use_tf32(tmp_path):
    usual, passes = tf32_settings(), []
    method = LearnerSpec(target="fednas.learners.meta.PerFedAvg", arguments={"hessian_free": True})
    case = Case("", {"name": f"{__name__}.with_a_norm"}, method, options={"refresh_norms": True})
    worker, task = started(case, tmp_path)
    norm = worker.learner(task).network[0]
    norm.register_forward_hook(lambda *_: passes.append(tf32_settings() == usual))
    worker.answer(task, {})
    assert passes == [True, True, False, False]  # support, query, and the product's two sides
    passes.clear()
    worker.answer(
        Score(site=0, stage="check", round=1, blueprint=task.blueprint, personalize=True), {}
    )
    assert passes == [False, True, False, False, False]  # only the adaptation trains


@pytest.mark.parametrize(("layer", "limited"), [("openmp", False), ("pthreads", True)])
def test_numpy_gets_one_thread_unless_its_blas_follows_torch(monkeypatch, layer, limited):
    counts = []
    monkeypatch.setattr(OpenBLASController, "_get_threading_layer", lambda _: layer)
    monkeypatch.setattr(OpenBLASController, "set_num_threads", lambda _, n: counts.append(n))
    monkeypatch.setattr(on_device, "_thread_pools", on_device._thread_pools.__wrapped__)
    with on_device.one_numpy_thread():
        assert set(counts) == ({1} if limited else set())
