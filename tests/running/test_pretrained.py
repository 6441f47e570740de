import shutil

import huggingface_hub
import numpy as np
import onnxruntime
import pytest
import timm
import torch
import torchvision
from safetensors.torch import load_file, save_file
from sklearn.linear_model import Ridge

import fednas
from fednas.cli import main
from fednas.errors import FedNASError
from fednas.heads.personal import SCALES
from fednas.heads.ridge import PENALTIES
from fednas.inference.card import licence_warnings
from fednas.models import pretrained, timm_models
from fednas.models.adapters import add_adapters
from fednas.models.resnet import resnet8
from fednas.models.spec import NetworkSpec
from fednas.site.storage import simulated_folder
from fednas.store.checkpoint import Checkpoints
from tests import support
from tests.runs import FEDAVG, models_met, tasks_performed

SMALL = (*FEDAVG, "model=resnet8", "rounds=1")


def saved(network, path):
    """With norms unlike a new network's."""
    for name, tensor in network.state_dict().items():
        if tensor.ndim == 1:
            tensor.uniform_(*((-0.3, 0.3) if name.endswith(("bias", "mean")) else (0.5, 1.5)))
    save_file(network.state_dict(), path)
    return path


@pytest.fixture
def small(tmp_path):
    torch.manual_seed(0)
    return saved(resnet8(NetworkSpec(1, (8, 8), 3)), tmp_path / "my weights.safetensors")


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    torch.manual_seed(0)
    return saved(torchvision.models.resnet18(), tmp_path_factory.mktemp("w") / "model.safetensors")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """No network, and whatever copy the test puts in the list."""

    def unreachable(*_, **__):
        raise ConnectionError

    copies = [None]
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_, **__: copies[-1])
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", unreachable)
    return copies


@pytest.mark.parametrize(
    "choice",
    [
        ("baseline=fedavg", "model=resnet18"),
        ("baseline=fedavg", "model=timm"),
        ("space=resnet", "search=evolution", "search.pick=largest"),
    ],
    ids=lambda choice: choice[1],
)
def test_the_features_are_those_of_the_weights_own_network(large, hub, choice):
    hub.append(str(large))
    plan = support.plan(*choice, "pretrained=true", "dataset.image_size=16")
    augment = plan.blueprints.augment
    assert (*augment.mean, *augment.std) == pytest.approx((0.449, 0.226))
    ours = plan.recipe.steps[-1](plan.recipe.start).learner.network
    theirs = torchvision.models.resnet18()
    theirs.load_state_dict(load_file(large))
    theirs.fc, grey, seen = torch.nn.Identity(), torch.randn(2, 1, 16, 16).double(), []
    list(ours.children())[-1].register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    assert ours.double().eval()(grey).shape == (2, 10)
    expected = theirs.double().eval()(grey.repeat(1, 3, 1, 1))
    # The weights for grey images were summed in float32.
    assert (seen[0] - expected).abs().max() < 1e-6 * expected.abs().max()


def test_a_site_exports_a_part_of_the_network_and_needs_no_weights_for_it(run, large, tmp_path):
    copy = shutil.copy(large, tmp_path)
    stored = run(
        *("experiment=sites", "space=resnet", "dataset=digits", "dataset.image_size=32"),
        *(f"pretrained={copy}", "search.budgets=[0.05,0.03]", "search.generations=1"),
        *("search.population=2", "rounds=1", "dataset.limit=60", "select=accuracy"),
    )
    (tmp_path / "model.safetensors").unlink()
    scored = fednas.load_model(stored, "1").network.state_dict()
    shutil.rmtree(stored.folder / "sites")
    assert main(["export", str(stored.folder), "--client", "1"]) == 0
    folder = stored.folder / "export/client-1"
    model, images = fednas.load_model(folder), np.random.default_rng(0).random((3, 32, 32))
    assert (folder / "model.onnx").stat().st_size < large.stat().st_size / 10
    torch.testing.assert_close(model.network.state_dict(), scored, rtol=0, atol=0)
    assert model.card.network.genotype["choices"]["scale"] < 1
    assert model.card.preprocessing.std == pytest.approx((0.226,))
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    (logits,) = session.run(None, {"images": model.preprocess(images).numpy()})
    np.testing.assert_allclose(
        torch.tensor(logits).softmax(1), model.probabilities(images), atol=1e-3
    )


def test_the_closed_form_head_is_centralised_ridge_regression(run, small):
    choice = *SMALL, f"pretrained={small}", "freeze_backbone=true", "closed_form_head=true"
    with models_met() as met:
        stored = run(*choice, "dataset.limit=120")
    federation, (_, start) = support.federation(*choice, "dataset.limit=120"), met[3]
    network = resnet8(NetworkSpec(1, (8, 8), 3)).eval()
    network.load_state_dict(load_file(small))
    network.head3 = torch.nn.Identity()
    train = sum((c.train for c in federation.clients[1:]), federation.clients[0].train)
    pixels = torch.tensor(federation.images.pixels.open()[train.rows])
    features = network(pixels / 127.5 - 1).detach().double()
    ours = features @ start["head3.weight"].double().T + start["head3.bias"]
    scale = ours.sum(1).mean().item()  # the outputs of each image add up to 1
    assert np.abs(SCALES / scale - 1).min() < 1e-4
    x, y = features / features.var(0, correction=0).mean().sqrt(), np.eye(10)[train.labels]
    theirs = (Ridge(penalty * len(y)).fit(x, y).predict(x) for penalty in PENALTIES)
    assert min(np.abs(ours.numpy() / scale - each).max() for each in theirs) < 3e-3
    assert stored.results["phases"]["head"]["bytes_up"] < 3 * (64 * 64 + 4 * 640 + 2000)


@pytest.mark.parametrize("more", [("mode=personalized",), ("privacy=dp", "privacy.noise=1")])
def test_a_frozen_backbone_stays_as_it_is(run, small, more):
    with models_met() as met:
        stored = run(*SMALL, f"pretrained={small}", "freeze_backbone=true", *more)
    client = "0" if more[0].startswith("mode") else None
    start, end = met[0][1], fednas.load_model(stored, client).network.state_dict()
    changed = {name for name in start if not torch.equal(start[name], end[name])}
    assert changed == {"head3.weight", "head3.bias"}
    assert torch.equal(end["bn1.running_var"], load_file(small)["bn1.running_var"])


def test_adapters_alone_travel_and_a_loaded_model_has_them_merged(run, small):
    stored = run(*SMALL, f"pretrained={small}", "tuning=lora", "closed_form_head=true")
    model, start = fednas.load_model(stored), load_file(small)
    ours, name = model.network.state_dict(), "layer3.0.conv2.weight"
    assert torch.linalg.matrix_rank((ours[name] - start[name]).flatten(1), rtol=1e-3) == 8
    assert torch.equal(ours["bn1.running_var"], start["bn1.running_var"])
    assert stored.results["parameters"] == sum(x.numel() for x in model.network.parameters())
    assert stored.results["phases"]["train"]["bytes_up"] < 3 * small.stat().st_size / 10

    federation = support.federation(*SMALL)
    test = sum((each.test for each in federation.clients), federation.test)
    named = model.probabilities(federation.images.pixels.open()[test.rows]).argmax(1)
    assert np.mean(named == test.labels) == pytest.approx(stored.results["test_accuracy"])


def test_no_rounds_give_the_closed_form_head(run, small):
    choice = *SMALL, f"pretrained={small}", "tuning=head", "closed_form_head=true"
    alone, still = run(*choice, "rounds=0").results, run(*choice, "lr=1e-9", out="b").results
    assert (alone["rounds"], alone["confusion"]) == (0, still["confusion"])


@pytest.mark.parametrize("choice", ["baseline=local", "baseline=ditto", "keep_local=[norms]"])
def test_what_stays_on_a_client_starts_from_the_weights_too(run, small, choice):
    stored = run(*SMALL, f"pretrained={small}", "mode=personalized", choice, "lr=1e-9")
    last = Checkpoints(stored.folder / "checkpoint/train").load_final().latest
    own = simulated_folder(stored.folder, 0).get("train", last.personal[0])
    (name,) = (name for name in own if name.removeprefix("kept:") == "bn1.bias")
    torch.testing.assert_close(own[name], load_file(small)["bn1.bias"])


def test_the_weights_count_by_their_content(run, small, tmp_path):
    run(*SMALL, f"pretrained={small}")
    with tasks_performed() as tasks:
        run(*SMALL, f"pretrained={shutil.copy(small, tmp_path / 'moved')}")
    assert not tasks
    saved(resnet8(NetworkSpec(1, (8, 8), 3)), small)
    for other in (small, "false"):
        with pytest.raises(FedNASError, match="the pretrained weights changed"):
            run(*SMALL, f"pretrained={other}")


def test_a_transformer_of_timm_trains_and_loads(run, tmp_path):
    torch.manual_seed(0)
    weights = saved(timm.create_model("test_vit"), tmp_path / "vit.safetensors")
    choice = "model=timm", "model.architecture=test_vit", "dataset.image_size=32"
    with models_met() as met:
        stored = run(*SMALL, *choice, f"pretrained={weights}", "closed_form_head=true")
    start = next(shared for task, shared in met if task.kind == "train")
    assert torch.equal(start["norm.weight"], load_file(weights)["norm.weight"])
    assert fednas.load_model(stored).probabilities(np.zeros((1, 32, 32))).shape == (1, 10)


@pytest.mark.parametrize("model", ["resnet18", "timm"])
def test_weights_under_a_wrappers_names_are_loaded(large, tmp_path, model):
    given = load_file(large)
    save_file({f"encoder.{name}": each for name, each in given.items()}, path := tmp_path / "w")
    plan = support.plan(*SMALL, f"model={model}", f"pretrained={path}")
    start = plan.recipe.steps[-1](plan.recipe.start).learner.network.state_dict()
    given["conv1.weight"] = given["conv1.weight"].sum(1, keepdim=True)
    new = {name for name in start if not torch.equal(start[name], given[name])}
    assert new == {"fc.weight", "fc.bias"}


@pytest.mark.parametrize("architecture", ["vit_tiny_patch16_224", "densenet121"])
def test_a_size_that_does_not_fit_is_refused_with_one_that_does(run, architecture):
    choice = "model=timm", f"model.architecture={architecture}", "dataset.image_size=28"
    with pytest.raises(FedNASError, match=r"cannot take 28 × 28 px.*Use dataset.image_size=32\."):
        run(*SMALL, *choice)


def test_a_run_that_began_at_such_a_size_goes_on(run, monkeypatch):
    choice = *SMALL, "model=timm", "model.architecture=test_convnext", "dataset.image_size=34"
    with monkeypatch.context() as patch:
        patch.setattr(timm_models, "require_size", lambda *_: None)
        run(*choice)
    stored = run(*choice, "rounds=2")
    assert fednas.load_model(stored).probabilities(np.zeros((1, 34, 34))).shape == (1, 10)


@pytest.mark.parametrize("architecture", ["dla46_c", "deit_tiny_distilled_patch16_224"])
def test_a_closed_form_head_fills_any_kind_of_classifier(run, architecture):
    choice = "model=timm", f"model.architecture={architecture}", "dataset.image_size=32"
    frozen = "freeze_backbone=true", "closed_form_head=true", "lr=1e-9", "dataset.limit=200"
    assert run(*SMALL, *choice, *frozen).results["test_accuracy"] > 0.4  # chance is 0.1


def cached_snapshot(hub_folder, revision, weights=None):
    folder = hub_folder / "models--timm--resnet18.a1_in1k"
    (folder / "snapshots" / revision).mkdir(parents=True)
    (folder / "refs").mkdir(exist_ok=True)
    (folder / "refs/main").write_text(revision)
    if weights:
        (folder / "snapshots" / revision / "model.safetensors").symlink_to(weights)


def test_a_run_keeps_its_revision_when_the_hubs_main_moves_on(run, large, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(hub := tmp_path / "hub"))
    first, without_weights, newer = (digit * 40 for digit in "abc")
    cached_snapshot(hub, first, large)
    cached_snapshot(hub, without_weights)
    choice = *SMALL, "model=resnet18", "pretrained=true", "tuning=head", "dataset.limit=20"
    choice += ("partition.clients=2",)
    expected = {"resnet18.a1_in1k": {"revision": first, "licence": "apache-2.0"}}
    assert run(*choice, "partition=iid").results["hub_weights"] == expected

    save_file({"of another network": torch.zeros(1)}, tmp_path / "other.safetensors")
    cached_snapshot(hub, newer, tmp_path / "other.safetensors")
    longer = run(*choice, "partition=iid", "rounds=2")
    assert (longer.results["hub_weights"], longer.results["rounds"]) == (expected, 2)
    assert fednas.load_model(longer).card.licence == "apache-2.0"


@pytest.mark.parametrize(
    ("architecture", "warns"), [("convnextv2_atto.fcmae", True), ("resnet50.a1_in1k", False)]
)
def test_a_licence_that_forbids_commercial_use_is_named(architecture, warns):
    facts = {architecture: {"licence": pretrained.licence_of(architecture)}}
    said = " ".join(licence_warnings(facts))
    assert ("cc-by-nc-4.0, which forbids commercial use" in said) == warns


def test_an_adapters_start_depends_on_its_layer_alone():
    def starts(draws_before):
        torch.rand(draws_before)
        add_adapters(network := resnet8(NetworkSpec(1, (8, 8), 3)))
        return {name: x for name, x in network.state_dict().items() if "lora_A" in name}

    first, second = starts(1), starts(100)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert len({tensor.flatten()[0].item() for tensor in first.values()}) == len(first) > 3


def test_prepare_fetches_the_weights(hub, large, monkeypatch, capsys):
    asked = []
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda *a, **_: asked.append(a) or large
    )
    assert main(["prepare", "baseline=fedavg", "model=resnet18", "pretrained=true"]) == 0
    assert asked == [("timm/resnet18.a1_in1k", "model.safetensors")]


@pytest.mark.parametrize(
    ("overrides", "says"),
    [
        (["model=resnet18", "pretrained=true"], "resolve/main/model.safetensors.*pretrained=PATH"),
        (["pretrained=true"], "no pretrained weights for model=resnet8"),
        (["pretrained=missing.safetensors"], "there is no file"),
        ([f"pretrained={__file__}"], "not a safetensors file"),
        (["model=cnn", "pretrained={}"], "has no tensor 0.weight"),
        (["model=resnet18", "pretrained={}"], r"conv1.weight is \[16, 1, 3, 3\], not \[64, 1, 7"),
        (["model=timm", "pretrained={}"], "does not fit"),
        (["model=timm", "model.architecture=hf-hub:a/b"], "timm has no architecture"),
        (["pretrained={}", "privacy=dp", "privacy.noise=1"], "Add freeze_backbone=true"),
        (["tuning=lora"], "Add pretrained=true"),
        (["pretrained={}", "tuning=auto"], "Use tuning=head, lora or full"),
        (["pretrained={}", "rounds=0"], "Add closed_form_head=true"),
        (["closed_form_head=true", "privacy=dp", "privacy.noise=1"], "does not cover the sums"),
    ],
)
def test_refusals(run, small, hub, overrides, says):
    with pytest.raises(FedNASError, match=says):
        run(*SMALL, *(each.format(small) for each in overrides))


@pytest.mark.parametrize("choice", ["freeze_backbone=true", "keep_local=[norms]"])
def test_a_lost_model_is_made_again_even_of_a_client_that_never_trained(run, small, choice):
    one = "mode=personalized", "clients_per_round=1", "closed_form_head=true"
    stored = run(*SMALL, f"pretrained={small}", *one, choice)
    scored = [fednas.load_model(stored, each).network.state_dict() for each in "012"]
    for path in stored.folder.glob("sites/*/model.json"):
        path.unlink()
    again = [fednas.load_model(stored, each).network.state_dict() for each in "012"]
    torch.testing.assert_close(again, scored, rtol=0, atol=0)
