import numpy as np
import pytest
import torch

from fednas.errors import Damaged, FedNASError
from fednas.learners.supervised import Learner
from fednas.site import worker as worker_module
from fednas.site.blueprint import Blueprint
from fednas.site.messages import packed, parse_task, unpacked
from fednas.site.scoring import Scores
from fednas.site.training import Update
from fednas.site.worker import Worker
from tests.federation.bench import SMALL_NETWORK, Bench
from tests.runs import contents, outcome

DITTO = *SMALL_NETWORK, "mode=personalized", "baseline=ditto", "keep_local=[head]"


def changed(request, **fields):
    return request._replace(task=request.task.model_copy(update=fields))


def test_a_task_that_comes_twice_changes_neither_its_answer_nor_the_run(run, monkeypatch):
    overrides = *DITTO, "rounds=4", "clients_per_round=2", "closed_form_head=true"
    once, perform, kinds = run(*overrides, out="once"), Worker.perform, set()

    def twice(worker, message):
        kinds.add(parse_task(message.header).kind)
        answer = perform(worker, message)
        assert perform(worker, message) == answer
        return answer

    monkeypatch.setattr(Worker, "perform", twice)
    again = run(*overrides, out="twice")
    assert kinds == {"sum_features", "sum_losses", "train", "score", "adopt"}
    assert outcome(again) == outcome(once)
    assert contents(again.folder / "sites") == contents(once.folder / "sites")


def test_a_site_whose_answer_was_lost_goes_on_from_what_the_coordinator_knows(tmp_path):
    def lost(task, answer):
        return None if task.site == 0 and task.round in (2, 3, 4) else answer

    overrides = *DITTO, "rounds=5", "eval_every=5"
    heard, deaf = Bench(tmp_path / "a", *overrides), Bench(tmp_path / "b", *overrides)
    perform = deaf.worker.perform
    deaf.worker.perform = lambda x: lost(parse_task(x.header), x) and perform(x)
    assert heard.states(lost)[-1].latest.sha256() == deaf.states()[-1].latest.sha256()


def test_a_site_keeps_few_versions_and_tells_a_damaged_one(tmp_path):
    bench = Bench(tmp_path, *DITTO, "rounds=6", "clients_per_round=3", "select=last")
    reference = bench.states()[-1].latest.personal[0]
    folder = bench.worker.holdings.folder(0)
    names = sorted("-".join(path.stem.split("-")[:2]) for path in (folder.path / "train").iterdir())
    assert names[:5] == ["outputs-5", "outputs-6", "personal-4", "personal-5", "personal-6"]
    assert names[5:] == ["scored-5", "scored-6"]
    (path,) = folder.path.glob(f"train/personal-{reference}*")
    path.write_bytes(path.read_bytes()[:-1] + b"\x01")
    assert not folder.has("train", reference)
    with pytest.raises(Damaged):
        folder.get("train", reference)


@pytest.mark.parametrize("field", [{"stage": "../up"}, {"personal": "1-../../up"}])
def test_no_task_names_a_path(tmp_path, field):
    bench = Bench(tmp_path, *SMALL_NETWORK)
    with pytest.raises(ValueError, match="should match pattern"):
        bench.worker.perform(changed(bench.trainings()[0], **field).message)


def test_another_networks_tensors_are_explained(tmp_path):
    bench, other = Bench(tmp_path, *SMALL_NETWORK), Bench(tmp_path, "baseline=fedavg")
    request = bench.trainings()[0]._replace(payload=other.trainings()[0].payload)
    with pytest.raises(FedNASError, match="other tensors than this site's"):
        bench.worker.perform(request.message)


def test_a_diverged_round_sends_and_keeps_nothing(tmp_path):
    bench = Bench(tmp_path, *DITTO, "lr=1e30", "clip=null", "local_epochs=3")
    answer = bench.worker.perform(bench.trainings()[0].message)
    assert (Update.model_validate_json(answer.header).finite, unpacked(answer.payload)) == (
        False,
        {},
    )
    assert not contents(tmp_path)


@pytest.mark.parametrize(
    ("learners", "weights", "builds"), [(3, 10**9, "012"), (2, 10**9, "01212"), (3, 0, "012012")]
)
def test_a_learner_is_built_once_if_the_allowance_holds_it(
    monkeypatch, tmp_path, learners, weights, builds
):
    bench, built, build = Bench(tmp_path, *SMALL_NETWORK), [], Blueprint.build
    first = bench.trainings()[0]
    blueprints = [first.task.blueprint.model_copy(update={"seed": seed}) for seed in range(3)]

    def counted(blueprint, *arguments):
        built.append(str(blueprint.seed))
        return build(blueprint, *arguments)

    monkeypatch.setattr(Blueprint, "build", counted)
    for name, value in {
        "MAX_CACHED": learners,
        "MIN_CACHED": 1,
        "MAX_CACHED_WEIGHTS": weights,
    }.items():
        monkeypatch.setattr(worker_module, name, value)
    answers = [bench.worker.perform(changed(first, blueprint=x).message) for x in blueprints * 2]
    assert "".join(built) == builds
    assert answers[:3] == answers[3:]


def test_new_clients_start_what_they_keep_from_the_solved_head(run, monkeypatch):
    starts, train_round, builds, build = [], Learner.train_round, [], Blueprint.build

    def noting(learner, visit):
        starts.append(visit.shared["head.weight"].clone())
        return train_round(learner, visit)

    monkeypatch.setattr(Learner, "train_round", noting)
    common = *SMALL_NETWORK, "mode=personalized", "rounds=1", "closed_form_head=true"
    run(*common, out="sent")
    monkeypatch.setattr(Blueprint, "build", lambda *a, **k: builds.append(a[3:]) or build(*a, **k))
    run(*common, "keep_local=[head]", out="kept")
    assert [each.equal(starts[0]) for each in starts] == [True] * 6
    assert sum(map(bool, builds)) == 1  # and not once for each of them


class Wrong(Learner):
    """Its models name the right class, but for the first few of a client's validation images."""

    adapted, misses = False, 0

    def receive(self, visit):
        super().receive(visit)
        self.adapted = False

    def personalize(self, visit):
        super().personalize(visit)
        self.adapted = True

    def logits(self, feed):
        labels = torch.tensor(feed.shard.labels)
        labels[: self.misses * self.adapted] += 1
        return torch.eye(10)[labels % 10]


@pytest.mark.parametrize(("misses", "kept"), [(0, False), (1, False), (4, False), (5, True)])
def test_keep_better_keeps_the_global_model_only_on_real_evidence(
    tmp_path, monkeypatch, misses, kept
):
    monkeypatch.setattr(Wrong, "misses", misses)
    own = f"baseline._target_={__name__}.Wrong", "mode=personalized", "keep_better=true"
    bench = Bench(tmp_path, *SMALL_NETWORK, *own, "val_share=0.5", "partition=iid")
    start = bench.stage.initial_state().latest
    request = bench.stage.score_request(bench.roster.clients[0], start)
    scores = Scores.model_validate_json(bench.worker.perform(request.message).header)
    assert scores.description["kept_global"] == kept
    assert scores.val.accuracy == (1 if kept else 1 - misses / 10)
    (stored,) = tmp_path.glob("sites/0/train/scored-*")
    model = unpacked(stored.read_bytes())
    assert np.array_equal(model["head.weight"], start.shared["head.weight"]) == kept
    variance = next(name for name in model if name.endswith("running_var"))
    assert not np.array_equal(model[variance], start.shared[variance])  # the site's own, either way


def test_a_strided_array_travels_as_its_values():
    strided = np.arange(6.0).reshape(2, 3).T
    np.testing.assert_equal(
        unpacked(packed({"a": strided, "b": np.array(7)})), {"a": strided, "b": 7}
    )
