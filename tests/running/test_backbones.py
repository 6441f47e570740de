"""The search among pretrained backbones, in whole runs."""

import json
import re
import shutil
import sys
from collections import Counter
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from sklearn.linear_model import Ridge

import fednas
from fednas.cli import main
from fednas.config.combinations import refuse_nonsense
from fednas.data.digits import Digits
from fednas.data.images import Shard
from fednas.errors import FedNASError
from fednas.heads.ridge import PENALTIES
from fednas.models import onnx_runtime
from fednas.models.backbone import Backbone
from fednas.models.inference import for_inference
from fednas.planning import simulation
from fednas.running import estimate, preview
from fednas.site.messages import unpacked
from fednas.site.training import Train
from fednas.store.checkpoint import Checkpoints
from tests import support
from tests.backbones import BUDGETS, CONVOLUTIONAL, ONE, TRANSFORMER
from tests.federation.bench import crossings, with_arrays
from tests.runs import Crash, change_tests, models_met, outcome, rounds_trained, tasks_performed

DATA = "dataset.limit=450", "partition=iid", "val_share=0.3"
FROZEN = *DATA, "rounds=0"
FEW_FROZEN = "dataset.limit=90", *FROZEN[1:]  # where no accuracy is checked

pytestmark = pytest.mark.usefixtures("quick_backbones")


@pytest.fixture(scope="module")
def frozen_with_messages(tmp_path_factory, backbones):
    with crossings() as crossed:
        return support.run(tmp_path_factory.mktemp("frozen"), *backbones, *FROZEN, *ONE), crossed


@pytest.fixture
def frozen(frozen_with_messages):
    """One network, without a search or tuning. Never write to its folder."""
    return frozen_with_messages[0]


@pytest.fixture(scope="module")
def searched(tmp_path_factory, backbones):
    """With its tasks, and how often each image met each network."""
    met, exits = Counter(), Backbone.exits

    def counting(network, images):
        if not torch.jit.is_tracing() and images.any():
            met.update((network.body.timm_name, each.numpy().tobytes()) for each in images)
        return exits(network, images)

    def checked_on_a_blank_image(network, image):
        return for_inference(network, torch.zeros_like(image))

    with pytest.MonkeyPatch.context() as patch, tasks_performed() as tasks:
        patch.setattr(Backbone, "exits", counting)
        patch.setattr("fednas.heads.features.for_inference", checked_on_a_blank_image)
        overrides = *backbones, *FROZEN, BUDGETS, "search.images=64"
        return support.run(tmp_path_factory.mktemp("searched"), *overrides), tasks, met


@pytest.fixture
def federation(backbones):
    return support.federation(*backbones, *DATA)


def choices(task):
    return task.blueprint.network.genotype["choices"]


def accuracy(model, federation, test):
    named = model.probabilities(federation.images.pixels.open()[test.rows]).argmax(1)
    return np.mean(named == test.labels)


def test_no_client_runs_a_network_above_its_budget_and_all_that_can_lend_do(searched):
    stored, tasks, _ = searched
    macs = {each["network"]: each["macs"] for each in stored.results["candidates"]}
    budgets, lenders = [5e6, 3e6, 1.5e6], {}
    for task in tasks:
        cost = macs[task.blueprint.network.genotype["text"]]
        assert cost <= budgets[task.site]
        if task.kind == "sum_features":
            lenders.setdefault((task.stage, task.round, cost), set()).add(task.site)
    for (_, _, cost), sites in lenders.items():
        assert sites == {site for site, most in enumerate(budgets) if cost <= most}
    assert {name.split()[0] for name in macs} == {CONVOLUTIONAL, TRANSFORMER}
    assert any("early" in name for name in macs)


def test_poor_candidates_are_dropped_and_features_are_computed_once(searched):
    stored, _, met = searched
    first, second = (
        [x for x in stored.results["candidates"] if x["generation"] == n] for n in (1, 2)
    )
    assert len(second) < len(first)
    assert min(first, key=lambda x: x["error"])["network"] in [x["network"] for x in second]
    assert max(x["images"] for x in first) < max(x["images"] for x in second)
    assert set(met.values()) == {1}


def test_an_export_needs_no_data_and_is_what_the_results_say(searched, federation, tmp_path):
    stored, client = searched[0], searched[0].results["clients"][1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Digits, "read", None)
        assert main(["export", str(stored.folder), "--client", "1", "--out", str(tmp_path)]) == 0
    card, content = (
        json.loads((tmp_path / "model.json").read_bytes()),
        (tmp_path / "model.onnx").read_bytes(),
    )
    assert 0 <= 1e6 * client["megabytes"] - len(content) < 2000
    assert (card["megabytes"], card["latency_ms"]) == (client["megabytes"], client["latency_ms"])
    assert client["budget"] == {"macs": 3_000_000}

    steps, test = card["preprocessing"], federation.clients[1].test
    assert steps["height"] == client["genotype"]["choices"]["size"]
    images = (Image.fromarray(each[0]) for each in federation.images.pixels.open()[test.rows])
    pixels = np.array(
        [each.resize((steps["width"], steps["height"]), Image.BILINEAR) for each in images]
    )
    normalised = np.float32((pixels[:, None] / 255 - steps["mean"][0]) / steps["std"][0])
    (logits,) = onnx_runtime.session(content).run(None, {"images": normalised})
    assert np.mean(logits.argmax(1) == test.labels) == pytest.approx(
        client["test_accuracy"], abs=0.04
    )
    assert accuracy(fednas.load_model(tmp_path), federation, test) == client["test_accuracy"]


def test_an_int8_export_states_its_own_accuracy_and_size(searched, federation, tmp_path, capsys):
    command = ["export", str(searched[0].folder), "--client", "0", "--out", str(tmp_path)]
    assert main(command) == 0
    size, exact = (tmp_path / "model.onnx").stat().st_size, fednas.load_model(tmp_path)
    assert main([*command, "--int8"]) == 0
    assert "in int8 and" in capsys.readouterr().out
    model, pixels = fednas.load_model(tmp_path), federation.images.pixels.open()[:50]
    assert sorted(each.name for each in tmp_path.iterdir()) == ["model.json", "model.onnx"]
    assert model.card.megabytes * 1e6 == pytest.approx(
        (tmp_path / "model.onnx").stat().st_size, abs=2
    )
    assert model.card.megabytes * 1e6 < 0.4 * size
    assert model.card.test_accuracy == accuracy(model, federation, federation.clients[0].test)
    assert 0 < np.abs(model.probabilities(pixels) - exact.probabilities(pixels)).mean() < 0.02

    Image.fromarray(pixels[0, 0]).save(image := tmp_path / "digit.png")
    assert main(["predict", str(tmp_path), str(image)]) == 0
    assert capsys.readouterr().out.split("\t")[1] == model.predict(pixels[:1])[0]
    assert main(["export", str(tmp_path), "--int8"]) == 1
    assert "needs training and test images" in capsys.readouterr().err


def test_a_lost_model_is_made_again(searched, tmp_path):
    folder = shutil.copytree(searched[0].folder, tmp_path / "run")
    shutil.rmtree(folder / "sites")
    again, first = (fednas.load_model(each, "0").network for each in (folder, searched[0]))
    torch.testing.assert_close(again.state_dict(), first.state_dict(), rtol=0, atol=0)


def test_the_common_head_is_balanced_ridge_regression_on_timms_own_features(
    frozen, backbones, federation
):
    model = fednas.load_model(frozen)
    file = Path(backbones[3].partition("=")[2], f"{CONVOLUTIONAL}.safetensors")
    body = timm.create_model(CONVOLUTIONAL, features_only=True, out_indices=(3, 4)).eval()
    body.load_state_dict(load_file(file), strict=False)
    train = sum((each.train for each in federation.clients), Shard.empty())
    images = model.preprocess(federation.images.pixels.open()[train.rows])
    with torch.no_grad():
        logits = model.network(images).numpy()
        images = images.double()
        pooled = [maps.mean((2, 3)) for maps in body.double()(images.repeat(1, 3, 1, 1))]
        features = model.network.double().exits(images[:20])[-1].numpy()
    ours = logits / logits.sum(1).mean()  # an image's outputs add up to 1, before their scale
    x = torch.cat([each / each.square().mean(1, keepdim=True).sqrt() for each in pooled], 1).numpy()
    np.testing.assert_allclose(features, x[:20], atol=1e-5)  # grey weights are summed in float32

    def least_miss(weights):
        variance = np.cov(x.T, aweights=weights, bias=True).diagonal().mean()
        fits = (Ridge(penalty * variance * weights.sum()) for penalty in PENALTIES)
        theirs = (fit.fit(x, np.eye(10)[train.labels], weights).predict(x) for fit in fits)
        return min(np.abs(ours - each).max() for each in theirs)

    balanced = least_miss(1 / np.bincount(train.labels)[train.labels])
    assert balanced < 0.01 < least_miss(np.ones(len(x))) / 3


def test_no_sites_own_head_travels_and_no_sums_go_to_a_site(frozen_with_messages):
    stored, crossed = frozen_with_messages
    down = [unpacked(each.down.payload) for each in crossed]
    assert {name for arrays in down for name in arrays if not name.startswith("flat:")} == {
        *("class_weights", "head", "pooled_losses")
    }
    assert len({arrays["head"].tobytes() for arrays in down if "head" in arrays}) == 1
    assert len(Checkpoints(stored.folder / "checkpoint/heads").load_final().latest.shared) == 2


def test_a_site_that_names_its_classes_otherwise_leans_on_itself(run, backbones, monkeypatch):
    deal = simulation.make_federation

    def with_other_labels(*arguments):
        found = deal(*arguments)
        for shard in found.clients[0].shards:
            shard.labels[:] = (shard.labels + 1) % 10
        return found

    monkeypatch.setattr(simulation, "make_federation", with_other_labels)
    odd = run(*backbones, *FROZEN, *ONE).results["clients"][0]
    assert odd["unadapted_test_accuracy"] + 0.25 < odd["test_accuracy"]


def test_the_score_alone_is_that_of_a_run_in_which_no_sums_leave(run, frozen, backbones, capsys):
    joined = frozen
    with crossings() as crossed:
        local = run(*backbones, *FROZEN, *ONE, "baseline=local").results
    assert {each.task.kind for each in crossed} == {"measure", "score_backbone", "adopt"}
    for ours, theirs in zip(joined.results["clients"], local["clients"], strict=True):
        assert ours["alone_test_accuracy"] == theirs["test_accuracy"]
    assert joined.results["alone_test_accuracy"] == local["test_accuracy"]
    assert joined.results["test_accuracy"] > local["test_accuracy"]
    assert main(["resume", str(joined.folder)]) == 0
    shown = (
        f"{joined.results['clients'][1][f'{x}test_balanced_accuracy']:.2%}" for x in ("", "alone_")
    )
    assert re.search(r"\s1\s+{}\s+{}".format(*shown), capsys.readouterr().out)


def test_test_images_choose_nothing(run, searched, backbones, monkeypatch):
    change_tests(monkeypatch, lambda each: Shard(each.test.rows, each.test.labels[::-1].copy()))
    other = run(*backbones, *FROZEN, BUDGETS, "search.images=64").results
    for key in ("candidates", "val_accuracy", "state_sha256"):
        assert other[key] == searched[0].results[key]
    assert other["test_accuracy"] < searched[0].results["test_accuracy"] / 2


def test_tuning_that_helps_is_kept_and_exported_without_peft(
    run, frozen, backbones, federation, monkeypatch
):
    with crossings() as crossed:
        stored = run(*backbones, *DATA, *ONE, "rounds=2", "local_epochs=3", "lr=0.003")
    results = stored.results
    assert (results["tuning_kept"], frozen.results["tuning_kept"]) == ("lora", "head")
    assert results["val_accuracy"] > frozen.results["val_accuracy"]
    assert results["alone_test_accuracy"] == frozen.results["alone_test_accuracy"]
    assert (
        max(x.up.nbytes for x in crossed if isinstance(x.task, Train))
        < 4 * results["parameters"] / 5
    )
    monkeypatch.setitem(sys.modules, "peft", None)
    model, client = fednas.load_model(stored, "0"), federation.clients[0]
    assert accuracy(model, federation, client.test) == results["clients"][0]["test_accuracy"]
    assert not any(
        "lora" in name for name in load_file(stored.folder / "sites/0/model.safetensors")
    )


@pytest.mark.parametrize("lr", [1, 1e30])
def test_tuning_that_harms_costs_one_round_and_changes_nothing(run, frozen, backbones, lr):
    with tasks_performed() as tasks:
        results = run(*backbones, *DATA, *ONE, f"lr={lr}", "rounds=4").results
    assert set(rounds_trained(tasks)) == {1}
    assert (results["status"], results["tuning_kept"]) == ("finished", "head")
    assert results["confusion"] == frozen.results["confusion"]


def test_one_global_network_fits_every_budget_and_all_of_it_can_train(run, backbones):
    choice = *backbones, *DATA, BUDGETS, "mode=global", "unseen_clients=0.3"
    stored = run(*choice, "tuning=full", "rounds=1")
    model, federation = fednas.load_model(stored), support.federation(*choice)
    assert (stored.results["tuning_kept"], stored.results["macs"] <= 1.5e6) == ("full", True)
    seen = (x for x in federation.clients if not stored.results["clients"][x.index].get("unseen"))
    test = sum((each.test for each in seen), federation.test)
    assert accuracy(model, federation, test) == pytest.approx(stored.results["test_accuracy"])
    assert stored.results["test_accuracy"] > 0.3  # chance is 0.1


def test_latency_decides_once_and_only_what_fits_is_fetched(run, backbones, monkeypatch):
    def pretended(content):
        """A millisecond for each 100 KB, and for each 32 px."""
        side = onnx_runtime.session(content).get_inputs()[0].shape[-1]
        return pace[0] * (len(content) / 1e5 + side / 32)

    def downloaded(repository, _, revision):
        fetched.append(name := repository.removeprefix("timm/"))
        return Path(backbones[3].partition("=")[2], f"{name}.safetensors")

    def crashing(task, answer):
        if task.kind == "score_head":
            raise Crash
        return answer

    pace, fetched = [1], []
    monkeypatch.setattr(onnx_runtime, "latency_ms", pretended)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", downloaded)
    choice = *backbones, *FEW_FROZEN, "pretrained=true", "search.budgets=[4.6ms,0.5MB]"
    with crossings(crashing), pytest.raises(Crash):
        run(*choice)
    pace[0] = 100
    for client in run(*choice).results["clients"]:
        assert client["genotype"]["text"].startswith(f"{CONVOLUTIONAL} at 32 px")
        assert client["latency_ms"] <= 4.6
        assert client["megabytes"] <= 0.5
    assert set(fetched) == {CONVOLUTIONAL}


def test_a_site_that_answers_only_nonsense_is_left_out_of_every_stage(run, backbones):
    def spoiling(task, answer):
        spoiled = task.site == 1 and task.kind != "adopt"
        if spoiled and task.kind == "score_backbone":  # which has no arrays
            return answer._replace(header=b"{}")
        return with_arrays(answer, lambda each: each + np.float32("nan")) if spoiled else answer

    with crossings(spoiling):
        results = run(*backbones, *DATA, *ONE[:2], "rounds=1").results
    assert ["test_accuracy" in each for each in results["clients"]] == [True, False, True]
    assert all(results["phases"][each]["updates_left_out"] for each in ("halving", "head", "train"))
    assert results["partial_scores"]["test_accuracy"] > 0.4  # chance is 0.1


@pytest.mark.parametrize("budget", ["0.1MMAC", "0.01MB"])
def test_a_budget_that_nothing_meets_is_refused_with_the_least_that_does(run, backbones, budget):
    with pytest.raises(FedNASError, match="least that would do") as refusal:
        run(*backbones, *FEW_FROZEN, *ONE, f"search.budgets={{1:{budget}}}")
    amount, unit = re.search(r"would do is ([\d.]+)(\w+)", str(refusal.value)).groups()
    client = run(*backbones, *FEW_FROZEN, *ONE, f"search.budgets={{1:{amount}{unit}}}").results[
        "clients"
    ][1]
    used = client["megabytes"] if unit == "MB" else client["macs"] / 1e6
    assert 0.95 * float(amount) < used <= float(amount)


def test_sites_that_lend_run_dearer_networks_and_keep_their_own(run, backbones):
    with tasks_performed() as tasks:
        stored = run(*backbones, *FEW_FROZEN, BUDGETS, "search.lend=true", "search.pick=largest")
    lent = {choices(x)["size"] for x in tasks if x.kind == "sum_features" and x.site == 2}
    assert lent == {32, 48}
    assert "halving" not in stored.results["phases"]
    assert stored.results["clients"][2]["macs"] <= 1.5e6


def test_the_rule_of_thumb_takes_the_last_architecture_that_fits(backbones):
    order = f"space.architectures=[{TRANSFORMER},{CONVOLUTIONAL}]"
    plan = support.plan(*backbones, order, BUDGETS, "search.pick=imagenet")
    expected = f"{CONVOLUTIONAL} at 48 px", f"{CONVOLUTIONAL} at 32 px", f"{TRANSFORMER} at 32 px"
    assert tuple(map(str, plan.recipe.start.genotypes)) == expected


def test_sizes_that_a_network_cannot_take_are_passed_over(backbones, monkeypatch):
    def only_32(network, images, exits=Backbone.exits):
        assert images.shape[-1] == 32
        return exits(network, images)

    monkeypatch.setattr(Backbone, "exits", only_32)
    plan = support.plan(*backbones, ONE[0], f"space.sizes={[*range(24, 64)]}")
    assert set(map(str, plan.recipe.start.genotypes)) == {f"{CONVOLUTIONAL} at 32 px"}


def test_a_bare_number_keeps_its_amount(backbones):
    old = "space=resnet", "dataset.image_size=64", "search.pick=shallow"
    plans = (support.plan(*x, "search.budgets=0.35") for x in (backbones, (*backbones[:2], *old)))
    assert next(plans).recipe.budgets == next(plans).recipe.budgets


def test_a_dry_run_and_prepare_need_only_what_fits(backbones, monkeypatch, tmp_path, capsys):
    asked = []
    monkeypatch.setattr(preview, "estimate_stages", estimate.estimate_stages)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda *x, **_: asked.append(x[0]) or "file"
    )
    choice = support.tiny(*backbones, "pretrained=true", "search.budgets=0.5MB", f"out={tmp_path}")
    assert (main([*choice, "dry_run=true"]), asked) == (0, [])
    said = capsys.readouterr().out
    assert re.search(f"About 1.4.? MB of pretrained weights to download: {CONVOLUTIONAL}.\n", said)
    assert "Time     about" in said
    assert (main(["prepare", *choice]), asked) == (0, [f"timm/{CONVOLUTIONAL}"])


@pytest.mark.parametrize(
    ("overrides", "says"),
    [
        ("pretrained=false", "use space=resnet"),
        ("search=evolution", "Remove search=evolution"),
        ("search.pick=uniform", "Use imagenet, largest or random"),
        ("baseline=random", "search.pick=random"),
        ("genotype=DARTS_V2 mode=retrain", "space.architectures="),
        ("keep_local=[norms]", "Remove keep_local"),
        ("privacy=dp privacy.noise=1", "does not cover"),
        ("baseline=local search.lend=true", "Remove search.lend"),
        ("baseline=fedavg model=cnn", "To train model=cnn in its place, use space=resnet"),
        ("baseline=fedavg space=resnet model=backbone", "Add that space"),
        ("space=resnet search.pick=imagenet", "belong to space=backbones"),
    ],
)
def test_settings_that_cannot_work_are_refused(overrides, says):
    with pytest.raises(FedNASError, match=says):
        refuse_nonsense(support.settings("experiment=sites", *overrides.split()))


@pytest.mark.parametrize(
    ("overrides", "says"),
    [
        ("space.architectures=[hf-hub:a/b]", "timm has no architecture"),
        ("space.architectures=[test_resnet]", "There is no .*test_resnet.safetensors"),
        ("pretrained={}", "is one file, for 2"),
        (f"pretrained={{}} space.architectures={CONVOLUTIONAL}", "does not fit"),
    ],
)
def test_weights_that_cannot_serve_are_refused(run, backbones, overrides, says):
    file = Path(backbones[3].partition("=")[2], f"{TRANSFORMER}.safetensors")
    with pytest.raises(FedNASError, match=says):
        run(*backbones, *overrides.format(file).split())


@pytest.mark.parametrize("more", [("tuning=lora", "baseline=local"), ("tuning=auto",)])
def test_a_run_without_rounds_that_is_extended_equals_a_longer_one(run, backbones, more):
    choice = *backbones, *ONE, *more, "dataset.limit=60", "partition=iid"
    run(*choice, "rounds=0")
    extended, whole = run(*choice, "rounds=2"), run(*choice, "rounds=2", out="whole")
    assert outcome(extended) == outcome(whole)
    assert extended.results["rounds"] > 0
    assert bool(extended.results["global_model"]) == ("baseline=local" not in more)


@pytest.mark.parametrize("baseline", ["fedavg", "ditto", "maml"])
def test_another_baseline_trains_the_networks_that_the_search_found(
    run, searched, backbones, federation, baseline
):
    with models_met() as met:
        choice = *backbones, *DATA, BUDGETS, "search.images=64", "rounds=1"
        stored = run(*choice, f"baseline={baseline}")
    found = ([x["genotype"] for x in each.results["clients"]] for each in (stored, searched[0]))
    assert next(found) == next(found)
    start = next(shared for task, shared in met if task.kind == "train" and task.site == 0)
    model, client = fednas.load_model(stored, "0"), stored.results["clients"][0]
    assert not model.network.head.weight.equal(start["head.weight"])
    assert accuracy(model, federation, federation.clients[0].test) == client["test_accuracy"] > 0.3


def test_weights_whose_features_are_no_numbers_are_refused_by_name(run, backbones, tmp_path):
    weights = load_file(Path(backbones[3].partition("=")[2], f"{CONVOLUTIONAL}.safetensors"))
    weights["bn1.running_var"] *= -1
    save_file(weights, tmp_path / f"{CONVOLUTIONAL}.safetensors")
    with pytest.raises(FedNASError, match=f"{CONVOLUTIONAL} give features that are not finite"):
        run(*backbones, *FEW_FROZEN, *ONE, f"pretrained={tmp_path}")


def test_a_lost_common_model_is_made_again(frozen, tmp_path):
    shutil.rmtree(shutil.copytree(frozen.folder, tmp_path / "run") / "sites")
    again, first = (fednas.load_model(each).network for each in (tmp_path / "run", frozen))
    torch.testing.assert_close(again.state_dict(), first.state_dict(), rtol=0, atol=0)
