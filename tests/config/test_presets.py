"""Every preset composes at full size, and runs shrunk on generated stand-ins for its images."""

import numpy as np
import pytest
import yaml

from fednas.config import EXPERIMENTS
from fednas.config.combinations import refuse_nonsense
from fednas.config.settings import Settings
from fednas.data.cifar10 import CLASSES
from fednas.running.experiment import run_experiment
from tests import support
from tests.data.samples import write_images
from tests.data.test_gld23k import local_copy

PRESETS = sorted(path.stem for path in EXPERIMENTS.glob("*.yaml"))
SHRUNK = ("dataset.image_size=8", "rounds=1", "retrain.rounds=1", "search.warmup_rounds=0")
SHRUNK += ("local_epochs=1", "retrain.local_epochs=1", "retrain.channels=4", "retrain.cells=1")
SHRUNK += ("clients_per_round=1", "dataset.limit=60", "search.candidates=[none,dil_conv_3x3]")


def axes(preset):
    content = yaml.safe_load((EXPERIMENTS / f"{preset}.yaml").read_text(encoding="utf-8"))
    params = content.get("hydra", {}).get("sweeper", {}).get("params", {})
    return {key: str(values).split(",") for key, values in params.items()}


def settings_of(preset, *overrides):
    return Settings.checked(support.composed(f"experiment={preset}", *overrides))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    cifar, landmarks = tmp_path_factory.mktemp("cifar"), tmp_path_factory.mktemp("landmarks")
    counts = {"train": 8, "test": 1}
    write_images(
        cifar, *(f"{s}/{c}/{i}.png" for s in counts for c in CLASSES for i in range(counts[s]))
    )
    local_copy(landmarks)
    arrays, each = tmp_path_factory.mktemp("arrays") / "writers.npz", np.arange(80)
    images = np.random.default_rng(0).integers(256, size=(len(each), 8, 8), dtype=np.uint8)
    np.savez(arrays, images=images, labels=each % 2, writer=each // 20)
    return {
        "digits": [],
        "echoes": [],
        "cifar10": [f"dataset.root={cifar}"],
        "folder": [f"dataset.root={cifar}"],
        "npz": [f"dataset.root={arrays}"],
        "gld23k": [f"dataset.root={landmarks}", "dataset.min_user_images=6"],
    }


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_composes_and_runs_shrunk(preset, data, backbones, tmp_path):
    first = {key: values[0] for key, values in axes(preset).items()}
    narrowed = [f"{key}={value}" for key, value in first.items()]
    full = settings_of(preset, *narrowed)
    for key in first.keys() - {"seed", "lr"}:
        for value in axes(preset)[key][1:]:
            refuse_nonsense(settings_of(preset, *narrowed, f"{key}={value}"))

    among_backbones = full.space.name == "backbones"
    narrowed += [*backbones[2:], "rounds=0"] if among_backbones else ["pretrained=false"]
    narrowed += ["model=cnn"] if full.model.name in ("densenet201", "resnet18") else []
    narrowed += ["clients_per_round=3"] if full.privacy.private else []  # or none may be drawn
    if full.partition.name == "lda":
        narrowed.append("partition.min_images=10")
    if full.search.name == "evolution":
        narrowed += ["search.generations=1", "search.population=2", "search.shared_rounds=0"]
        narrowed.append(f"search.trial_epochs={0 if full.pretrained else 1}")
    shrunk = support.tiny(*SHRUNK, *data[full.dataset.name], *narrowed, f"out={tmp_path}")
    if full.partition.name == "natural":
        shrunk.remove("partition.clients=3")
    if full.partition.name == "paper":  # that one draw needs all 50,000 images
        shrunk.append("partition=lda")
    stored = run_experiment(settings_of(preset, *shrunk))
    assert stored.results["status"] == "finished"
    assert stored.config["mode"]["name"] == full.mode.name


def test_the_global_presets_have_the_papers_settings():
    search, fixed = settings_of("paper_global"), settings_of("paper_global_densenet")
    for each in (search, fixed):
        assert (each.partition.name, each.partition.clients, each.batch_size) == ("paper", 16, 64)
        assert each.clients_per_round is None
    assert (search.rounds, search.local_epochs, search.lr, search.alpha_lr) == (50, 5, 0.025, 3e-4)
    assert (search.model.channels, search.model.cells) == (16, 8)
    retrain = search.retrain
    assert (retrain.rounds, retrain.local_epochs, retrain.drop_path) == (500, 15, 0.5)
    assert (fixed.model.name, fixed.rounds, fixed.local_epochs, fixed.lr) == (
        ("densenet201", 100, 20, 0.08)
    )


@pytest.mark.parametrize(
    ("baseline", "model", "rounds", "on_cifar10", "on_gld23k"),
    [
        ("fednas", "supernet", 500, 0.01, 0.1),
        ("fedavg", "resnet18", 500, 0.01, 0.1),
        ("ditto", "resnet18", 3000, 0.001, 0.001),
        ("perfedavg", "resnet18", 3000, 0.003, 0.003),
        ("maml", "resnet18", 500, 0.003, 0.003),
    ],
)
def test_each_method_defaults_to_the_papers_best_lr(baseline, model, rounds, on_cifar10, on_gld23k):
    for preset, lr in (("paper_lda", on_cifar10), ("paper_gld23k", on_gld23k)):
        each = settings_of(preset, f"baseline={baseline}")
        assert (each.model.name, each.rounds, each.lr, each.batch_size) == (model, rounds, lr, 32)
        assert each.clients_per_round == 5
