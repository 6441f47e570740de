"""What the releases stored opens, is reused, goes on and gives its models.

If a test here fails, make the code read the old files. Never change a fixture or its command.
"""

import json
import runpy
import shutil
from copy import deepcopy
from functools import cache
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import yaml

import fednas
from fednas.cli import main, resume
from fednas.config import composed
from fednas.config.settings import Settings
from fednas.report.comparison import compare
from fednas.report.tables import tables_of
from fednas.running import provenance
from fednas.spaces import genotype_text
from fednas.store import migrate
from fednas.store.folder import RunFolder
from fednas.store.identity import flattened, folder_name
from fednas.store.stored import StoredRun
from tests.runs import contents, rounds_trained, stamps, tasks_performed

FIXTURES = Path(__file__).parent / "fixtures"
FIRST, SECOND = "release-0.1.0", "release-78c361f"
FOLDERS = {
    "early global": "format-1/global",
    "early ditto": "format-1/ditto",
    "finished": f"{FIRST}/runs/digits-global-fednas-dfce1ed8-2+2",
    "half-done": f"{FIRST}/runs/digits-personalized-ditto-e851f0c6-4+20",
    "first private": f"{FIRST}/runs/digits-personalized-fednas-84e0f151-2+20",
    "transfer": f"{FIRST}/runs/digits-transfer-fednas-8c52f014-1+2",
    "job": f"{FIRST}/runs/sweep-afc6975b/lr=0.1",
    **{x.name: f"{SECOND}/runs/{x.name}" for x in sorted((FIXTURES / SECOND / "runs").iterdir())},
}
FINISHED = [name for name in FOLDERS if "half-done" not in name]
LAST_STAGES = ("train", "retrain-after-*", "search")
NEUTRAL = ("proximal=0", "optimizer=sgd", "patience=null", "space=darts")
EARLY = (
    "dataset.limit=150 partition=iid partition.clients=2 model.channels=2 model.cells=1 "
    "batch_size=32 local_epochs=1 lr=0.05 alpha_lr=0.01 retrain.lr=0.05 retrain.rounds=3 "
    "refresh_norms=false eval_every=100 device=cpu executor=inline logger=none report=false"
)


def commands(release):
    given = yaml.safe_load((FIXTURES / release / "commands.yaml").read_bytes())
    return {name: f"{given['common']} {each}" for name, each in given["runs"].items()}


COMMANDS = {
    "early global": f"{EARLY} rounds=1 out=global",
    "early ditto": f"{EARLY} rounds=51 mode=personalized baseline=ditto clients_per_round=1 "
    "model=derived genotype=DARTS_V2 out=ditto",
    **commands(FIRST),
    "first private": commands(FIRST)["private"],
    "job": commands(FIRST)["sweep"],
    **{name: f"{each} out=runs/{name}" for name, each in commands(SECOND).items()},
}
COMMANDS["sites"] += " space=resnet"  # as the changelog says


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "weights.safetensors"
    runpy.run_path(str(FIXTURES / SECOND / "weights.py"))["write"](path)
    return path


@cache
def _composed_once(*overrides):
    return composed(overrides)


@pytest.fixture(autouse=True)
def quick_resume(monkeypatch):
    """Hydra takes longer than many a resumed run, and most of them change the same few keys."""
    monkeypatch.setattr(resume, "composed", lambda changes: deepcopy(_composed_once(*changes)))


@pytest.fixture
def copy(tmp_path, monkeypatch, weights):
    """Copies a run's release, goes there, and gives the run. Its software is that of the time."""
    record = json.loads((FIXTURES / FOLDERS["finished"] / "run.json").read_bytes())
    version = type(torch.__version__)(record["environment"]["torch"])
    monkeypatch.setattr(torch, "__version__", version)

    def copy(name):
        release, _, folder = FOLDERS[name].partition("/")
        monkeypatch.chdir(shutil.copytree(FIXTURES / release, tmp_path / release))
        Path(weights.name).symlink_to(weights)
        return StoredRun(Path(folder))

    return copy


def original(name):
    return StoredRun(FIXTURES / FOLDERS[name])


def command(name, *more):
    words = [*COMMANDS[name].split(), *more]
    return list({each.partition("=")[0]: each for each in words}.values())


def trained(*arguments):
    """The rounds that a command trains."""
    with tasks_performed() as tasks:
        assert main(list(map(str, arguments))) == 0
    return list(dict.fromkeys(rounds_trained(tasks)))


def last_stage(run):
    stages = (each for name in LAST_STAGES for each in run.folder.glob(f"checkpoint/{name}"))
    return RunFolder(run.folder).checkpoints(next(stages).name)


def test_every_stored_run_is_tested():
    stored = {path.parent.relative_to(FIXTURES).as_posix() for path in FIXTURES.rglob("run.json")}
    # The third release has a file of tests to itself.
    stored = {name for name in stored if not name.startswith("release-931ba58")}
    assert stored - set(FOLDERS.values()) == {f"{FIRST}/runs/sweep-afc6975b/lr=0.01"}


@pytest.mark.parametrize("name", FINISHED)
def test_every_file_opens(name):
    run = original(name)
    results, ended = run.results, last_stage(run).load_final()
    losses = [row["train_loss"] for row in last_stage(run).load().history]
    assert losses == [row.get("train_loss") for row in run.metrics[-results["rounds"] :]]
    assert ended.selected.scores["test_accuracy"] == results["test_accuracy"]
    held = sum(client["train"] + client["val"] + client["test"] for client in results["clients"])
    assert run.partition[2].sum() == held
    assert Settings.checked(run.config).privacy.repeatable == ("nominal_epsilon" in results)
    if results["genotype"]:
        assert genotype_text.load(str(run.folder)) == genotype_text.from_json(results)


@pytest.mark.parametrize(
    ("name", "more"),
    [
        *((name, NEUTRAL) for name in FINISHED if "private" not in name and name != "sites"),
        ("private", ["privacy.repeatable=true"]),
        ("sites", ["dataset.decoding=2"]),
    ],
)
def test_its_command_finds_it_and_does_no_work(copy, name, more, capsys):
    run, before = copy(name), set(Path().rglob("run.json"))
    with tasks_performed() as tasks:
        assert main(command(name, *more)) == 0
    assert not tasks
    assert set(Path().rglob("run.json")) == before
    assert contents(run.folder) == contents(original(name).folder)
    began_with = RunFolder(run.folder).identity().environment["numerics"]
    today = provenance.HEAD_NUMERICS if name == "sites" else provenance.NUMERICS
    said = [line for line in capsys.readouterr().err.splitlines() if "began with" in line]
    assert len(said) == (began_with != str(today)) * (2 if name == "job" else 1)
    assert all(f"numerics {began_with} and now has {today}" in line for line in said)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("first private", "privacy.repeatable was true"),
        ("private", "privacy.repeatable was true"),
        ("sites", "the data changed"),
    ],
)
def test_a_command_that_means_another_run_today_names_resume(copy, name, cause, capsys):
    run = copy(name)
    assert main(command(name)) == 1
    said = capsys.readouterr().err
    assert cause in said
    assert f"`fednas resume {run.folder}`" in said
    assert contents(run.folder) == contents(original(name).folder)


def test_so_does_one_whose_data_is_refused_today(copy, capsys):
    copy("sites")
    for path in Path("scans/south/Benign").iterdir():  # every image gets a second label
        shutil.copy(path, "scans/south/cyst")
    shutil.rmtree("scans/north")
    assert main(command("sites")) == 1
    assert "`fednas resume runs/sites` reads the data as that run did" in capsys.readouterr().err


@pytest.mark.parametrize("name", FINISHED)
def test_its_weights_still_mean_the_same(copy, name):
    """Another CPU may round differently, and so turn an image or two."""
    run, stored = copy(name), original(name).results
    (last_stage(run).folder / "final.json").unlink()
    (run.folder / "results.json").unlink()
    assert trained("resume", run.folder) == []
    if name != "local-alpha":  # whose personal tensors have new names
        assert run.results["state_sha256"] == stored["state_sha256"]
    ours, theirs = ([site["auroc"] for site in x.get("sites", ())] for x in (run.results, stored))
    assert not theirs or ours == pytest.approx(theirs, abs=0.05)
    assert run.results["test_accuracy"] == pytest.approx(stored["test_accuracy"], abs=0.07)
    assert run.results.get("nominal_epsilon") == pytest.approx(stored.get("epsilon"))


@pytest.mark.parametrize(
    ("name", "more", "rounds"),
    [
        ("early global", "retrain.rounds=4", [4]),
        ("early global", "rounds=2", [2, 1, 3]),
        ("early ditto", "rounds=52", [52]),
        *((name, "retrain.rounds=3", [3]) for name in ("finished", "transfer", "private")),
        *((x, "rounds=3", [3]) for x in ("first private", "job", "keep-local", "local-alpha")),
        ("sites", "rounds=3", [3]),
    ],
)
def test_resume_extends_it(copy, name, more, rounds):
    run = copy(name)
    assert trained("resume", run.folder, more) == rounds
    assert run.results["status"] == "finished"
    assert StoredRun(run.folder / "earlier" / "1").results == original(name).results
    assert run.results["splits_sha256"] == original(name).results["splits_sha256"]
    assert not list(run.folder.glob("checkpoint/train/client-*"))
    if "private" in name:
        assert run.results["nominal_epsilon"] > original(name).results["epsilon"]


@pytest.mark.parametrize(
    "name", ["early ditto", "first private", "private", "keep-local", "local-alpha"]
)
def test_its_last_round_comes_out_as_it_did_then(copy, name):
    """So its personal tensors, its server's state and its noise all carry on."""
    run, last = copy(name), original(name).results["rounds"]
    for path in ("final.json", f"round-{last:06d}.json", "../../results.json"):
        (last_stage(run).folder / path).unlink()
    assert trained("resume", run.folder) == [last] * bool(original(name).metrics[-1]["clients"])
    ours, theirs = (last_stage(each).load().latest for each in (run, original(name)))
    torch.testing.assert_close(ours.shared.flat, theirs.shared.flat, rtol=1e-3, atol=1e-4)
    for client, reference in theirs.personal.items():
        then = last_stage(original(name)).personal(client, reference)
        now = last_stage(run).personal(client, ours.personal[client])
        torch.testing.assert_close(dict(now), dict(then), rtol=1e-3, atol=1e-4)


def test_the_half_done_ditto_run_ends_as_an_unbroken_one(copy):
    run = copy("half-done")
    assert trained(*command("half-done")) == [3, 4]
    trained(*command("half-done", "out=new"))
    ours, new = ([row["train_loss"] for row in x.metrics] for x in (run, StoredRun(Path("new"))))
    assert ours == pytest.approx(new, rel=1e-3)  # another CPU may round differently


def test_the_half_done_sites_run_ends_as_the_finished_one(copy):
    run, whole = copy("sites-half-done"), original("sites")
    assert trained("resume", run.folder) == [2]
    ours, theirs = (last_stage(each).load().latest.shared for each in (run, whole))
    torch.testing.assert_close(dict(ours), dict(theirs), rtol=1e-3, atol=1e-4)
    for key in ("candidates", "classes", "splits_sha256"):
        assert run.results[key] == whole.results[key]
    genotypes = ([client["genotype"] for client in x.results["clients"]] for x in (run, whole))
    assert next(genotypes) == next(genotypes)


def test_a_sweep_grows_and_its_old_and_new_jobs_share_a_row_of_the_report(copy):
    sweep = copy("job").folder.parent
    assert trained(*command("job", "lr=0.1,0.01", "rounds=3")) == [3]
    trained(*command("job", "seed=1", "rounds=3", "out=new"))
    folders = [*sweep.glob("lr=*"), *Path("new").glob("lr=*")]
    (comparison,) = compare([StoredRun(folder) for folder in folders])
    assert [len(method.trials) for method in comparison.methods] == [4]


@pytest.mark.parametrize("name", FINISHED)
def test_it_gives_its_models_without_a_write_or_its_first_weights(copy, name):
    run = copy(name)
    Path("weights.safetensors").unlink()
    before, own = stamps(Path()), [x for x in run.results["clients"] if "test_accuracy" in x]
    for client in own:
        card = fednas.load_model(run, client["id"]).card
        if "private" in name:  # whose ε covers no score and no checksum
            assert (card.test_accuracy, card.origin) == (None, ())
        else:
            assert card.test_accuracy == pytest.approx(client["test_accuracy"], abs=0.2)
            assert card.origin
    if not own:
        assert fednas.load_model(run).card.test_accuracy == run.results["test_accuracy"]
    assert stamps(Path()) == before


def test_a_clients_model_is_the_one_that_its_release_exported(copy):
    ours, theirs = fednas.load_model(copy("sites"), "north"), fednas.load_model("exported")
    weights = ours.network.state_dict(), theirs.network.state_dict()
    torch.testing.assert_close(*weights, rtol=1e-3, atol=1e-4)
    added = {"origin", "not_tested"}
    assert ours.card.model_dump(exclude=added) == theirs.card.model_dump(exclude=added)


@pytest.mark.parametrize("release", [FIRST, SECOND])
def test_an_export_predicts_as_its_own_onnx_file_does(release):
    model = fednas.load_model(FIXTURES / release / "exported")
    steps = model.card.preprocessing
    images = np.random.default_rng(0).random((5, steps.channels, *steps.size))
    session = onnxruntime.InferenceSession(FIXTURES / release / "exported" / "model.onnx")
    (logits,) = session.run(None, {"images": model.preprocess(images).numpy()})
    expected = torch.from_numpy(logits).softmax(1)
    np.testing.assert_allclose(model.probabilities(images), expected, atol=1e-5)


def test_every_run_has_its_tables_in_a_report_and_one_its_page(copy, capsys):
    comparisons = compare([original(name) for name in FINISHED])
    assert sum(len(method.trials) for x in comparisons for method in x.methods) == len(FINISHED)
    assert all(tables_of(each)[0] for each in comparisons)
    run = copy("keep-local")
    assert trained("resume", run.folder, "report=true") == []
    assert f"{run.results['test_accuracy']:.2%}" in capsys.readouterr().out
    assert (run.folder / "report.html").is_file()


def test_every_later_key_is_listed_with_its_default():
    released = flattened(yaml.safe_load((original("finished").folder / "config.yaml").read_bytes()))
    today = flattened(Settings.checked(composed(command("finished"))).as_config())
    # tests/data/test_stored.py has the keys that only other datasets have.
    neutral = {k: v for k, v in migrate.NEUTRAL.items() if k in today or "dataset." not in k}
    assert {key: today[key] for key in today.keys() - released.keys()} == neutral


def stored_by_a_release(*overrides):
    config = Settings.checked(composed(overrides)).as_config()
    del config["privacy"]["repeatable"]
    return config


def test_a_class_that_has_moved_leaves_a_run_the_same():
    old = stored_by_a_release("dataset=tensors")
    old["dataset"]["_target_"] = "fednas.data.tensors.OwnTensors"
    new = Settings.checked(composed(["dataset=tensors"])).as_config()
    assert migrate.config(old) == new
    assert folder_name(old) == folder_name(new)


def test_a_stored_timm_run_gets_no_revision_and_a_stored_control_no_shared_phase():
    timm = stored_by_a_release("baseline=fedavg", "model=timm")
    del timm["model"]["revision"]
    assert "revision" not in Settings.checked(migrate.config(timm)).as_config()["model"]
    control = stored_by_a_release("search=evolution", "search.pick=uniform")
    settings = Settings.checked(migrate.config(control))
    assert settings.search.shared_rounds_of(settings) == 0
