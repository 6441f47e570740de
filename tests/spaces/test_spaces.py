import csv
import itertools
import json
import lzma

import pytest
import torch
import torchvision

from fednas.errors import FedNASError
from fednas.models.importance import most_important_first
from fednas.models.resnet import resnet8
from fednas.models.size import count_macs, count_parameters
from fednas.models.spec import NetworkSpec
from fednas.seeding import stream
from fednas.spaces import genotype_text, picking
from fednas.spaces.darts import Darts
from fednas.spaces.genotype import PUBLISHED
from fednas.spaces.nasbench201 import NasBench201
from fednas.spaces.resnet import ResNets
from fednas.tensors import Layout, Tensors

CIFAR = NetworkSpec(3, (32, 32), 10)
SPACES = {
    "darts": Darts("darts", NetworkSpec(2, (9, 12), 3), 4, 3),
    "resnet": ResNets("resnet", NetworkSpec(1, (9, 12), 3), 0, 0),
    "pretrained resnet": ResNets("resnet", NetworkSpec(3, (37, 50), 3, pretrained=True), 0, 0),
    "nasbench201": NasBench201("nasbench201", NetworkSpec(2, (9, 11), 3), 4, 4),
    "large nasbench201": NasBench201("nasbench201", NetworkSpec(3, (67, 30), 3), 2, 1),
}
each_space = pytest.mark.parametrize("space", SPACES.values(), ids=SPACES)


def built(space, point):
    return space.builder(space.genotype(point))()


def all_points(space):
    names = list(space.decisions)
    return [dict(zip(names, p, strict=True)) for p in itertools.product(*space.decisions.values())]


@each_space
def test_a_cost_is_what_pytorch_counts_and_the_cover_holds_every_tensor(space):
    with torch.device("meta"):
        cover = [Layout.of(built(space, point).state_dict()) for point in space.cover()]
    for seed in range(3):
        point = picking.draw_network(space, 0, space.whole_cost // 2, stream(seed))
        network = built(space, point)
        assert space.cost(point) == count_macs(network, space.spec)
        own = Layout.of(network.state_dict())
        for name in own.names:
            assert any(each.first_lacking(own.part({name})) is None for each in cover), name


@each_space
def test_no_pick_is_above_its_budget_and_a_random_one_nearly_fills_it(space):
    least = space.cost(space.smallest())
    for seed, share in enumerate((0.1, 0.4, 0.8, 1)):
        rng, most = stream(seed), round(least + share * (space.whole_cost - least))
        rules = ("random", "uniform", "shallow") + ("largest",) * (seed == 1)
        points = [picking.pick_by_rule(space, rule, most, rng) for rule in rules]
        assert space.cost(points[0]) >= 0.8 * most
        points += [picking.mutate(space, point, 0, most, rng) for point in points]
        points += filter(None, space.guesses(most))
        assert all(space.cost(point) <= most and space.allows(point) for point in points)
        assert space.cost(picking.any_network(space, rng)) <= space.whole_cost


@each_space
def test_a_genotype_comes_back_from_its_file(space):
    genotype = space.genotype(picking.any_network(space, stream(0)))
    read = genotype_text.parse(json.dumps(genotype_text.to_json(genotype)))
    assert (read, str(read)) == (genotype, str(genotype))
    space.require(read)


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"space": "nasbench201"}, "belongs to space=nasbench201"),
        ({"choices": {"stages": 9}}, "'stages'=9"),
        ({"choices": {"stages": 2, "width1": 1}}, "'width1'=1"),
        ({"choices": {"stages": 2, "scale": 1}}, "no choice for block1.1"),
        ({"choices": {"stages": [2]}}, "words or numbers"),
        ({"format": 3}, "Upgrade FedNAS"),
    ],
)
def test_a_genotype_that_the_space_lacks_is_refused(change, says):
    space = SPACES["pretrained resnet"]
    fields = genotype_text.to_json(space.genotype(space.largest())) | change
    with pytest.raises(FedNASError, match=says):
        space.require(genotype_text.from_json(fields))


def test_cells_and_choices_are_not_taken_for_each_other():
    darts, resnets = SPACES["darts"], SPACES["resnet"]
    with pytest.raises(FedNASError, match="belongs to space=darts"):
        resnets.require(PUBLISHED["DARTS_V2"])
    with pytest.raises(FedNASError, match="belongs to space=resnet"):
        darts.require(resnets.genotype(resnets.smallest()))


def test_the_largest_control_finds_the_costliest_cell():
    space = NasBench201("nasbench201", CIFAR, 16, 15)
    costs = {space.cost(point) for point in all_points(space) if space.allows(point)}
    for share in (0.2, 1 / 3, 0.7):
        budget = int(share * space.whole_cost)
        best = max(cost for cost in costs if cost <= budget)
        assert space.cost(picking.pick_by_rule(space, "largest", budget, stream(0))) == best


def test_the_resnet_controls_are_what_their_names_say():
    space = ResNets("resnet", NetworkSpec(3, (64, 64), 7, pretrained=True), 0, 0)
    most = int(0.35 * space.whole_cost)
    uniform, shallow = (
        dict(space.genotype(picking.pick_by_rule(space, rule, most, stream(0))))
        for rule in ("uniform", "shallow")
    )
    # In millions: of 51.8, the stem takes 9.6, the shortcuts 1.6, and the eight blocks 136.8.
    assert list(uniform.values()) == [1, 4, *[18 / 64] * 8]
    # The first two blocks take 18.9 each, and the third would take 14.2.
    assert list(shallow.values()) == [1, 2, 1, 1, 17 / 64, 0]


def test_the_largest_resnet_is_torchvisions_however_its_channels_are_ordered():
    torch.manual_seed(0)
    space, theirs = SPACES["pretrained resnet"], torchvision.models.resnet18(num_classes=3).eval()
    for name, tensor in theirs.state_dict().items():
        if tensor.ndim == 1:
            tensor.uniform_(*((-0.3, 0.3) if name.endswith(("bias", "mean")) else (0.5, 1.5)))
    theirs.layer2[0].bn1.weight.data[0] = 0  # a constant channel
    theirs.layer2[0].conv2.weight.data[:, 5] *= 50
    weights = most_important_first(theirs.state_dict())
    ours, images = built(space, space.largest()).eval(), torch.randn(2, 3, 37, 50)
    ours.load_state_dict({name.replace("fc.", "head4."): each for name, each in weights.items()})
    torch.testing.assert_close(ours(images), theirs(images), rtol=1e-3, atol=1e-3)
    ordered, given = ours.layer2[0].conv1.weight, theirs.layer2[0].conv1.weight
    assert torch.equal(ordered[[0, -1]], given[[5, 0]])


def test_sizes_are_the_published_ones():
    space = NasBench201("nasbench201", CIFAR, 16, 15)
    sizes = [count_parameters(built(space, each)) for each in (space.smallest(), space.largest())]
    assert sizes == [73_306, 1_531_546]
    assert count_parameters(resnet8(CIFAR)) == 78_042


def test_every_cell_is_in_the_table_and_no_allowed_one_is_cut_in_two(real_data):
    with lzma.open(real_data / "nasbench201-cifar10.csv.xz", "rt") as file:
        table = {row["cell"]: float(row["test_accuracy"]) for row in csv.DictReader(file)}
    space = SPACES["nasbench201"]
    scores = [(table.pop(str(space.genotype(p))), space.allows(p)) for p in all_points(space)]
    assert not table
    assert min(score for score, allowed in scores if allowed) > 10


def test_a_narrower_tensor_is_the_leading_part_of_the_unions():
    tall, wide = Tensors.of({"w": torch.ones(3, 1)}), Tensors.of({"w": torch.full((1, 2), 2.0)})
    union = Tensors.union([tall, wide, Tensors.of({"b": torch.tensor(7)})])
    assert (union["w"].tolist(), union["b"].item()) == ([[1, 2], [1, 0], [1, 0]], 7)
    assert union.select(wide.layout)["w"].tolist() == [[1, 2]]
