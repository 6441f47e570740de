import json
import shutil

import pytest
import torch

import fednas
from fednas.cli import main
from fednas.errors import FedNASError
from fednas.report.discovery import find_runs
from fednas.store.folder import RunFolder
from tests import support
from tests.data.samples import write_images
from tests.runs import FEDAVG, SMALL_SEARCH, contents

DEEP = "[" * 5000 + "]" * 5000


def weights(*arguments):
    return torch.cat(
        [x.flatten() for x in fednas.load_model(*arguments).network.state_dict().values()]
    )


@pytest.mark.parametrize("damaged", ["final.json", "round-000003.json", "*-3-*.safetensors"])
@pytest.mark.parametrize("client", [None, "1"])
def test_the_selected_round_is_enough_to_predict(copied, damaged, client):
    # At this rate no round beats the first.
    stored = copied(*FEDAVG, "baseline=ditto", "mode=personalized", "rounds=3", "lr=1e-6")
    assert stored.results["selected_round"] == 1
    before, folder = weights(stored, client), stored.folder / "checkpoint/train"
    sites = stored.folder / "sites"
    for path in [next(folder.glob(damaged)), *folder.glob(damaged), *sites.glob("*/model.*")]:
        path.write_bytes(b"damaged")
    assert torch.equal(weights(stored, client), before)
    next(folder.glob("shared-1-*")).unlink()
    with pytest.raises(FedNASError, match=r"shared-1-.*delete the run's results\.json"):
        weights(stored, client)


def test_a_clients_own_network_needs_no_checkpoint_of_the_search(copied):
    stored = copied(*SMALL_SEARCH, "mode=transfer")
    before = weights(stored, "2")
    shutil.rmtree(stored.folder / "sites")
    shutil.rmtree(stored.folder / "checkpoint/search")
    assert torch.equal(weights(stored, "2"), before)


def test_a_relative_root_is_found_from_another_folder(tmp_path, monkeypatch):
    project, elsewhere = tmp_path / "project", tmp_path / "elsewhere"
    write_images(project / "scans", *(f"{c}/{i}.png" for c in "ab" for i in range(16)))
    write_images(elsewhere / "scans", *(f"{c}/{i}.png" for c in "xy" for i in range(16)))
    monkeypatch.chdir(project)
    choice = "dataset=folder", "dataset.root=scans", "dataset.image_size=8", "partition=iid"
    stored = support.run(project / "runs/a", *FEDAVG, *choice, "model=cnn", "mode=personalized")
    before = weights(stored, "0")
    shutil.rmtree(stored.folder / "sites")
    monkeypatch.chdir(elsewhere)
    assert torch.equal(weights(shutil.copytree(stored.folder, tmp_path / "copy"), "0"), before)
    moved = project.rename(tmp_path / "moved")
    assert torch.equal(weights(moved / "runs/a", "0"), before)


def test_a_finished_run_is_read_without_writing(run, copied, monkeypatch):
    stored = copied(*FEDAVG)
    (stored.folder / ".lock").unlink(missing_ok=True)
    before = contents(stored.folder)
    monkeypatch.setattr(
        RunFolder, "locked", lambda _: pytest.fail("the lock needs the right to write")
    )
    assert run(*FEDAVG).results == stored.results
    assert contents(stored.folder) == before


def test_a_deeply_nested_file_costs_a_report_one_run(finished, tmp_path):
    whole = shutil.copytree(finished(*FEDAVG).folder, tmp_path / "runs/whole")
    faults = [
        ("config.yaml", f"\nx: {DEEP}"),
        ("config.yaml", "\nx: &a {y: *a}"),
        ("results.json", None),
    ]
    for number, (name, addition) in enumerate(faults):
        path = shutil.copytree(whole, tmp_path / f"runs/{number}") / name
        path.write_text(path.read_text() + addition if addition else DEEP)
    found = find_runs([tmp_path / "runs"])
    assert [each.folder for each in found.runs] == [whole]
    assert " ".join(found.left_out).count("damaged") == len(faults)


@pytest.mark.parametrize(
    "setting",
    [f"+x={DEEP[4500:5500]}", "+" + "x." * 60 + "x=1", f"keep_local={DEEP[4970:5030]}"],
    ids=len,
)
def test_deeply_nested_settings_are_refused(setting, capsys):
    assert main([setting]) == 1
    assert "nested too deeply" in capsys.readouterr().err


def test_so_are_those_of_a_call():
    with pytest.raises(FedNASError, match="nested too deeply"):
        fednas.run(keep_local=json.loads(DEEP[4500:5500]))


def test_no_name_steers_the_terminal(tmp_path, capsys):
    root, name = tmp_path / "scans\x1b[2J", "x\x1b]0;title\x07\x9b"
    write_images(
        root, *(f"{s}{name}/{c}{name}/{i}.png" for s in "ns" for c in "ab" for i in range(4))
    )
    (root / f"notes.{name}").write_text("")
    choice = "dataset=folder", "dataset.image_size=8", "partition.clients=2", "model=cnn"
    arguments = support.tiny(*FEDAVG, *choice, "dry_run=true", f"out={tmp_path / name}")
    assert main([*arguments, f"dataset.root={root}"]) == 0
    assert main([*arguments, f"dataset.root={root / name}"]) == 1
    said = "".join(capsys.readouterr())
    assert "title" in said
    assert not set(said) & set("\x1b\x07\x9b")
