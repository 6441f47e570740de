"""Whatever a site answers, it is believed or left out by name, and the coordinator goes on."""

import csv
import json
from collections.abc import Mapping
from itertools import cycle

import numpy as np
import pytest

from fednas.errors import FedNASError
from fednas.federation.channel import Channel, Request
from fednas.federation.roster import Member, Roster
from fednas.site import messages
from fednas.site.keeping import Check
from fednas.site.messages import Message, Work, packed, unpacked
from tests import support
from tests.backbones import ONE
from tests.federation.bench import EVOLUTION, SMALL_NETWORK, Bench, crossings, with_arrays
from tests.runs import SMALL_SEARCH

SEARCH = *SMALL_SEARCH, "mode=transfer", "rounds=1", "retrain.rounds=1"
ODD_VALUES = None, True, -1, 0, 2**70, 1e308, float("nan"), "", "os:system", [], [[]], {}, {"a": 1}
ODD_ARRAYS = (
    *(lambda x: x.ravel()[:-1], lambda x: x[None], lambda x: np.array(x.ravel()[0])),
    *(lambda x: x.astype(np.int8), lambda x: x.astype(bool), lambda x: x.astype(np.float16)),
    *(lambda x: x + np.nan, lambda x: x - np.inf, lambda x: x.astype(float) * 1e200),
    *(lambda x: 0 * x, lambda x: x + 1, lambda x: x.max() - x, np.negative, np.flip),
)


def without_an_arrays_end(answer):
    return with_arrays(answer, lambda each: each.ravel()[:-1])


FAULTS = {
    "no JSON": lambda answer: answer._replace(header=answer.header[:-1]),
    "another kind": lambda answer: answer._replace(header=b'{"found": true}'),
    "no safetensors": lambda answer: answer._replace(payload=answer.payload[:-1]),
    "no arrays": lambda answer: answer._replace(payload=packed({"other": np.zeros(1)})),
    "wrong shapes": without_an_arrays_end,
    "not finite": lambda answer: with_arrays(answer, lambda each: each + np.float32("nan")),
    "too large": lambda answer: answer._replace(header=answer.header + b" " * 2**24),
}


@pytest.fixture(scope="module")
def asked(tmp_path_factory, backbones):
    """A real question of each kind and stage, with its answer."""
    found, read = {}, Channel._read

    def noting(line, request, message, most):
        kind = request.task.kind
        found[request.task.stage, kind] = request, message, line.roster
        return read(line, request, message, most)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Channel, "_read", noting)
        for overrides in (*EVOLUTION, "rounds=1"), SEARCH, (*backbones, *ONE[:2], "rounds=0"):
            support.run(tmp_path_factory.mktemp("run"), *overrides)
    return found


def ask(request, answer, roster):
    line = Channel(lambda envelopes: (answer for _ in envelopes), roster)
    (found,) = line.ask([request])
    sender = [roster.clients[request.task.site].id] * (found is None)
    assert (line.absent, line.left_out) == ((sender, []) if answer is None else ([], sender))
    return found


def places(value):
    """Each container in that JSON, with a key of it."""
    keys = value if isinstance(value, dict) else range(len(value)) if type(value) is list else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


def mutated(answer, rng):
    fields, arrays = json.loads(answer.header), unpacked(answer.payload)

    def one_of(choices):
        return choices[rng.integers(len(choices))]

    if rng.random() < 0.2:
        parts = [bytearray(each) for each in answer]
        part = one_of(parts)
        part[rng.integers(min(len(part), 300))] = rng.integers(256)
        return Message(*map(bytes, parts))
    if arrays and (rng.random() < 0.5 or not fields):
        name = one_of(sorted(arrays))
        with np.errstate(all="ignore"):
            arrays[name] = one_of(ODD_ARRAYS)(arrays[name])
    else:
        container, key = one_of(list(places(fields)))
        container[key] = one_of(ODD_VALUES)
        if rng.random() < 0.2:
            del container[key]
    return Message(json.dumps(fields).encode(), packed(arrays))


def numbers_in(found):
    if isinstance(found, bytes):
        found = unpacked(found)
    if isinstance(found, Mapping):
        found = tuple(found.values())
    elif hasattr(found, "__dict__") and not hasattr(found, "shape"):
        found = tuple(vars(found).values())
    if isinstance(found, tuple | list):
        return np.concatenate([[], *map(numbers_in, found)])
    return np.ravel([] if isinstance(found, str | None) else np.asarray(found)).astype(float)


def test_each_fault_in_each_kind_of_answer_is_left_out_by_name(asked, warnings):
    stages = {"shared", "evolution", "head", "train", "search", "retrain-after-1"}
    stages |= {"halving", "heads"}
    assert {stage for stage, _ in asked} == stages
    for request, answer, roster in asked.values():
        assert ask(request, answer, roster) is not None
        assert ask(request, None, roster) is None
        for name, fault in FAULTS.items() if unpacked(answer.payload) else ():
            assert ask(request, fault(answer), roster) is None, (name, request.task)
            assert f"left out '{request.task.site}'" in warnings.pop()
    assert not warnings


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
def test_a_mutated_answer_is_left_out_or_finite(asked):
    rng, believed = np.random.default_rng(0), []
    for request, answer, roster in asked.values():
        for _ in range(60):
            found = ask(request, mutated(answer, rng), roster)
            believed.append(found is not None)
            assert np.isfinite(numbers_in(found)).all()
    assert 0.03 < np.mean(believed) < 0.5


@pytest.mark.parametrize(
    "description",
    [
        {"genotype": None},
        {"genotype": {"format": 2, "space": "resnet", "choices": {}}},
        {"genotype": {"normal": [["os:system", 0], ["skip_connect", 1]] * 4}},
        {"genotype": {"normal": [["sep_conv_5x5", 0], ["skip_connect", 1]] * 4}},
        {"macs": "many"},
        {"id": "another"},
        {"test_accuracy": 1},
        {"own": float("inf")},
    ],
    ids=str,
)
def test_a_description_that_would_mislead_the_coordinator_is_left_out(asked, description):
    request, answer, roster = asked["search", "score"]
    fields = json.loads(answer.header)
    if "normal" in (cells := description.get("genotype") or {}):
        description = {"genotype": fields["description"]["genotype"] | cells}
    fields["description"] |= description
    assert ask(request, answer._replace(header=json.dumps(fields).encode()), roster) is None


@pytest.mark.parametrize("overrides", [(*EVOLUTION, "rounds=2"), SEARCH], ids=["budgets", "search"])
def test_a_site_that_answers_only_nonsense_is_as_good_as_absent(run, overrides):
    """Site 1 is alone with its budget, and with its network."""
    faults = cycle(FAULTS.values())

    def nonsense(task, answer):
        spoiled = task.site == 1 and isinstance(task, Work)
        if spoiled and task.kind == "score":  # which has no arrays
            return FAULTS["no JSON"](answer)
        return next(faults)(answer) if spoiled else answer

    with crossings(nonsense):
        spoiled = run(*overrides, out="spoiled")
    with crossings(lambda task, answer: None if task.site == 1 else answer):
        absent = run(*overrides, out="absent")
    for key in ("status", "state_sha256", "test_accuracy", "sites", "clients"):
        assert spoiled.results[key] == absent.results[key]
    assert (absent.results["status"], absent.results["unscored"]) == ("finished", ["1"])
    assert absent.results["partial_scores"] == spoiled.results["partial_scores"] != {}
    for done, column in (spoiled, "left_out"), (absent, "absent"):
        rows = list(csv.DictReader((done.folder / "metrics.csv").read_text().splitlines()))
        assert {row[column] for row in rows} == {rows[-1]["unscored"]} == {'["1"]'}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ((*SMALL_NETWORK, "closed_form_head=true"), "gave no total to solve a head from"),
        ((*EVOLUTION, "search.shared_rounds=0"), "No candidate of the search had finite features"),
    ],
)
def test_a_stage_without_any_good_sums_says_so(run, overrides, message):
    spoil = FAULTS["not finite"]
    with crossings(lambda _, answer: spoil(answer)), pytest.raises(FedNASError, match=message):
        run(*overrides)


def test_a_candidate_that_a_site_did_not_score_does_not_win_by_that(tmp_path):
    bench = Bench(tmp_path, *EVOLUTION, "search.shared_rounds=0", "search.budgets=[1]")
    (state,) = bench.states()
    best, other = sorted(state.history[0]["candidates"], key=lambda each: each["error"])
    network = bench.stage.space.genotype

    def meddle(task, answer):
        is_best = task.blueprint.network.genotype["choices"] == best["point"]
        return None if is_best and task.kind == "score_head" and task.site == 0 else answer

    assert bench.stage.hand_over(state).genotypes[0] == network(best["point"])
    (state,) = bench.states(meddle)
    for each in state.history[0]["candidates"]:
        each["error"] = float(each["point"] != best["point"])
    assert bench.stage.hand_over(state).genotypes[0] == network(other["point"])


def test_the_datasets_own_test_set_is_no_traffic():
    site, tester = (Member(n, str(n), np.array([[1 - n], [0], [1]])) for n in (0, 1))
    answer = Message(b'{"found": true, "macs": 2}', messages.NOTHING)
    line = Channel(
        lambda envelopes: (answer for _ in envelopes), Roster(("a",), 1, (1, 1), (site,), (tester,))
    )
    requests = [Request(Check(site=n, stage="a", round=0, references=())) for n in (0, 1)]
    assert all(line.ask(requests))
    assert (line.up, line.down, line.macs) == (answer.nbytes, requests[0].message.nbytes, 4)
