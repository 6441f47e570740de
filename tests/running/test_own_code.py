"""A result of other code is never passed off."""

import hashlib
import importlib
import json
import sys
from pathlib import Path
from types import ModuleType

import pytest

from fednas.cli import main
from fednas.errors import FedNASError
from fednas.running.experiment import run_experiment
from fednas.running.own_code import checksum_of
from fednas.store.stored import StoredRun
from tests import support
from tests.methods import LINEAR
from tests.runs import FEDAVG, contents, tasks_performed

FILES = {
    "mine/__init__.py": "",
    "mine/learner.py": """
import numpy
from fednas.learners.supervised import Learner
from my_constants import SCALE
from . import losses

class Own(Learner):
    def loss(self, output, labels):  # a comment
        import my_late
        return SCALE * my_late.SHARE * losses.doubled(super().loss(output, labels))
""",
    "mine/losses.py": "def doubled(loss): return 2 * loss",
    "mine/unused.py": "NOTE = 1",
    "my_constants.py": "SCALE = 1",
    "my_late.py": "SHARE = 1",
    "my_callback.py": "import lightning\nclass Watch(lightning.Callback): every = 1",
}
OWN = (*LINEAR, "baseline._target_=mine.learner.Own", "+callbacks={w:my_callback.Watch}")
LEARNER = (*FEDAVG, "baseline._target_=mine.learner.Own")
SCRIPT = """
from fednas.learners.supervised import Learner
SCALE, OPTIONS, UNUSED = 1, {"floor": 0}, 1

def scaled(loss, times=1):
    return SCALE * times * loss + OPTIONS["floor"]

class Base(Learner):
    power = 1

    @property
    def offset(self):
        return 0

class Own(Base):
    def loss(self, output, labels):  # a comment
        return scaled(super().loss(output, labels)) ** self.power + self.offset

ARGUMENTS = {"rounds": 2}
"""


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Changes one of the user's files, which are then imported anew."""

    def edit(name, old, new):
        assert old in Path(name).read_text()
        Path(name).write_text(Path(name).read_text().replace(old, new))
        forget()

    def forget():
        for module in [x for x in sys.modules if x.startswith(("mine", "my_"))]:
            del sys.modules[module]
        importlib.invalidate_caches()

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("mine").mkdir()
    for name, text in FILES.items():
        Path(name).write_text(text)
    yield edit
    forget()


@pytest.fixture
def script(monkeypatch):
    """Runs that text as the main program, which like a notebook has no file."""

    def script(text):
        monkeypatch.setitem(sys.modules, "__main__", program := ModuleType("__main__"))
        exec(text, vars(program))

    return script


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("mine/learner.py", "SCALE *", "SCALE +"),
        ("mine/losses.py", "2 *", "3 *"),
        ("my_constants.py", "1", "2"),
        ("my_late.py", "1", "2"),
        ("my_callback.py", "1", "2"),
    ],
)
def test_an_edited_module_is_refused(run, edit, file, old, new):
    before = contents(folder := run(*OWN, "rounds=1").folder)
    edit(file, old, new)
    with pytest.raises(FedNASError, match=r"code has changed.*--changed-code"):
        run(*OWN, "rounds=1")
    assert contents(folder) == before


def test_comments_layout_and_unused_files_change_nothing(run, edit):
    run(*OWN)
    edit("mine/learner.py", "  # a comment", "\n\n        # another")
    edit("mine/unused.py", "1", "2")
    with tasks_performed() as tasks:
        run(*OWN)
    assert not tasks


def test_without_out_each_version_has_a_run_of_its_own(edit):
    first = run_experiment(support.settings(*OWN))
    edit("my_constants.py", "1", "2")
    second = run_experiment(support.settings(*OWN))
    assert second.metrics[0]["train_loss"] > 1.5 * first.metrics[0]["train_loss"]
    with tasks_performed() as tasks:
        assert run_experiment(support.settings(*OWN)).folder == second.folder
        edit("my_constants.py", "2", "1")
        assert run_experiment(support.settings(*OWN)).folder == first.folder
    assert not tasks


def test_resume_goes_on_with_edited_code_only_if_told_and_its_results_say_so(run, edit, capsys):
    folder = run(*OWN).folder

    def resumed(*arguments):
        code = main(["resume", str(folder), *arguments])
        return code, [each for each in StoredRun(folder).results["warnings"] if "code" in each]

    assert resumed("rounds=3")[0] == 1
    assert "--trust" in capsys.readouterr().err
    assert resumed("rounds=3", "--trust", "--changed-code") == (0, [])  # it has not changed
    edit("my_constants.py", "1", "2")
    assert resumed("rounds=4", "--trust") == (1, [])
    code, (warning,) = resumed("rounds=4", "--trust", "--changed-code")
    assert (code, resumed("rounds=5", "--trust")) == (0, (0, [warning]))
    assert "earlier rounds ran with other code" in warning


def test_a_released_run_knows_its_code_by_that_releases_checksum(run, edit):
    path = run(*LEARNER).folder / "run.json"
    record = json.loads(path.read_bytes())
    del record["code"]
    text = Path("mine/learner.py").read_bytes()
    record["environment"]["learner code"] = hashlib.sha256(text).hexdigest()[:12]
    path.write_text(json.dumps(record | {"format": 1}))
    with tasks_performed() as tasks:
        run(*LEARNER)
    assert not tasks
    edit("mine/learner.py", "SCALE *", "SCALE + 0 +")
    with pytest.raises(FedNASError, match="code has changed"):
        run(*LEARNER)


@pytest.mark.parametrize(
    ("old", "new", "matters"),
    [
        (") ** self", ") * self", True),
        ("SCALE * times", "SCALE / times", True),
        ("times=1", "times=2", True),
        ("= 1, {", "= 2, {", True),
        ('"floor": 0', '"floor": 1', True),
        ("power = 1", "power = 2", True),
        ("return 0", "return 1", True),
        ("  # a comment", "\n\n", False),
        ("}, 1", "}, 2", False),
        ('"rounds": 2', '"rounds": 3', False),
        ("\nfrom", "\n\n\nimport json\nfrom", False),
    ],
)
def test_a_class_in_a_script_counts_with_what_it_uses(script, old, new, matters):
    assert old in SCRIPT
    script(SCRIPT)
    before = checksum_of(["__main__.Own"])
    script(SCRIPT.replace(old, new))
    assert (checksum_of(["__main__.Own"]) != before) == matters


def test_a_notebooks_run_is_extended_until_its_class_is_edited(run, script):
    own = *LINEAR, "baseline._target_=__main__.Own"
    script(SCRIPT)
    run(*own)
    assert run(*own, "rounds=3").results["rounds"] == 3
    script(SCRIPT.replace("power = 1", "power = 2"))
    with pytest.raises(FedNASError, match="code has changed"):
        run(*own, "rounds=3")


def test_built_in_code_has_no_checksum():
    assert checksum_of(["fednas.learners.ditto.Ditto", "lightning.pytorch.callbacks.Timer"]) == ""
