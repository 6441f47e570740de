import logging
import os
import random
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hydra import compose, initialize_config_dir, version
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf
from omegaconf.basecontainer import BaseContainer
from PIL import Image

import fednas
from fednas.cli import main
from fednas.on_device import thread_count
from fednas.store.checkpoint import Checkpoints
from tests import support

QUICK = ("baseline=fedavg", "device=cpu", "executor=inline", "logger=none", "report=false")
TINY = support.tiny("baseline=fedavg")


def clients(seed=0):
    rng = np.random.default_rng(seed)
    labels = np.arange(30) % 2
    brightness = labels[:, None, None, None] / 2
    return {name: (rng.random((30, 2, 8, 8)) / 2 + brightness, labels) for name in "ab"}


EXPORTING, CALLING = (
    (support.REPOSITORY / "docs/export.md").read_text(encoding="utf-8").split("## The Python API")
)


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def test_importing_fednas_loads_no_library():
    code = "import sys, fednas; print({'torch', 'numpy', 'hydra'} & set(sys.modules), dir(fednas))"
    printed = subprocess.check_output(
        [sys.executable, "-c", code], cwd=support.REPOSITORY, text=True
    )
    assert printed.startswith("set()")
    assert "'load_model'" in printed


def test_keywords_make_the_run_that_the_command_line_makes(tmp_path):
    settings = ["lr=1e-2", "clip=null", "class_weights=true", "dataset.image_size=[8,9]"]
    assert main([*TINY, *settings, "seed=3", f"out={tmp_path / 'command'}"]) == 0
    keywords = {"lr": 1e-2, "clip": None, "class_weights": True, "seed": np.int64(3)}
    keywords |= {"dataset": {"image_size": (8, 9)}, "mode": "global"}
    run = fednas.run(*TINY, **keywords, out=tmp_path / "Müller's ${run} (1)")
    assert run.folder == tmp_path / "Müller's ${run} (1)"
    theirs = type(run)(tmp_path / "command")
    assert run.config | {"out": ""} == theirs.config | {"out": ""}
    assert run.results["state_sha256"] == theirs.results["state_sha256"]


@pytest.mark.parametrize(
    ("overrides", "keywords", "message"),
    [
        ((), {"round": 3}, "Did you mean rounds"),
        ((), {"lr": -1}, "lr=-1"),
        ((), {"baseline": "fedsgd"}, "There is no baseline=fedsgd"),
        (("-m", "lr=1,2"), {}, "in a loop"),
        ((["rounds=1"],), {}, "as text"),
        (("dataset=tensors",), {}, "is for Python"),
        (("dataset=digits",), {"clients": clients()}, "Remove dataset"),
        ((), {"classes": ["a", "b"]}, "Add clients="),
    ],
)
def test_a_wrong_call_is_explained(tmp_path, overrides, keywords, message):
    with pytest.raises(fednas.FedNASError, match=message):
        fednas.run(*overrides, **keywords, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_own_tensors_resume_after_ctrl_c_by_their_content(tmp_path, monkeypatch):
    whole = fednas.run(*QUICK, clients=clients(), rounds=4, out=tmp_path / "whole")
    assert whole.results["test_accuracy"] > 0.9
    save, saved = Checkpoints.save, []

    def save_then_interrupt(self, state):
        save(self, state)
        saved.append(state.round)
        if saved == [1, 1, 2]:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Checkpoints, "save", save_then_interrupt)
    with pytest.raises(KeyboardInterrupt):
        fednas.run(*QUICK, clients=clients(), rounds=4, out=tmp_path / "cut")
    with pytest.raises(fednas.FedNASError, match="the data changed"):
        fednas.run(*QUICK, clients=clients(seed=1), rounds=4, out=tmp_path / "cut")
    resumed = fednas.run(*QUICK, clients=clients(), rounds=4, out=tmp_path / "cut")
    assert saved == [1, 1, 2, 2, 3, 3, 4, 4]  # before its scoring, and after
    assert resumed.results["state_sha256"] == whole.results["state_sha256"]


def test_a_clients_model_follows_tensors_that_move_or_come_back(tmp_path, monkeypatch):
    def run():
        return fednas.run(*QUICK, clients=clients(), mode="personalized", out=tmp_path / "run")

    def chances(**where):
        return fednas.load_model(stored, "b", **where).probabilities(clients()["b"][0])

    monkeypatch.setenv("FEDNAS_CACHE", str(tmp_path / "cache"))
    stored = run()
    expected = chances()
    shutil.rmtree(stored.folder / "sites")
    shutil.move(tmp_path / "cache", tmp_path / "moved")
    with pytest.raises(fednas.FedNASError, match=r"Give them to fednas\.run again"):
        chances()
    moved = tmp_path / "moved" / stored.config["dataset"]["root"]
    assert np.array_equal(chances(data=moved), expected)
    run()
    assert np.array_equal(chances(), expected)


def process_state(earlier_threads):
    def names(group):
        return {name: isinstance(each, dict) and names(each) for name, each in group.items()}

    root, ours = logging.getLogger(), logging.getLogger("fednas")
    return {
        "logging": [(each.level, each.propagate, list(each.handlers)) for each in (root, ours)],
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "threads": (set(threading.enumerate()) - earlier_threads, torch.get_num_threads()),
        "random": (random.getstate(), str(np.random.get_state()), torch.get_rng_state().tolist()),
        "process": (dict(os.environ), os.getcwd(), list(sys.argv), sys.stdout, sys.stderr),
        "hydra": (
            GlobalHydra.instance().hydra,
            version.getbase(),
            names(ConfigStore.instance().repo),
        ),
        "resolvers": dict(BaseContainer._resolvers),
        "gradients": torch.is_grad_enabled(),
    }


def test_a_call_inside_another_hydra_app_leaves_no_trace(tmp_path, monkeypatch):
    fednas.run(*TINY, out=tmp_path / "first")  # what importing a library does is not a call's doing
    monkeypatch.setattr(BaseContainer, "_resolvers", dict(BaseContainer._resolvers))
    monkeypatch.setattr(ConfigStore.instance(), "repo", dict(ConfigStore.instance().repo))
    OmegaConf.register_new_resolver("by", lambda: "theirs", replace=True)
    ConfigStore.instance().repo.pop("recipe", None)
    ConfigStore.instance().store("global", {"lr": 9}, group="recipe/digits", package="_global_")
    (tmp_path / "theirs.yaml").write_text("answer: ${by:}")
    with initialize_config_dir(str(tmp_path), version_base="1.2"), torch.no_grad(), thread_count(2):
        earlier_threads = set(threading.enumerate())  # other tests' own, which may end meanwhile
        before = process_state(earlier_threads)
        run = fednas.run(*TINY, out=tmp_path / "run")
        fednas.load_model(run).export(tmp_path / "export")
        with pytest.raises(fednas.FedNASError):
            fednas.run("no_such_key=1")
        assert process_state(earlier_threads) == before
        assert compose("theirs").answer == "theirs"
    assert run.config["lr"] != 9


def test_a_call_works_in_another_thread(tmp_path):
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(fednas.run, *TINY, out=tmp_path).result()
    assert run.results["status"] == "finished"


def test_the_api_pages_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = fednas.run
    monkeypatch.setattr(fednas, "run", lambda *a, **k: run(*a, *QUICK[1:], **k), raising=False)
    names = {}
    for example in blocks(CALLING, "python"):
        exec(example, names)
    right = np.array(
        names["same"].probabilities(names["images"]).argmax(1) == names["digits"].target
    )
    assert right.mean() > 0.5
    assert names["same"].classes[7] == "seven"


def test_the_export_pages_examples(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    os.mkdir("scans")
    pixels = np.random.default_rng(0).integers(256, size=(30, 45, 3), dtype=np.uint8)
    for name in ("seven.png", "scans/1.png"):
        Image.fromarray(pixels).save(name)
    train, *commands = (
        shlex.split(c, comments=True)[1:] for c in blocks(EXPORTING, "sh")[0].splitlines()
    )
    assert [main(each) for each in ([*train, *TINY], *commands)] == [0] * 4
    predicted = capsys.readouterr().out.splitlines()[-1].split("\t")[1]
    names = {}
    exec(blocks(EXPORTING, "python")[0], names)
    assert capsys.readouterr().out == f"{predicted}\n"
    prepared = fednas.load_model("runs/digits").preprocess("seven.png")
    np.testing.assert_allclose(names["images"], prepared, atol=1e-6)
