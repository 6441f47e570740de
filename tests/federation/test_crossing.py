"""All that crosses in whole runs, for every method, search and stage, and what it counts as."""

import json
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pytest
import safetensors.numpy

from fednas.heads.features import BackboneFeatures
from fednas.learners.sharing import match_tensors
from fednas.learners.supervised import Learner
from fednas.site.messages import Work
from fednas.site.training import Train
from fednas.site.worker import Worker
from tests import support
from tests.backbones import BUDGETS
from tests.federation.bench import EVOLUTION, SMALL_NETWORK, Bench, crossings, vector
from tests.runs import FEDAVG, SMALL_SEARCH

PERSONAL = *SMALL_NETWORK, "mode=personalized"
RUNS = {
    "search": SMALL_SEARCH,
    "transfer": (*SMALL_SEARCH, "mode=transfer", "search=partial", "keep_local=[alpha,norms,head]"),
    "sampled": (*SMALL_SEARCH, "mode=personalized", "search=sampled", "keep_local=[alpha]"),
    "evolution": (*EVOLUTION, "keep_local=[norms,head]"),
    "head": (*PERSONAL, "closed_form_head=true", "keep_local=[norms]", "keep_better=true"),
    "private": (*PERSONAL, "privacy=dp", "privacy.noise=0.01", "unseen_clients=0.3"),
    "scaffold": (*SMALL_NETWORK, "baseline=scaffold", "unseen_clients=0.3"),
    "ditto": (*PERSONAL, "baseline=ditto", "closed_form_head=true"),
    "fedrep": (*PERSONAL, "baseline=fedrep", "baseline.head_epochs=1"),
    "backbones": (BUDGETS, "search.images=32", "tuning=lora", "partition=iid"),
    **{name: (*PERSONAL, f"baseline={name}") for name in ("local", "perfedavg", "maml")},
}
SENT_DOWN = "flat:", "start:", "head", "pooled_losses", "class_weights", "first:"
SCORING = "score", "score_backbone", "compare_tuning"
# What each kind of answer may hold: fields, and the starts of its arrays' names.
UPDATE = {"macs", "loss", "personal"}, ("flat:",)
SCORES = {"macs", "val", "test", "unadapted_test", "alone_test", "gain", "description"}, ()
ALLOWED = {
    **dict.fromkeys(("train", "train_backbone"), UPDATE),
    **dict.fromkeys(("score", "score_backbone"), SCORES),
    **dict.fromkeys(("score_head", "sum_losses", "compare_tuning"), (set(), ("flat:",))),
    "sum_features": (set(), ("by_class", "covariance", "scale", "norms:")),
    "adopt": ({"found"}, ()),
    "measure": (set(), ("measured",)),
}


@dataclass
class Secrets:
    """What the sites have held while a run went on."""

    images: list = field(default_factory=list)
    labels: list = field(default_factory=list)
    logits: list = field(default_factory=list)  # or a backbone's features
    local: list = field(default_factory=list)  # of stage, name and values

    def watch(self, patch, entries=None):
        logits, answer, features = Learner.logits, Worker.answer, BackboneFeatures._first

        def noting_logits(learner, feed):
            self.images += list(feed.pixels[feed.shard.rows])
            self.logits += list((found := logits(learner, feed)).numpy())
            return found

        def noting_features(kept, *which):
            self.logits += list((found := features(kept, *which))[0])
            return found

        def noting_tensors(worker, task, arrays):
            found = answer(worker, task, arrays)
            if isinstance(task, Work):
                client, learner = worker.holdings.clients[task.site], worker.learner(task)
                self.images += list(worker.holdings.pixels.open()[client.train.rows])
                self.labels += [each.labels for each in client.shards if len(each) > 3]
                self._note_local(task.stage, learner, entries)
            return found

        patch.setattr(Learner, "logits", noting_logits)
        patch.setattr(Worker, "answer", noting_tensors)
        patch.setattr(BackboneFeatures, "_first", noting_features)

    def _note_local(self, stage, learner, entries):
        tensors = learner.network.state_dict()
        for entry in entries or (*learner.settings.keep_local, *learner.always_local):
            for name in match_tensors(learner.network, entry):
                if len(tensors[name].unique()) > 3:  # or any network might hold the same
                    self.local.append((stage, name, tensors[name].numpy().copy()))


def forms(values):
    kinds = (np.uint8, np.int64, np.float32, np.float64)
    exact = (values.astype(kind) for kind in kinds if np.can_cast(values.dtype, kind))
    first_few = json.dumps(values.ravel()[:16].tolist(), separators=(",", ":"))[1:-1]
    return [each.tobytes() for each in exact] + [first_few.encode()]


def found_in(messages, secrets):
    """The numbers of those secrets that occur, as bytes of any usual type or as JSON."""
    everything = b"".join({part for message in messages for part in message})
    # A search through megabytes for each would be slow, so by their first eight bytes first.
    words = [
        np.frombuffer(everything[at:][: (len(everything) - at) // 8 * 8], "u8") for at in range(8)
    ]
    wanted = {form: at for at, each in enumerate(secrets) for form in forms(each) if len(form) > 7}
    starts = np.array([np.frombuffer(form[:8], "u8")[0] for form in wanted], "u8")
    likely = np.isin(starts, np.concatenate(words))
    return {wanted[x] for x, maybe in zip(wanted, likely, strict=True) if maybe and x in everything}


def recorded(out, *overrides, entries=None):
    with pytest.MonkeyPatch.context() as patch, crossings() as crossed:
        (secrets := Secrets()).watch(patch, entries)
        done = support.run(out, "rounds=1", "retrain.rounds=1", *overrides)
    assert done.results["status"] == "finished"
    return done, crossed, secrets


@pytest.mark.parametrize("name", RUNS)
def test_only_json_and_safetensors_cross_and_traffic_is_their_size(tmp_path, backbones, name):
    done, crossed, secrets = recorded(tmp_path, *backbones * (name == "backbones"), *RUNS[name])
    for task, down, up in crossed:
        fields, arrays = ALLOWED[task.kind]
        assert json.loads(down.header)["kind"] == task.kind
        assert all(x.startswith(SENT_DOWN) for x in safetensors.numpy.load(down.payload))
        assert json.loads(up.header).keys() <= fields
        assert all(each.startswith(arrays) for each in safetensors.numpy.load(up.payload))

    both_ways = [message for each in crossed for message in (each.down, each.up)]
    assert secrets.images
    assert secrets.logits
    assert not found_in(both_ways, [*secrets.images, *secrets.labels, *secrets.logits])
    answers = [each.up for each in crossed]
    leaked = found_in(answers, [values for _, _, values in secrets.local])
    assert not [secrets.local[at][:2] for at in leaked]
    if any(each.startswith("keep_local") for each in RUNS[name]):
        stages = {each.task.stage for each in crossed}
        assert {stage for stage, _, _ in secrets.local} == stages

    counted = Counter()
    for task, down, up in crossed:
        if isinstance(task, Work):
            stage, kind = (
                task.stage.partition("-")[0].removesuffix("s"),
                "scoring_" * (task.kind in SCORING),
            )
            counted[stage, f"{kind}bytes_down"] += len(down.header) + len(down.payload)
            counted[stage, f"{kind}bytes_up"] += len(up.header) + len(up.payload)
    phases = done.results["phases"]
    assert counted == Counter(
        {(s, x): phases[s][x] for s in phases for x in phases[s] if "bytes" in x}
    )


def test_the_same_search_finds_tensors_that_do_travel_in_every_stage(tmp_path):
    _, crossed, secrets = recorded(tmp_path, *EVOLUTION, entries=("norms", "head"))
    leaked = found_in([each.up for each in crossed], [values for _, _, values in secrets.local])
    assert {secrets.local[at][0] for at in leaked} == {"shared", "evolution", "head", "train"}
    assert {each.task.kind for each in crossed} >= {"train", "score", "sum_features"}


def test_a_frozen_resnets_head_costs_kilobytes(run):
    one_client = "dataset.limit=20", "partition=iid", "partition.clients=1"
    with crossings() as crossed:
        done = run(*FEDAVG, "model=resnet18", "freeze_backbone=true", "rounds=1", *one_client)
    head = 4 * (512 * 10 + 10)
    for task, down, up in crossed:
        assert down.nbytes < head + 4096
        if isinstance(task, Train):
            assert vector(down).nbytes == vector(up).nbytes == head
    assert 4 * done.results["parameters"] > 1000 * done.results["phases"]["train"]["bytes_up"]


def test_no_stage_sends_a_frozen_tensor(tmp_path):
    frozen = *PERSONAL, "baseline=ditto", "closed_form_head=true", "freeze_backbone=true"
    _, crossed, secrets = recorded(tmp_path, *frozen, entries=["body.*"])
    both_ways = [message for each in crossed for message in (each.down, each.up)]
    assert {stage for stage, _, _ in secrets.local} == {"head", "train"}
    assert not found_in(both_ways, [values for _, _, values in secrets.local])


def test_a_frozen_tensor_that_a_site_cannot_build_is_sent(tmp_path):
    bench = Bench(tmp_path, *SMALL_NETWORK, "freeze_backbone=true")
    start = bench.stage.initial_state().latest
    name = bench.stage.part(0).frozen.names[0]
    shared = start.shared.updated(type(start.shared).of({name: start.shared[name] + 1}))
    request = bench.stage.score_request(bench.roster.clients[0], type(start)(0, shared))
    arrays = safetensors.numpy.load(request.payload)
    assert [each for each in arrays if not each.startswith("flat:")] == [f"start:{name}"]
    assert bench.worker.prepare_job(request.task, arrays).visit.shared.sha256() == shared.sha256()
