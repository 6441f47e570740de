import math
from dataclasses import replace

import pytest
import torch
import yaml

from fednas.check import brief, cases, compare, speed
from fednas.cli import main
from fednas.config import CONF
from fednas.config.settings import Evolving, Halves
from fednas.federation.executors.devices import choose_device
from fednas.federation.executors.vetting import remember
from fednas.models.backbone import Backbone
from fednas.models.timm_models import timm_network
from fednas.options import locate
from fednas.seeding import CPU
from fednas.spaces.network import CODE, RELAXATIONS
from tests import pretend_gpu
from tests.check import faults

QUICK = cases.CASES[0]


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(cases, "CASES", [QUICK])
    monkeypatch.setattr(compare, "DRAWS", 2)
    for name, value in {"CHANNELS": 2, "CELLS": 1, "SIDE": 8, "ENOUGH_SECONDS": 0}.items():
        monkeypatch.setattr(speed, name, value)


def test_every_learner_search_and_network_has_a_case():
    covered = {locate(case.method.target) for case in cases.CASES}
    covered |= {CODE[case.network["name"]] for case in cases.CASES}
    covered |= {RELAXATIONS[case.network.get("relaxation", "dense")] for case in cases.CASES}
    files = [
        path for group in ("baseline", "search", "model") for path in CONF.glob(f"**/{group}/*")
    ]
    written = [yaml.safe_load(path.read_bytes()) for path in files]
    offered = {locate(each.get("baseline", each)["_target_"]) for each in written}
    spaces = (yaml.safe_load(path.read_bytes()) for path in CONF.glob("**/space/*"))
    offered |= {locate(each.get("space", each)["_target_"]).network for each in spaces}
    # These searches have no network of their own, and timm's are not ours to check.
    offered -= {Evolving, Halves, Backbone, timm_network}
    assert len(offered) > 12
    assert offered <= covered


# The large networks take half a minute on a CPU, and the others' kernels have tests of their own.
@pytest.mark.parametrize(
    "name", ["fednas, private with local α", "fedavg, cnn", "local, derived", "fedbabu, resnet8"]
)
def test_the_cpu_agrees_with_float64(name):
    (case,) = (case for case in cases.CASES if case.name == name)
    assert 0 < compare.compare(case, CPU).worst < 1e-3


@pytest.mark.parametrize(
    ("fault", "wrong"),
    [
        (faults.wrong_gradient, {"gradients": 0.3, "updates": 0.3}),
        (faults.wrong_scores, {"outputs": 0.05}),
        (faults.wrong_statistics, {"BN statistics": None}),
        (faults.not_a_number, dict.fromkeys(["outputs", "gradients", "updates"], math.inf)),
    ],
)
def test_a_planted_fault_shows_in_its_own_quantity(quick, monkeypatch, fault, wrong):
    fault(monkeypatch.setattr)
    errors = compare.compare(QUICK, CPU).errors
    assert {name for name in errors if errors[name] > compare.TOLERANCE} == set(wrong)
    for name in filter(wrong.get, wrong):
        assert errors[name] == pytest.approx(wrong[name], rel=0.02)


@pytest.mark.parametrize("wrong", [{}, {"weight_decay": 0.0}, {"betas": (0.5, 0.999)}])
def test_the_brief_check_finds_a_faulty_adamw(monkeypatch, wrong):
    monkeypatch.setattr(compare, "DRAWS", 1)
    monkeypatch.setattr(
        brief, "CASES", [case for case in brief.CASES if "optimizer" in case.options]
    )
    faults.adamw_with(monkeypatch.setattr, **wrong)
    fault = brief.first_fault(CPU)
    assert "updates of 'fedavg, AdamW'" in fault if wrong else fault is None


def test_the_brief_check_finds_a_fault_in_the_supernet_for_large_images(monkeypatch):
    monkeypatch.setattr(compare, "DRAWS", 1)
    monkeypatch.setattr(brief, "CASES", [case for case in brief.CASES if case.spec == cases.LARGE])
    faults.wrong_strided_stem(monkeypatch.setattr)
    assert "'fednas, large images' are off by 30%" in brief.first_fault(CPU)


def test_one_unlucky_draw_is_no_fault(monkeypatch):
    draws = iter([{"gradients": 0.03}, {"gradients": 1e-6}])
    monkeypatch.setattr(compare, "_measure_errors", lambda *_: next(draws))
    assert compare.compare(QUICK, CPU).fault is None


def test_the_command_prints_a_report_and_fails_on_a_mismatch(quick, monkeypatch, capsys):
    assert main(["check", "device=cpu"]) == 0
    report = capsys.readouterr().out
    for part in (
        "FedNAS   ",
        "Device   cpu: ",
        "torch 2.",
        "  ok\n",
        "images per second",
        "passed",
    ):
        assert part in report
    faults.wrong_gradient(monkeypatch.setattr)
    assert main(["check", "--device", "cpu", "--brief"]) == 1
    report, error = capsys.readouterr()
    assert "WRONG" in report
    assert "'fedavg, derived' are off by 30%" in error


def test_the_command_replaces_what_runs_remember(quick, monkeypatch, tmp_path):
    pretend_gpu.everywhere(monkeypatch, tmp_path, in_children="import os; os._exit(1)")
    remember(torch.device("cuda:0"), "an earlier fault")
    assert choose_device("auto") == CPU
    assert main(["check"]) == 0
    assert choose_device("auto").type == "cuda"


@pytest.mark.parametrize("name", ["fedavg, derived", "fednas, search=partial"])
def test_the_branches_that_a_gpu_takes_agree_with_the_cpus(name, monkeypatch):
    (case,) = (case for case in cases.CASES if case.name == name)
    case = replace(case, network=case.network | {"cells": 1})
    # Only float32 is taken for a GPU's, so the reference keeps to the stock layers.
    monkeypatch.setattr(torch.Tensor, "is_cpu", property(lambda x: x.dtype != torch.float32))
    assert 0 < compare.compare(case, CPU).worst < 1e-3
