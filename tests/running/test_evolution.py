import json
import shutil
from collections import Counter

import numpy as np
import onnxruntime
import pytest
import torch

import fednas
from fednas.cli import main
from fednas.errors import FedNASError
from fednas.models.size import count_macs, count_parameters
from fednas.site.worker import Worker
from fednas.spaces import picking
from fednas.store.checkpoint import Checkpoints
from tests import support
from tests.methods import CELLS, EVOLUTION
from tests.runs import change_tests, models_met, tasks_performed

BRIEF = ("rounds=1", "search.shared_rounds=1", "search.generations=1", "dataset.limit=45")
SPACES = {
    "nasbench201": CELLS,
    "darts": (*EVOLUTION, "search.budgets=[1,0.6]", *BRIEF),
    "resnet": (*EVOLUTION, "space=resnet", "search.budgets=[0.02,0.005]", *BRIEF),
}


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    """With the model of each task, and the bytes of each stage's training."""
    perform, up, down = Worker.perform, Counter(), Counter()

    def counted(worker, message):
        task, answer = json.loads(message.header), perform(worker, message)
        if task["kind"] not in ("score", "adopt"):
            down[task["stage"]] += len(message.header) + len(message.payload)
            up[task["stage"]] += len(answer.header) + len(answer.payload)
        return answer

    with pytest.MonkeyPatch.context() as patch, models_met() as met:
        patch.setattr(Worker, "perform", counted)
        return support.run(tmp_path_factory.mktemp("evolution"), *CELLS), met, up, down


@pytest.mark.parametrize("space", SPACES)
def test_no_client_meets_a_network_above_its_budget(run, searched, space):
    with models_met() as met:
        stored, met = searched[:2] if space == "nasbench201" else (run(*SPACES[space]), met)
    assert {task.kind for task, _ in met} == {"train", "sum_features", "score"}
    clients = stored.results["clients"]
    blueprints = {task.blueprint.key: task.blueprint for task, _ in met}
    networks = {key: each.new_network() for key, each in blueprints.items()}
    costs = {key: count_macs(networks[key], each.spec) for key, each in blueprints.items()}
    for task, shared in met:
        own = networks[task.blueprint.key].state_dict()
        assert costs[task.blueprint.key] <= clients[task.site]["budget_macs"]
        assert {n: x.shape for n, x in shared.items()} == {n: x.shape for n, x in own.items()}
    last = {task.site: costs[task.blueprint.key] for task, _ in met}
    assert [client["macs"] for client in clients] == [last[0], last[1], last[2]]
    assert clients[0]["budget_macs"] == clients[2]["budget_macs"] > clients[1]["budget_macs"]


def test_each_budget_gets_its_candidate_of_least_error(searched):
    results = searched[0].results
    for client in results["clients"]:
        its = [c for c in results["candidates"] if c["budget_macs"] == client["budget_macs"]]
        assert len({each["network"] for each in its}) == len(its) == 4
        assert client["genotype"]["text"] == min(its, key=lambda each: each["error"])["network"]


def test_all_of_the_search_is_counted(searched):
    stored, _, up, down = searched
    results = stored.results
    phases = results["phases"]
    assert list(phases) == ["shared", "evolution", "head", "train"]
    assert {name: each["bytes_up"] for name, each in phases.items()} == up
    assert {name: each["bytes_down"] for name, each in phases.items()} == down
    assert (results["bytes_up"], results["bytes_down"]) == (up.total(), down.total())
    assert results["seconds"] == pytest.approx(sum(each["seconds"] for each in phases.values()))


def test_different_networks_share_weights_but_no_head_or_statistics(searched):
    shared = Checkpoints(searched[0].folder / "checkpoint/train").load_final().latest.shared
    copies = {"body.0.weight": 1, "body.1.bias": 1, "body.1.running_var": 2, "head.weight": 2}
    assert {name: sum(n.split()[0] == name for n in shared) for name in copies} == copies


def test_candidates_and_winners_inherit_the_shared_weights(searched):
    stored, met = searched[:2]
    store = Checkpoints(stored.folder / "checkpoint/shared").load_final().latest.shared

    def inherits(stage, kind):
        first = next(shared for task, shared in met if (task.stage, task.kind) == (stage, kind))
        return torch.equal(first["body.0.weight"], store["body.0.weight"])

    assert inherits("evolution", "train")
    assert inherits("train", "train")
    assert not inherits("shared", "train")
    assert not inherits("evolution", "sum_features")  # after its trial


def test_test_images_steer_nothing(searched, run, monkeypatch):
    change_tests(monkeypatch, lambda client: client.train[:5])
    ours, other = searched[0].results, run(*CELLS, "keep_better=true").results
    assert ours["test_accuracy"] != other["test_accuracy"]
    assert [ours[k] for k in ("candidates", "state_sha256")] == [
        other["candidates"],
        other["state_sha256"],
    ]


def test_a_control_that_picks_the_searchs_networks_trains_to_the_same_bits(
    searched, run, monkeypatch
):
    history = Checkpoints(searched[0].folder / "checkpoint/evolution").load_final().history
    tried = [each for row in history for each in row["candidates"]]
    best = {x["budget_macs"]: x["point"] for x in sorted(tried, key=lambda x: -x["error"])}
    monkeypatch.setattr(picking, "pick_by_rule", lambda _, __, budget, ___: best[budget])
    ours, control = searched[0].results, run(*CELLS, "search.pick=random").results
    assert list(control["phases"]) == ["shared", "head", "train"]
    assert (control["state_sha256"], control["clients"]) == (ours["state_sha256"], ours["clients"])


def test_max_seconds_ends_every_phase(run):
    long = "search.shared_rounds=50", "search.generations=50", "rounds=50"
    phases = run(*CELLS, *long, "dataset.limit=45", "max_seconds=1e-9").results["phases"]
    ends = {name: (each["rounds"], each["ended_by"]) for name, each in phases.items()}
    cut = 1, "max_seconds"
    assert ends == {"shared": cut, "evolution": cut, "head": (1, "rounds"), "train": cut}


def test_it_combines_with_the_other_choices(run):
    choices = "server=fedadam", "keep_local=[head]", "proximal=0.1", "client_dropout=0.2"
    stored = run(
        *CELLS,
        *choices,
        "unseen_clients=0.2",
        "partition.clients=4",
        "class_weights=true",
        *BRIEF,
    )
    (unseen,) = (client for client in stored.results["clients"] if client.get("unseen"))
    assert fednas.load_model(stored, unseen["id"]).card.test_accuracy == unseen["test_accuracy"]


def test_more_rounds_keep_the_search(searched, run, tmp_path):
    shutil.copytree(searched[0].folder, tmp_path / "run")
    with tasks_performed() as tasks:
        run(*CELLS, "rounds=3")
    assert {(task.kind, task.round) for task in tasks} == {("train", 3), ("score", 3)}


def test_a_clients_export_holds_its_own_network_alone(searched, tmp_path):
    client = searched[0].results["clients"][1]
    model = fednas.load_model(searched[0], "1")
    assert model.card.test_accuracy == client["test_accuracy"]
    again, images = (
        fednas.load_model(model.export(tmp_path)),
        np.random.default_rng(0).random((3, 8, 8)),
    )
    assert count_parameters(again.network) == client["parameters"]
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (logits,) = session.run(None, {"images": again.preprocess(images).numpy()})
    np.testing.assert_allclose(
        torch.tensor(logits).softmax(1), model.probabilities(images), atol=1e-4
    )


def test_a_global_network_suits_the_weakest_client_and_can_be_retrained(run):
    stored = run(*CELLS, "mode=global", *BRIEF[:3])
    results = stored.results
    assert results["macs"] <= min(client["budget_macs"] for client in results["clients"])
    assert len({client["budget_macs"] for client in results["clients"]}) == 2
    assert count_parameters(fednas.load_model(stored).network) == results["parameters"]
    given = "mode=retrain", f"genotype={stored.folder}", "dataset.limit=90", "partition=iid"
    assert run(*given, "space=nasbench201", out="again").results["genotype"] == results["genotype"]
    with pytest.raises(FedNASError, match="belongs to space=nasbench201"):
        run(*given, out="darts")


def test_the_report_sets_the_search_beside_a_control_and_a_baseline(searched, run, tmp_path):
    control = run(*CELLS, "search.pick=uniform", out="control")
    assert list(control.results["phases"]) == ["shared", "head", "train"]
    drawn = run(*EVOLUTION, "space=nasbench201", "baseline=random", "rounds=1", out="random")
    folders = [str(each.folder) for each in (searched[0], control, drawn)]
    assert main(["report", *folders, "--out", str(tmp_path / "report")]) == 0
    rows = (tmp_path / "report/tables/budgets.csv").read_text(encoding="utf-8").splitlines()
    weak = control.results["clients"][1]
    expected = f"{weak['budget_macs']},{float(weak['macs'])},{weak['test_accuracy']}"
    assert len(rows) == 1 + 3 * 2
    assert any("Control: uniform" in row and expected in row for row in rows)
    networks = (tmp_path / "report/tables/networks.csv").read_text(encoding="utf-8")
    assert weak["genotype"]["text"] in networks
    figures = {path.stem for path in (tmp_path / "report/figures").iterdir()}
    assert {"accuracy-by-cost", "candidates-row-1"} <= figures


def test_a_dry_run_tells_every_phase(run, capsys):
    run(*CELLS, "dry_run=true")
    words = [line.split()[0] for line in capsys.readouterr().out.splitlines() if line.strip()]
    assert {"shared", "evolution", "head", "train"} <= set(words)


@pytest.mark.parametrize(
    ("budgets", "shares"),
    [
        ("[1,0.5]", [1, 0.5, 1]),
        ("0.5", [0.5] * 3),
        ("{1:0.5,0:0.75}", [0.75, 0.5, 1]),
        (repr(json.dumps({"2": 0.5})), [1, 1, 0.5]),
    ],
)
def test_budgets_are_dealt_in_turn_or_by_id(budgets, shares):
    plan = support.plan(*CELLS, f"search.budgets={budgets}")
    whole = plan.blueprints.space.whole_cost
    assert [each.macs for each in plan.recipe.budgets] == [int(share * whole) for share in shares]


@pytest.mark.parametrize(
    ("overrides", "says"),
    [
        (["search.budgets={clinic:0.5}"], "names 'clinic', which is not a client. Choose from '0'"),
        (["search.budgets=[1,1,1,1]"], "4 budgets for 3 clients"),
        (["search.budgets=[0.01]"], r"cannot be met.*search.budgets of 0\.\d+ or more"),
        (["search.population=1000000000"], "population=1000000000: should be less than"),
        (["search.budgets=[2]"], "above 0 and up to 1"),
        (["search.budgets=[1,0.5,0.4]", "unseen_clients=0.3"], "never be trained"),
        (["baseline=fedavg"], "search.budgets needs space=backbones, or baseline=fednas"),
        (["privacy=dp", "privacy.noise=1"], "does not cover the scores"),
        (["mode=transfer"], "Use mode=personalized"),
        (["search.max_macs=1000"], "search.budgets"),
        (["pretrained=true"], "no pretrained weights for space=nasbench201"),
        (["freeze_backbone=true"], "has to be trained"),
        (["keep_better=true", "mode=global"], "keep_better=false"),
    ],
)
def test_refusals(run, overrides, says):
    with pytest.raises(FedNASError, match=says), tasks_performed(crash_at=0):
        run(*CELLS, *overrides)


def test_another_space_than_darts_has_no_alpha(run):
    with pytest.raises(FedNASError, match="Add search=evolution"):
        run("space=nasbench201")
