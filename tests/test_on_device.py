from functools import partial

import pytest
import torch

from fednas.check.cases import Case
from fednas.federation.tasks import Score
from fednas.federation.worker import Worker
from fednas.learners.meta import PerFedAvg
from fednas.on_device import constant, tf32_settings, without_tf32
from fednas.seeding import CPU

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


def test_only_training_passes_may_use_tf32(tmp_path):
    usual, passes = tf32_settings(), []

    def network(spec):
        layers = torch.nn.BatchNorm2d(3), torch.nn.Flatten(), torch.nn.Linear(360, spec.classes)
        layers[0].register_forward_hook(lambda *_: passes.append(tf32_settings() == usual))
        return torch.nn.Sequential(*layers)

    learner = partial(PerFedAvg, hessian_free=True)
    task = Case("", network, learner, options={"refresh_norms": True}).task(tmp_path, 0)
    (worker := Worker(CPU)).learner_for(task)  # whose cost is counted in a pass of its own
    passes.clear()
    worker.perform(task)
    assert passes == [True, True, False, False]  # support, query, and the product's two sides
    passes.clear()
    worker.perform(Score(**vars(task), personalize=True))
    assert passes == [False, True, False, False, False]  # only the adaptation trains
