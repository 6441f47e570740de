from itertools import product

from fednas.models.spec import NetworkSpec
from fednas.spaces.backbones import EARLY, LAST, Backbones, is_within


def test_a_network_within_another_never_costs_more():
    space = Backbones("backbones", NetworkSpec(3, (32, 32), 2), 0, 0)
    networks = [
        space.genotype({"architecture": "test_resnet", "size": size, "exit": exit})
        for size, exit in product((32, 64), (EARLY, LAST))
    ]
    within = [pair for pair in product(networks, repeat=2) if is_within(*pair)]
    assert len(within) == 3 * 3  # of the four pairs of sizes, and of exits, three are in order
    assert all(space.macs(smaller) <= space.macs(larger) for smaller, larger in within)
