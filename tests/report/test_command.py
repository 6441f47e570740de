import json
import subprocess
import sys
from html.parser import HTMLParser

import pytest

from fednas.cli import main
from fednas.cli.report import after_sweep
from fednas.store.files import read_csv
from fednas.store.stored import StoredRun
from tests.report.made_up import make_run, make_sites_run
from tests.support import REPOSITORY

MARKUP = '<script>alert("$x^$")</script> & [b]'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.addresses, self.texts = set(), [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture(autouse=True)
def small_figures(monkeypatch):
    monkeypatch.setattr("fednas.report.figures.style.DPI", 30)


@pytest.fixture
def no_figures(monkeypatch):
    """They take most of a report's time."""
    monkeypatch.setattr("fednas.report.page.charts_of", lambda _: ())


def report(*arguments):
    return main(["report", *map(str, arguments)])


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_a_sweep_becomes_one_page_with_its_tables_and_figures_without_torch(tmp_path):
    for at, (baseline, lr) in enumerate([("fednas", 0.1), ("fednas", 0.2), (MARKUP, 0.1)]):
        make_run(
            tmp_path / str(at), baseline, lr=lr, clients=(MARKUP, "=A1"), classes=("_", MARKUP)
        )
    (tmp_path / "matplotlibrc").write_text("text.usetex: True\n")
    script = (
        f"import sys; sys.path.insert(0, {str(REPOSITORY)!r}); sys.modules['torch'] = None; "
        "from fednas.report.figures import style; style.DPI = 30; "
        "from fednas.cli import main; sys.exit(main(['report', '.']))"
    )
    ended = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert ended.returncode == 0, ended.stderr
    assert MARKUP.encode() in ended.stdout

    figures = ["accuracy-by-bytes", "accuracy-by-round", "alpha-row-1", "cells-row-1"]
    figures += ["operations-row-1", "partition"]
    assert names(tmp_path / "figures") == [
        f"{n}.{form}" for n in figures for form in ("pdf", "png")
    ]
    tables = ["classes", "clients", "comparison", "differences", "equal-cost", "networks", "runs"]
    tables += ["settings", "summary"]
    assert names(tmp_path / "tables") == [f"{n}.{f}" for n in tables for f in ("csv", "md", "tex")]
    assert not any(b"/Type3" in path.read_bytes() for path in tmp_path.glob("figures/*.pdf"))
    assert [row[0] for row in read_csv(tmp_path / "tables/clients.csv")[1:]] == [MARKUP, "=A1"]

    page = Page(tmp_path / "report.html")
    assert MARKUP in page.texts
    assert "script" not in page.tags
    assert [address[:22] for address in page.addresses] == ["data:image/png;base64,"] * len(figures)


def test_unfinished_and_damaged_runs_are_named_and_earlier_copies_are_not_runs(
    tmp_path, no_figures, capsys
):
    make_run(tmp_path / "deep/good", test=0.75)
    make_run(tmp_path / "deep/good/earlier/1", seed=1)
    (make_run(tmp_path / "extended").folder / "results.json").unlink()
    make_run(tmp_path / "extended/earlier/1", seed=2)
    (make_run(tmp_path / "cut").folder / "results.json").write_text('{"format": 1, "sta')
    (make_run(tmp_path / "emptied").folder / "results.json").write_text('{"format": 1}')
    make_run(tmp_path / "newer", results={"format": 2})
    assert report(tmp_path, tmp_path / "deep", "--out", tmp_path / "out") == 0
    header, row = read_csv(tmp_path / "out/tables/comparison.csv")
    assert (row[header.index("seeds")], row[header.index("test_accuracy")]) == ("1", "0.75")
    printed, page = capsys.readouterr(), "".join(Page(tmp_path / "out/report.html").texts)
    assert "repeats" not in page
    for name in ("extended", "cut", "emptied", "newer"):
        assert str(tmp_path / name) in printed.err
        assert str(tmp_path / name) in page


def test_lost_curves_cost_only_their_figures(tmp_path, capsys):
    make_run(tmp_path, mode__name="global")
    (tmp_path / "metrics.csv").unlink()
    (tmp_path / "partition.csv").write_text("client,cat\na,many\n")
    assert report(tmp_path) == 0
    assert capsys.readouterr().out.count("is missing or damaged") == 2


@pytest.mark.parametrize(("name", "cause"), [("absent", "not a folder"), (".", "No run has ended")])
def test_a_folder_without_runs_is_refused(tmp_path, capsys, name, cause):
    assert report(tmp_path / name) == 1
    assert cause in capsys.readouterr().err
    assert names(tmp_path) == []


@pytest.mark.parametrize("name", ["report.html", "tables/comparison.tex"])
@pytest.mark.parametrize("edited", [False, True])
def test_a_users_file_is_never_replaced(tmp_path, no_figures, capsys, name, edited):
    make_run(tmp_path / "run")
    if edited:
        assert report(tmp_path) == 0
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    make_run(tmp_path / "more", seed=1)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*") if path.is_file()}
    assert report(tmp_path) == 1
    assert str(tmp_path / name) in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*") if path.is_file()} == before


def test_a_new_report_removes_its_own_stale_files_and_no_others(tmp_path, no_figures):
    make_run(tmp_path / "a")
    after_sweep(tmp_path, publish=False)
    (tmp_path / "tables/notes.txt").write_text("mine")
    (tmp_path / "tables/runs.md").write_text("edited")
    make_run(tmp_path / "b", mode__name="global")
    after_sweep(tmp_path, publish=False)
    unnumbered = [name for name in names(tmp_path / "tables") if not name[0].isdigit()]
    assert unnumbered == ["notes.txt", "runs.md", "summary.csv", "summary.md", "summary.tex"]
    assert {"1-comparison.csv", "2-comparison.csv"} <= set(names(tmp_path / "tables"))


def test_a_report_that_was_cut_short_can_be_written_again(tmp_path, no_figures, monkeypatch):
    make_run(tmp_path / "a")
    assert report(tmp_path) == 0

    def one_file_only(path, content):
        path.write_bytes(content)
        raise OSError(28, "No space left on device")

    make_run(tmp_path / "a", test=0.6, classes=("x", "y"), clients=("p", "q"))
    with monkeypatch.context() as patch:
        patch.setattr("fednas.report.write_bytes", one_file_only)
        assert report(tmp_path) == 1
    make_run(tmp_path / "a", test=0.7)
    assert report(tmp_path) == 0


def test_several_folders_are_reported_beside_them(tmp_path, no_figures, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_run(tmp_path / "a")
    make_run(tmp_path / "b", "ditto")
    assert report("a", "b") == 0
    assert len(read_csv(tmp_path / "report/tables/comparison.csv")) == 3


def test_one_runs_page_opens_with_its_sites_and_shows_no_idle_figure(tmp_path):
    make_sites_run(tmp_path)
    assert report(tmp_path) == 0
    texts = [text for text in Page(tmp_path / "report.html").texts if text.strip()]
    title = texts.index("scans (1,450 training images of 96 px), personalized: 3 sites")
    assert texts[title + 1 : title + 4] == [
        "Each site's network and score, on seed 0",
        "Site",
        "Network",
    ]
    assert {path.stem for path in tmp_path.glob("figures/*")} == {"candidates", "partition"}


@pytest.mark.parametrize("status", ["diverged", "unanswered"])
def test_a_run_without_scores_has_a_report_that_says_why(tmp_path, status):
    clients = [{"id": "a", "train": 7, "val": 1, "test": 2}]
    make_run(tmp_path, val=None, clients="a", results={"status": status, "clients": clients})
    assert report(tmp_path) == 0
    assert status in Page(tmp_path / "report.html").texts


def test_a_run_outlives_a_failed_report_and_gets_one_when_run_again(run, monkeypatch, no_figures):
    with monkeypatch.context() as patch:
        patch.setattr("fednas.report.page.charts_of", lambda _: 1 / 0)
        ended = run("baseline=fedavg", "report=true")
    assert ended.results["status"] == "finished"
    assert not (ended.folder / "report.html").exists()
    run("baseline=fedavg", "report=true")
    assert f"{100 * ended.results['test_accuracy']:.2f}" in Page(ended.folder / "report.html").texts
    run("baseline=fedavg", "report=true", "rounds=3")
    assert (
        dict(zip(*read_csv(ended.folder / "tables/comparison.csv"), strict=True))["rounds"] == "3"
    )


STORED = [path.parent for path in sorted(REPOSITORY.glob("tests/fixtures/**/results.json"))]


@pytest.mark.parametrize("folder", STORED, ids=lambda folder: folder.name)
def test_stored_runs_are_understood(tmp_path, no_figures, folder):
    assert report(folder, "--out", tmp_path) == 0
    results = StoredRun(folder).results
    record = dict(zip(*read_csv(tmp_path / "tables/comparison.csv"), strict=True))
    for name in ("test_accuracy", "parameters", "macs", "bytes_up", "epsilon"):
        assert json.loads(record[name] or "null") == results.get(name)
    assert int(record.get("retrain_rounds", record["rounds"])) == results["rounds"]
