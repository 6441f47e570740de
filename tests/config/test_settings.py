import re

import pytest
from hydra import compose, initialize_config_dir
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from fednas.config import CONF, composed, quote_override
from fednas.config.combinations import refuse_nonsense
from fednas.config.settings import Settings
from fednas.errors import FedNASError
from fednas.store.identity import flattened
from tests import support


@pytest.fixture(scope="module")
def defaults():
    return composed([])


def changed(config, key, value):
    head, _, rest = key.partition(".")
    return config | {head: changed(config[head], rest, value) if rest else value}


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("rounds", -1, "rounds=-1: should be greater than or equal to 0"),
        ("rounds", 2.5, "rounds=2.5: should be a whole number"),
        ("rounds", True, "should be a number"),
        ("lr", "fast", "lr=fast: should be a number"),
        ("lr", float("nan"), "should be a finite number"),
        ("momentum", 1, "should be less than 1"),
        ("threads", 10**11, "should be less than or equal to 4096"),
        ("overwrite", "maybe", "should be true or false"),
        ("schedule", "linear", "should be 'cosine', 'constant' or 'cosine_rounds'"),
        ("retrain", 3, "set its keys one by one"),
        ("partition.alpha", 0, "partition.alpha=0: should be greater than 0"),
        ("dataset.image_size", 4, "dataset.image_size=4: should be greater than or equal to 8"),
        ("search.candidates", "sep_conv_3x3", "written as [a,b]"),
        ("search.candidates", ["none"], "two or more of none, max_pool_3x3"),
        ("search._target_", "nowhere.Thing", "check the name and PYTHONPATH"),
        ("baseline._target_", "os.getcwd", "must name a subclass of Learner"),
        ("baseline.typo", 1, "baseline.typo is not a setting"),
    ],
)
def test_a_bad_value_is_named_with_what_would_do(defaults, key, value, message):
    with pytest.raises(FedNASError, match=re.escape(message)) as refusal:
        Settings.checked(changed(defaults, key, value))
    assert "\n" not in str(refusal.value)


def test_all_bad_values_are_listed_at_once(defaults):
    with pytest.raises(FedNASError, match=r"lr=0.*\nseed=-1"):
        Settings.checked(defaults | {"seed": -1, "lr": 0})


@given(st.data(), st.sampled_from([None, True, -1, 0, 1e400, 10**30, "", "a", [], [None], {}]))
def test_any_value_for_any_key_gives_settings_or_our_error(defaults, data, value):
    key = data.draw(st.sampled_from([*defaults, *flattened(defaults)]))
    try:
        settings = Settings.checked(changed(defaults, key, value))
        refuse_nonsense(settings)
    except FedNASError:
        return
    assert Settings.checked(settings.as_config()) == settings


@pytest.mark.parametrize(
    ("overrides", "fix"),
    [
        ("mode=retrain", "needs a genotype"),
        ("genotype=DARTS_V2", "use mode=retrain"),
        ("model=cnn", "add baseline=fedavg"),
        ("baseline=fedavg model=supernet", "Remove model=supernet"),
        ("baseline=fedavg model=derived", "needs a genotype"),
        ("baseline=fedavg search=partial", "Remove search=partial"),
        ("baseline=random genotype=DARTS_V2", "draws its own genotype"),
        ("search=sampled compile=true", "Remove compile=true"),
        ("mode=personalized baseline=maml compile=true", "Remove compile=true"),
        (
            "mode=personalized baseline=perfedavg baseline.hessian_free=true precision=bfloat16",
            "Use precision=float32",
        ),
        ("search=partial model.channels=6", "a multiple of 4"),
    ],
)
def test_nonsense_is_refused_with_its_fix(overrides, fix):
    with pytest.raises(FedNASError, match=fix):
        refuse_nonsense(Settings.checked(support.composed(*overrides.split())))


def test_cifar10_defaults_to_the_papers_settings():
    def values(*overrides):
        settings = Settings.checked(composed(["dataset=cifar10", *overrides]))
        refuse_nonsense(settings)
        schedule = settings.rounds, settings.local_epochs, settings.batch_size, settings.lr
        return settings.model.name, settings.partition.clients, *schedule

    assert values("partition=paper") == ("supernet", 16, 50, 5, 64, 0.025)
    assert values("baseline=fedavg") == ("densenet201", 16, 100, 20, 64, 0.08)
    assert values("mode=personalized") == ("supernet", 20, 500, 1, 32, 0.01)
    assert values("mode=personalized", "baseline=ditto") == ("resnet18", 20, 3000, 1, 32, 0.001)


@pytest.mark.parametrize(
    "text",
    ["X-rays (2024)", "Müller", "~/data", r"\\nas\share", "C:\\runs\\", "it's, a=${b}", "007"],
)
def test_paths_and_genotypes_arrive_as_typed(text):
    keys = "out", "genotype", "dataset.root", "dataset.columns.label"
    config = composed(["dataset=table", *(f"{key}={text}" for key in keys)])
    assert config["out"] == config["genotype"] == config["dataset"]["root"] == text
    assert config["dataset"]["columns"]["label"] == text


@given(st.text("\\'\"${} ,=[(a1é", min_size=1, max_size=8))
def test_any_path_survives_hydras_parser(text):
    path = f"/{text}"
    (override,) = OverridesParser.create().parse_overrides([quote_override(f"out={path}")])
    assert OmegaConf.create({"out": override.value()}).out == path


def test_hydra_alone_still_composes_the_defaults():
    with initialize_config_dir(str(CONF), version_base="1.3"):
        assert compose("config").server.name == "fedavg"
