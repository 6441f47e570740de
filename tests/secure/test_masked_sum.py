"""The protocol between a real coordinator and real workers, on values that a test chooses."""

import shutil
from typing import ClassVar, Literal

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fednas.errors import Refusal
from fednas.federation.channel import Request
from fednas.federation.sums import add_up
from fednas.federation.total import Term
from fednas.secure import masks
from fednas.site.addend import Addend
from fednas.site.messages import Answer, Work, unpacked
from fednas.tensors import Layout, Tensors
from tests.federation.bench import SMALL_NETWORK, Bench, unchanged

SITES = range(4)
ADDENDS = {}


class Give(Work):
    needs_masks: ClassVar[bool] = True

    kind: Literal["give"] = "give"

    def perform(self, worker, arrays):
        return Answer(), ADDENDS[self.site]


class Summing(Bench):
    def __init__(self, folder):
        sites = "partition=iid", "partition.clients=4", "dataset.limit=200"
        super().__init__(folder, *SMALL_NETWORK, *sites, "secure_aggregation=true")
        self.round = 0

    def total(self, addends, meddle=unchanged, again=False, **options):
        ADDENDS.clear()
        ADDENDS.update(addends)
        self.round += not again
        self.crossed.clear()
        fields = {"stage": "test", "round": self.round, "blueprint": self.stage.blueprints[0]}
        terms = [Term(Request(Give(site=x, **fields)), addends[x].tensors.layout) for x in addends]
        layout = Tensors.union([addend.tensors for addend in addends.values()]).layout
        self.channel = self.line(meddle)
        return add_up(self.channel, "values", layout, terms, **options)

    def sent(self, kind, name):
        answers = {x.task.site: x.up for x in self.crossed if x.task.kind == kind and x.up}
        return {site: unpacked(answer.payload)[name] for site, answer in answers.items()}


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return Summing(tmp_path_factory.mktemp("sums"))


def addend(site, images=10, weight=1, size=1.0, **shapes):
    rng = np.random.default_rng(site)
    arrays = {
        name: size * rng.uniform(-1, 1, shape) for name, shape in (shapes or {"w": 500}).items()
    }
    return Addend.of(Tensors.of_arrays(arrays), images, weight, expected=1.0)


def exact(addends, sites):
    return sum(addends[site].weights[0] * addends[site].tensors.flat for site in sites)


def silent(*silences):
    """Those (site, kind) pairs never arrive."""
    return lambda task, answer: None if (task.site, task.kind) in silences else answer


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(st.integers(1, 3), st.integers(1, 3), st.booleans()), min_size=4, max_size=4
    ),
    st.sets(st.tuples(st.sampled_from(SITES), st.sampled_from(["give", "mask"])), max_size=2),
)
def test_each_element_is_summed_over_its_holders_unless_one_alone_answered(bench, sites, silences):
    addends = {
        site: addend(site, weight=site + 1, w=(rows, columns), **({"extra": 2} if extra else {}))
        for site, (rows, columns, extra) in enumerate(sites)
    }
    total = bench.total(addends, silent(*silences))
    sums, weights, senders = (torch.zeros_like(total.sums) for _ in range(3))
    for site in addends.keys() - {site for site, _ in silences}:
        tensors = addends[site].tensors
        for place, name in enumerate(tensors):
            total.layout.regions(sums, tensors.layout)[place].add_((site + 1) * tensors[name])
            total.layout.regions(weights, tensors.layout)[place].add_(site + 1)
            total.layout.regions(senders, tensors.layout)[place].add_(1)
    torch.testing.assert_close(total.sums, sums * (senders > 1), rtol=0, atol=1e-7)
    torch.testing.assert_close(total.weights, weights * (senders > 1))


def test_a_tensor_that_one_site_holds_never_leaves_it(bench):
    addends = {site: addend(site, w=10) for site in SITES} | {0: addend(0, w=10, mine=1000)}
    bench.total(addends)
    assert {len(words) for words in bench.sent("mask", "masked").values()} == {10}


def test_a_tensor_that_a_site_leaves_out_this_time_counts_as_not_held(bench):
    addends = {site: addend(site, weight=[site == 0, 1], a=5, b=5) for site in SITES}
    total = bench.total(addends)
    assert (total.weight_of("a"), total.weight_of("b"), total.sum_of("a").any()) == (0, 4, False)


@pytest.mark.parametrize("size", [1e-3, 1e4, 1e30])
def test_a_value_of_any_size_is_summed_and_spoils_no_other_tensor(bench, size):
    addends = {site: addend(site, small=50, wild=50) for site in SITES}
    addends[2].tensors["wild"].mul_(size)
    total, expected = bench.total(addends), exact(addends, SITES).numpy()
    np.testing.assert_allclose(total.sum_of("small"), expected[:50], atol=1e-8)
    np.testing.assert_allclose(total.sum_of("wild"), expected[50:], atol=2e-7 * max(1, size))
    exponents = bench.sent("give", "exponents")
    assert exponents[0].tolist() == [0, 0]  # the public scale, which says nothing
    assert exponents[2][1] % 4 == 0


def test_what_a_site_sends_is_uniform_and_new_for_each_sum(bench):
    zeros = {site: addend(site, size=0, w=20_000) for site in SITES}
    first, second = (bench.total(zeros) and bench.sent("mask", "masked")[0] for _ in range(2))
    for words in first, first - second:
        assert np.unpackbits(words.view(np.uint8)).reshape(-1, 32).mean(0) == pytest.approx(
            0.5, abs=0.03
        )


@pytest.mark.parametrize(
    ("images", "silences", "opens"),
    [
        (2, [], True),
        (1, [], False),
        (2, [(0, "mask"), (1, "mask")], False),
        (9, [(0, "mask"), (1, "mask"), (2, "give")], False),
    ],
)
def test_nothing_is_unmasked_over_one_site_or_too_few_images(bench, images, silences, opens):
    total = bench.total({site: addend(site, images) for site in SITES}, silent(*silences))
    assert total.has_values == opens == bool(bench.sent("unmask", "self_seeds"))


def test_a_sum_that_needs_all_stays_masked_without_one(bench):
    total = bench.total({x: addend(x) for x in SITES}, silent((3, "mask")), needs_all=True)
    assert (total.has_values, total.sites, bench.sent("unmask", "self_seeds")) == (
        False,
        [0, 1, 2],
        {},
    )


def test_one_survivor_can_unmask_for_the_others_unless_pairs_are_missing(bench):
    addends, gone = {x: addend(x) for x in SITES}, [(site, "unmask") for site in (0, 1, 2)]
    torch.testing.assert_close(bench.total(addends, silent(*gone)).sums, exact(addends, SITES))
    assert not bench.total(addends, silent((3, "mask"), (0, "unmask"))).has_values


def test_a_late_answer_stays_hidden_after_its_pairs_seeds_are_revealed(bench):
    addends, late = {site: addend(site, size=0, w=5000) for site in SITES}, []

    def too_late(task, answer):
        return late.append(answer) if (task.site, task.kind) == (3, "mask") else answer

    assert bench.total(addends, too_late).sites == [0, 1, 2]
    words = unpacked(late[0].payload)["masked"]
    for site, (seed,) in bench.sent("unmask", "pair_seeds").items():
        masks.add_mask(words, seed.tobytes(), -masks.pair_sign(3, site))
    assert np.count_nonzero(words) > 4990  # its zeros would show, were it not for its own mask
    assert {len(seeds) for seeds in bench.sent("unmask", "self_seeds").values()} == {3}


@pytest.mark.parametrize("forgetful", ["nobody", "the coordinator", "the sites"])
def test_no_two_totals_of_one_sum_differ_by_a_site(tmp_path, forgetful):
    """The subtraction attack: a round is repeated after a kill, and other sites are there."""
    bench, addends = Summing(tmp_path), {site: addend(site) for site in SITES}
    first = bench.total(addends, silent((3, "give")))
    for meddle, expected in (unchanged, first.sums), (silent((0, "give")), 0 * first.sums):
        logs = {"the coordinator": "answerers", "the sites": "sites/*/answerers"}
        for log in tmp_path.glob(logs.get(forgetful, "nothing")):
            shutil.rmtree(log)
        assert bench.total(addends, meddle, again=True).sums.equal(expected)


def test_a_repeated_task_gives_the_stored_values_and_the_same_masked_answer(bench):
    first = bench.total({site: addend(site) for site in SITES}), bench.sent("mask", "masked")
    other_values = {site: addend(site + 10) for site in SITES}  # as a GPU might give
    again = bench.total(other_values, again=True), bench.sent("mask", "masked")
    assert again[0].sums.equal(first[0].sums)
    np.testing.assert_equal(again[1], first[1])


@pytest.mark.parametrize("change", [{"answerers": (0,)}, {"answerers": (0, 1, 2)}])
def test_a_site_itself_refuses_to_unmask_otherwise_than_before(bench, change):
    bench.total({site: addend(site) for site in SITES})
    task, down, _ = next(x for x in bench.crossed if (x.task.kind, x.task.site) == ("unmask", 0))
    with pytest.raises(Refusal, match="The coordinator asked"):
        bench.worker.perform(Request(task.model_copy(update=change), down.payload).message)


@pytest.mark.parametrize("kind", ["mask", "unmask"])
def test_a_site_itself_refuses_a_total_over_too_few_images(bench, kind):
    bench.total({site: addend(site) for site in SITES})
    task, down, _ = next(x for x in bench.crossed if (x.task.kind, x.task.site) == (kind, 0))
    groups = {n: group.model_copy(update={"images": 4}) for n, group in task.groups.items()}
    with pytest.raises(Refusal, match="fewer than 5 images"):
        bench.worker.perform(
            Request(task.model_copy(update={"groups": groups}), down.payload).message
        )


@pytest.mark.parametrize("kind", ["give", "mask"])
def test_a_malformed_step_leaves_its_site_out_by_name(bench, kind, warnings):
    def spoil(task, answer):
        is_spoiled = (task.site, task.kind) == (1, kind)
        return answer._replace(payload=answer.payload[:-1]) if is_spoiled else answer

    addends = {site: addend(site) for site in SITES}
    torch.testing.assert_close(bench.total(addends, spoil).sums, exact(addends, (0, 2, 3)))
    assert (bench.channel.left_out, len(warnings)) == (["1"], 1)


def test_a_sum_without_tensors_takes_one_step(bench):
    bench.total({site: Addend.of(Tensors(Layout(), torch.empty(0)), 10) for site in SITES})
    assert {each.task.kind for each in bench.crossed} == {"give"}
