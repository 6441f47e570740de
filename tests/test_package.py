"""What `pip install` gives, and what `run.py` says where it cannot start."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from email import message_from_bytes

import pytest
from packaging.requirements import Requirement

import fednas
from tests import support

SHIPPED = {"fednas": "fednas", "conf": "fednas/conf", "experiments": "fednas/experiments"}
PRESET = "# @package _global_\ndefaults:\n  - override /baseline: fedavg\nseed: 17\n"
NOT_SHIPPED = ("experiments/recorded/results.json", "experiments/recorded/config.yaml")


def python(*arguments, **keywords):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **keywords)


def build(source, out, *kinds):
    done = python("-m", "build", "--no-isolation", *kinds, "--outdir", out, source)
    assert done.returncode == 0, done.stdout + done.stderr


def contents(folder):
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        return {name: wheel.read(name) for name in wheel.namelist()}


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """The sources as a user has them after a while, with results and a preset of their own."""
    clone = tmp_path_factory.mktemp("package") / "clone"
    clone.mkdir()
    for path in support.REPOSITORY.iterdir():
        if path.name in (*SHIPPED, "requirements"):
            shutil.copytree(path, clone / path.name, ignore=shutil.ignore_patterns("__pycache__"))
        elif path.is_file() and path.name != ".git":
            shutil.copy(path, clone)
    added = ("experiments/own.yaml", "multirun/patients.csv", "fednas/__pycache__/old.pyc")
    for name in (*added, *NOT_SHIPPED):
        (clone / name).parent.mkdir(parents=True, exist_ok=True)
        (clone / name).write_text(PRESET)
    build(clone, clone.parent / "direct", "--sdist", "--wheel")
    return clone


def test_the_wheel_holds_code_templates_and_presets_and_no_results(clone):
    expected = {
        f"{place}/{path.relative_to(clone / folder).as_posix()}"
        for folder, place in SHIPPED.items()
        for path in (clone / folder).glob("*" if folder == "experiments" else "**/*")
        if path.is_file() and path.suffix != ".pyc"
    }
    assert {"fednas/conf/config.yaml", "fednas/experiments/own.yaml"} <= expected
    assert {
        name for name in contents(clone.parent / "direct") if ".dist-info" not in name
    } == expected


def test_the_wheel_requires_what_requirements_txt_lists(clone):
    name = f"fednas-{fednas.__version__}.dist-info/METADATA"
    required = message_from_bytes(contents(clone.parent / "direct")[name]).get_all("Requires-Dist")
    lines = (
        line.partition("#")[0] for line in (clone / "requirements.txt").read_text().splitlines()
    )
    listed = {Requirement(line) for line in lines if line.strip()}
    assert {Requirement(each) for each in required if "extra ==" not in each} == listed


def test_the_sdist_builds_the_same_wheel_and_holds_no_stray_files(clone, tmp_path):
    with tarfile.open(next(clone.parent.glob("direct/*.tar.gz"))) as sdist:
        assert not [name for name in sdist.getnames() if "patients" in name or "recorded" in name]
        sdist.extractall(tmp_path, filter="data")
    build(next(tmp_path.iterdir()), tmp_path / "again", "--wheel")
    assert contents(tmp_path / "again") == contents(clone.parent / "direct")


def test_the_installed_command_runs_a_preset_from_any_folder(clone, tmp_path):
    target, elsewhere = tmp_path / "installed", tmp_path / "some folder"
    wheel = next(clone.parent.glob("direct/*.whl"))
    offline = ("--no-deps", "--no-index", "--no-compile", "--disable-pip-version-check")
    installed = python("-m", "pip", "install", *offline, "--target", target, wheel)
    assert installed.returncode == 0, installed.stderr
    elsewhere.mkdir()
    done = subprocess.run(
        [
            shutil.which("fednas", path=target / "bin"),
            *support.tiny("experiment=own", "report=true"),
        ],
        cwd=elsewhere,
        env=os.environ | {"PYTHONPATH": str(target)},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    (run,) = (elsewhere / "runs").iterdir()
    assert json.loads((run / "results.json").read_bytes())["model"] == "cnn"
    assert "seed: 17" in (run / "config.yaml").read_text(encoding="utf-8")
    assert (run / "report.html").is_file()


def run_py(before, *flags):
    script = support.REPOSITORY / "run.py"
    code = f"import runpy, sys; {before}; runpy.run_path({str(script)!r}, run_name='__main__')"
    done = python(*flags, "-c", code, cwd=support.REPOSITORY)
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    return done.stderr


@pytest.mark.parametrize("version", [(3, 10, 0), (3, 14, 0)])
def test_run_py_names_the_pythons_that_work(version):
    assert "needs Python 3.11, 3.12 or 3.13" in run_py(f"sys.version_info = {version}")


@pytest.mark.parametrize("missing", ["everything", "torch"])
def test_run_py_says_how_to_install_what_is_missing(missing):
    message = (
        run_py("pass", "-S") if missing == "everything" else run_py("sys.modules['torch'] = None")
    )
    assert "is not installed" in message
    assert "pip install -r requirements.txt" in message


def test_help_and_a_bad_value_need_no_torch():
    program = """if True:
        import contextlib, sys
        from fednas.cli import main
        for arguments in ("--help", "lr=-1", "round=1", "resume --help", "resume run lr=1"):
            with contextlib.suppress(SystemExit):
                main(arguments.split())
        sys.exit("torch" in sys.modules)
    """
    done = python("-c", program, cwd=support.REPOSITORY)
    assert done.returncode == 0
    assert done.stdout.count("fednas resume") == 2
    for refusal in ("lr=-1: should be greater than 0", "Did you mean rounds", "another run"):
        assert refusal in done.stderr
