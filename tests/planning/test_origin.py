"""A genotype or weights that may have met a run's test images are refused, wherever they lie."""

import json
import re
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import fednas
from fednas.errors import FedNASError
from fednas.running import experiment
from tests import support
from tests.data.samples import write_images
from tests.methods import METHODS, RETRAIN
from tests.runs import SMALL_SEARCH, Crash, tasks_performed
from tests.test_releases import FIXTURES, FOLDERS

FEDAVG = ("baseline=fedavg", "dataset.limit=60", "model=resnet8", "rounds=1")  # for any size
LEAK = "may have seen some of this run's test images"
OTHER_SPLITS = [
    ["seed=1"],
    ["seed=2", "dataset.image_size=12"],
    ["dataset.limit=90"],
    ["partition=iid"],
    ["test_share=0.3"],
    ["unseen_clients=0.3"],
]


@pytest.fixture
def accepts(run, tmp_path):
    """Whether a run with these settings comes to train."""

    def accepts(*overrides):
        try:
            with pytest.raises(Crash), tasks_performed(crash_at=0):
                run(*overrides, out="attempt")
        except FedNASError as error:
            if LEAK not in str(error):
                raise
            return False
        return True

    return accepts


@pytest.fixture
def copy(tmp_path):
    """A file alone, under another name."""
    return lambda path: shutil.copy(path, tmp_path / f"{path.parent.name} copy{path.suffix}")


@pytest.fixture(scope="module")
def export(finished, tmp_path_factory):
    folder = fednas.load_model(finished(*FEDAVG)).export(tmp_path_factory.mktemp("export"))
    return folder / "model.safetensors"


def scans(root, train, test=0):
    names = [f"train/{c}/{i}.png" for c in "ab" for i in range(train)]
    names += [f"test/{c}/{i}.png" for c in "ab" for i in range(test)]
    write_images(root, *names)
    own = "dataset=folder", f"dataset.root={root if test else root / 'train'}", "dataset.limit=null"
    return *FEDAVG, *own, "dataset.image_size=8", "partition=iid"


def exported(run):
    return f"pretrained={fednas.load_model(run).export(run.folder / 'export')}/model.safetensors"


@pytest.mark.parametrize("change", OTHER_SPLITS, ids=" ".join)
def test_another_split_is_refused(accepts, finished, export, copy, change):
    genotype = copy(finished(*SMALL_SEARCH).folder / "genotype.json")
    assert not accepts(*RETRAIN, f"genotype={genotype}", *change)
    assert not accepts(*FEDAVG, f"pretrained={copy(export)}", *change)


@pytest.mark.parametrize("change", [[], ["dataset.image_size=12"], ["val_share=0.1", "lr=0.3"]])
def test_the_same_split_is_accepted(accepts, finished, export, copy, change):
    genotype = copy(finished(*SMALL_SEARCH).folder / "genotype.json")
    assert accepts(*RETRAIN, f"genotype={genotype}", *change)
    assert accepts(*FEDAVG, f"pretrained={copy(export)}", *change)


def test_every_way_to_name_them_is_followed(accepts, finished, export, copy):
    search, local = (finished(*METHODS[x]).folder for x in ("personalized fednas", "local alpha"))
    text = json.dumps(json.loads((search / "genotype.json").read_bytes()))
    for given in (search, search / "results.json", copy(search / "results.json"), text):
        assert not accepts(*RETRAIN, f"genotype={given}", "seed=1")
    assert not accepts(*RETRAIN, "mode=transfer", f"genotype={local}", "seed=1")
    site = finished(*FEDAVG, "mode=personalized").folder / "sites/0/model.safetensors"
    checkpoint = next(finished(*FEDAVG).folder.glob("checkpoint/train/shared-*"))
    for given in (export, site, checkpoint):
        assert not accepts(*FEDAVG, f"pretrained={given}", "seed=1")


def test_the_refusal_names_the_split_to_use(run, export):
    with pytest.raises(FedNASError, match=r"pretrained=.*dataset\.limit=60 .*seed=0"):
        run(*FEDAVG, f"pretrained={export}", "seed=1")


def test_clients_that_it_never_trained_may_stay_unseen(run, accepts):
    given = exported(run(*FEDAVG, "unseen_clients=0.3"))
    assert accepts(*FEDAVG, given, "unseen_clients=0.3")
    assert accepts(*FEDAVG, given)
    assert not accepts(*FEDAVG, given, "unseen_clients=0.6")


def test_a_second_run_on_other_data_passes_the_first_ones_origin_on(
    run, accepts, finished, export, copy, tmp_path
):
    genotype = copy(finished(*SMALL_SEARCH).folder / "genotype.json")
    other = *scans(tmp_path / "scans", 16), "baseline=fednas", "model=supernet", "mode=retrain"
    second = run(*other, f"genotype={genotype}", "retrain.rounds=1", out="second")
    genotype = copy(second.folder / "genotype.json")
    assert not accepts(*RETRAIN, f"genotype={genotype}", "seed=1")
    assert accepts(*RETRAIN, f"genotype={genotype}")
    assert accepts(*other, f"genotype={genotype}", "seed=1")  # those images did not choose it

    images = np.random.default_rng(0).integers(256, size=(40, 8, 8), dtype=np.uint8)
    np.savez(arrays := tmp_path / "other.npz", images=images, labels=np.arange(40) % 2)
    other = (
        *FEDAVG,
        "dataset=npz",
        f"dataset.root={arrays}",
        "dataset.image_size=8",
        "partition=iid",
    )
    weights = exported(run(*other, f"pretrained={export}", out="tuned"))
    assert not accepts(*FEDAVG, weights, "seed=1")
    assert not accepts(*other, weights, "seed=1")
    assert accepts(*FEDAVG, weights)


def test_a_drawn_genotype_has_met_nothing(accepts, finished):
    assert accepts(*RETRAIN, f"genotype={finished(*METHODS['random']).folder}", "seed=1")


def test_data_that_has_grown_or_been_renamed_is_still_known(run, accepts, tmp_path):
    given = exported(run(*scans(tmp_path / "scans", 16)))
    moved = shutil.copytree(tmp_path / "scans/train", tmp_path / "moved")
    for path in moved.rglob("*.png"):
        path.rename(path.with_name(f"scan {99 - int(path.stem)}.png"))
    assert not accepts(*scans(tmp_path / "scans", 16), f"dataset.root={moved}", given)
    assert not accepts(*scans(tmp_path / "scans", 17), given)
    assert not accepts(*scans(tmp_path / "scans", 160), given)


def test_the_datas_own_test_set_is_safe_while_it_stays_the_same(run, accepts, tmp_path):
    root = tmp_path / "scans"
    given = exported(run(*(data := scans(root, 24, test=6))))
    for change in ("seed=1", "dataset.limit=36 dataset.image_size=12", "mode=personalized"):
        assert accepts(*data, given, *change.split())
    assert not accepts(*data, given, "unseen_clients=0.3")
    assert accepts(*scans(root, 30, test=6), given)
    (root / "train/a/20.png").rename(root / "test/a/20.png")
    assert not accepts(*data, given)


def test_a_dry_run_refuses_too_although_it_decodes_a_sample(run, tmp_path):
    given = exported(run(*(data := scans(tmp_path / "scans", 80))))
    dry = *data, given, "dataset.image_size=12", "dry_run=true"
    with pytest.raises(FedNASError, match=LEAK):
        run(*dry, "seed=1", out="dry")
    assert (run(*dry, out="dry").folder / "partition.csv").is_file()


def test_the_files_name_no_image(run, tmp_path):
    data = scans(tmp_path / "secret scans", 16)
    stored, images = run(*data), support.federation(*data).images
    folder = fednas.load_model(stored).export(tmp_path / "export")
    (origin,) = json.loads((folder / "model.json").read_bytes())["origin"]
    assert len(text := json.dumps(origin)) < 1500
    assert not re.search("secret|png", text)
    for each in images.ids.tolist():
        assert str(each) not in text
        assert f"{each:016x}"[:10] not in text


def test_a_damaged_origin_is_refused(run, export, tmp_path):
    save_file(load_file(export), path := tmp_path / "weights", {"origin": '[{"split": 1}]'})
    with pytest.raises(FedNASError, match=r"`origin`.* is damaged"):
        run(*FEDAVG, f"pretrained={path}")


def test_a_released_search_is_dealt_again_to_find_out(accepts):
    same = *RETRAIN, "partition=iid", "partition.clients=2"
    for name in ("finished", "local-alpha"):
        given = "mode=transfer", f"genotype={FIXTURES / FOLDERS[name]}"
        assert accepts(*same, *given)
        assert not accepts(*same, *given, "seed=1")
        assert not accepts(*same, *given, "dataset.limit=90", "dataset.image_size=12")


def test_a_stored_run_with_a_leak_opens_and_says_so(run, export, monkeypatch, warnings):
    leaking = *FEDAVG, f"pretrained={export}", "seed=1"
    with monkeypatch.context() as patch:
        patch.setattr(experiment, "require_sound", lambda *_: None)
        run(*leaking)
    warnings.clear()
    stored = run(*leaking, "rounds=2")
    assert LEAK in stored.results["warnings"][0]
    assert LEAK in warnings[0]
    assert len(stored.results["origin"]) == 2
