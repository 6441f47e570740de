"""Any two choices work together, on workers and across a crash, or are refused with a reason."""

import re
from itertools import combinations

import pytest

from fednas.errors import FedNASError
from tests.federation import bench
from tests.federation.executors.workers import SITES, run_on_worker
from tests.runs import SMALL_SEARCH, Crash, outcome, rounds_trained, tasks_performed

BASE = *SMALL_SEARCH, *SITES, "rounds=2"
FIXED = f"model=resnet8 model._target_={bench.__name__}.small_network"
METHODS = (
    "baseline=fednas",
    *(f"baseline={name} {FIXED}" for name in ("scaffold", "fedrep", "ditto")),
)
CHOICES = (
    *METHODS,
    *("server=fedavgm", "server=fedadam", "server=fedyogi"),
    *("keep_local=[norms]", "keep_local=[head]", "keep_local=[alpha]"),
    *("proximal=0.1", "optimizer=adamw", "client_dropout=0.3", "unseen_clients=0.25"),
    *("patience=5", "max_seconds=9999", "privacy=dp privacy.noise=0.01 privacy.repeatable=true"),
)
REFUSED = {
    ("scaffold", "keep_local"): "control variate for every weight",
    ("scaffold", "adamw"): "plain SGD only",
    ("scaffold", "privacy"): "does not cover all",
    ("ditto", "unseen"): "never trains has no model",
    ("patience", "privacy"): "ε does not cover",
    ("fedrep", "[alpha]"): "matches no tensor",
    ("ditto", "[alpha]"): "matches no tensor",
}
PAIRS = [(a, b) for a, b in combinations(CHOICES, 2) if a.split("=")[0] != b.split("=")[0]]
# Each run's choices among those that exclude each other. It also takes all others that it can.
EXCLUSIVE = (
    *("fednas fedavgm alpha privacy", "fednas fedadam alpha patience"),
    *("fednas fedyogi alpha patience", "fednas fedavgm norms patience"),
    "fednas fedadam head privacy",
    *("scaffold fedavgm patience", "scaffold fedadam patience", "scaffold fedyogi patience"),
    *("fedrep fedavgm head patience", "fedrep fedadam norms privacy"),
    "fedrep fedyogi head patience",
    *("ditto fedavgm head patience", "ditto fedadam norms patience", "ditto fedyogi norms privacy"),
)


def reason(pair):
    return next((why for (a, b), why in REFUSED.items() if a in pair[0] and b in pair[1]), None)


def covering():
    """The fewest runs that between them hold every pair that works."""
    runs = []
    for row in EXCLUSIVE:
        words = [rf"(^|=|\[){word}\b" for word in row.split()]
        chosen = [next(each for each in CHOICES if re.search(word, each)) for word in words]
        for extra in CHOICES:
            pairs = [tuple(sorted((each, extra), key=CHOICES.index)) for each in chosen]
            if all(pair in PAIRS and not reason(pair) for pair in pairs):
                chosen.append(extra)
        runs.append(sorted(chosen, key=CHOICES.index))
    held = {pair for chosen in runs for pair in combinations(chosen, 2)}
    assert held == {pair for pair in PAIRS if not reason(pair)}
    return [" ".join(chosen) for chosen in runs]


@pytest.mark.parametrize("pair", list(filter(reason, PAIRS)), ids=" ".join)
def test_a_pair_that_cannot_work_is_refused(run, pair):
    with pytest.raises(FedNASError, match=reason(pair)):
        run(*BASE, *" ".join(pair).split())


def test_every_other_pair_gives_the_same_bits_on_a_worker_and_after_a_crash(run, tmp_path):
    seen = set()
    for number, choices in enumerate(covering()):
        overrides = *BASE, "eval_every=2", *choices.split()
        unbroken = run_on_worker(tmp_path / f"{number}-worker", *overrides)
        last = sum(row["clients"] for row in unbroken.metrics) - 1
        with tasks_performed(crash_at=last), pytest.raises(Crash):
            run(*overrides, out=str(number))
        with tasks_performed() as tasks:
            assert outcome(run(*overrides, out=str(number))) == outcome(unbroken), choices
        assert (set(rounds_trained(tasks)), unbroken.results["status"]) == ({2}, "finished")
        seen.add(unbroken.results["state_sha256"])
    assert len(seen) == number + 1


@pytest.mark.parametrize(
    ("overrides", "fix"),
    [
        ("keep_local=[head]", "Add mode=personalized"),
        ("mode=personalized baseline=local server=fedadam", "server would do nothing"),
        ("mode=personalized baseline=local proximal=1", "proximal would do nothing"),
        ("baseline=scaffold momentum=0.9", "momentum=0"),
        ("max_seconds=5 schedule=cosine_rounds", "planned over all rounds"),
        ("max_seconds=5 privacy=dp privacy.epsilon=8", "planned over all rounds"),
        ("mode=transfer retrain.share_weights=false unseen_clients=0.5", "Remove unseen_clients"),
        ("unseen_clients=0.9", "leaves none of the 3 clients"),
    ],
)
def test_a_choice_that_a_released_setting_defeats_is_refused(run, overrides, fix):
    with pytest.raises(FedNASError, match=fix):
        run(*overrides.split())


def test_the_choices_work_where_each_client_has_its_own_network(run):
    choices = "server=fedyogi", "keep_local=[norms,alpha]", "unseen_clients=0.25", "proximal=0.1"
    results = run(*BASE, "mode=transfer", "rounds=1", *choices).results
    assert (results["status"], list(results["phases"])) == ("finished", ["search", "retrain"])
    assert all(client["genotype"] for client in results["clients"])
