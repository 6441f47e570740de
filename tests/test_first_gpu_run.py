import json

import pytest

from benchmarks import first_gpu_run


@pytest.fixture
def first_run(monkeypatch, tmp_path):
    """Runs the script with one small program for each step, and gives its code and findings."""

    def first_run(programs, *options):
        steps = {
            name: lambda trial, program=program: trial.python("-S", "-c", program)
            for name, program in programs.items()
        }
        monkeypatch.setattr(first_gpu_run, "STEPS", steps)
        monkeypatch.setattr("sys.argv", ["first_gpu_run", "--out", str(tmp_path), *options])
        code = first_gpu_run.main()
        return code, json.loads((tmp_path / "findings.json").read_bytes())["steps"]

    return first_run


def test_it_goes_on_after_a_failure_and_repeats_only_what_has_not_passed(first_run):
    code, findings = first_run({"broken": "1 / 0", "sound": "print('first time')"})
    assert (code, [each["status"] for each in findings.values()]) == (1, ["failed", "passed"])
    assert "ZeroDivisionError" in findings["broken"]["text"]

    code, findings = first_run({"broken": "print('mended')", "sound": "print('again')"})
    assert code == 0
    assert findings["broken"]["text"].endswith("\nmended")
    assert findings["sound"]["text"].endswith("\nfirst time")
    with pytest.raises(SystemExit, match="another --out"):
        first_run({"sound": ""}, "--device", "cpu")


def test_a_step_that_hangs_is_ended(first_run):
    code, findings = first_run({"hung": "import time; time.sleep(600)"}, "--step-minutes", "0.001")
    assert code == 1
    assert "ran out of time" in findings["hung"]["text"]
