from itertools import combinations, pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fednas.models.space import NODES
from fednas.report.comparison import compare
from fednas.report.figures import cell_layout, cells, clients, curves, errors, search, style, tuning
from fednas.report.trial import Trial
from fednas.spaces import genotype_text
from fednas.spaces.genotype import PUBLISHED
from tests.report.made_up import genotype, make_run


@pytest.fixture(autouse=True)
def styled():
    with style.paper_style():
        yield


def comparison_of(folder, *runs):
    (comparison,) = compare([make_run(folder / str(at), **run) for at, run in enumerate(runs)])
    return comparison


def points(line):
    return np.round(line.get_xydata().astype(float), 6).tolist()


def test_curves_are_means_over_seeds_at_the_chosen_lr(tmp_path):
    runs = {"test": 0.6}, {"test": 0.8, "seed": 1}, {"test": 0.1, "val": 0.1, "lr": 1.0}
    validation, test = curves.by_round(comparison_of(tmp_path, *runs)).figure.axes
    assert points(validation.lines[0])[-1] == [5, 50]
    assert points(test.lines[0])[-1] == [5, 70]
    band = test.collections[0].get_paths()[0].vertices
    assert band[:, 1].max() == pytest.approx(70 + 10 * 2**0.5)


def test_bytes_include_the_search_and_a_silent_method_is_a_level(tmp_path):
    runs = {"baseline": "fednas", "mode__name": "transfer"}, {"baseline": "local", "test": 0.3}
    transfer, local = curves.by_bytes(comparison_of(tmp_path, *runs)).figure.axes[0].lines
    assert transfer.get_xdata().tolist() == [2e6 * (5 + round) for round in range(1, 21)]
    assert list(local.get_ydata()) == [30, 30]


def test_the_lr_figure_shows_what_the_choice_saw(tmp_path):
    runs = {"lr": 0.01, "val": 0.4}, {"lr": 0.1, "val": 0.6}, {"lr": 1.0, "val": None}
    more = {"lr": 0.1, "val": 0.0, "seed": 1}
    line, ring, cross = tuning.by_rate(comparison_of(tmp_path, *runs, more)).figure.axes[0].lines
    assert points(line)[:2] == [[0.01, 40], [0.1, 60]]
    assert (points(ring), points(cross)[0][0]) == ([[0.1, 60]], 1.0)


def test_accuracy_is_drawn_against_epsilon_when_that_varies(tmp_path):
    runs = [
        {"privacy__noise": noise, "test": test, "results": {"epsilon": epsilon, "delta": 1e-5}}
        for noise, epsilon, test in ((1.0, 8.0, 0.7), (4.0, 1.0, 0.4))
    ]
    assert tuning.by_epsilon(comparison_of(tmp_path, runs[0], {"test": 0.9})) is None
    chart = tuning.by_epsilon(comparison_of(tmp_path, *runs, {"test": 0.9}))
    private, plain = chart.figure.axes[0].lines
    assert points(private) == [[1, 40], [8, 70]]
    assert list(plain.get_ydata()) == [90, 90]


def test_the_spread_has_a_dot_for_each_client_and_seed(tmp_path):
    comparison = comparison_of(tmp_path, {}, {"seed": 1})
    dots = clients.spread(comparison).figure.axes[0].collections[0].get_offsets()[:, 0]
    scores = [c["test_accuracy"] for t in comparison.trials for c in t.results["clients"]]
    assert dots.tolist() == pytest.approx([100 * score for score in scores])


@pytest.mark.parametrize(("client_count", "class_count"), [(1, 2), (40, 36), (1000, 200)])
def test_names_neither_collide_nor_leave_the_figure(tmp_path, client_count, class_count):
    ids = [f"a hospital with a very long name, number {at}" for at in range(client_count)]
    classes = [f"$\\not_math{{{at}$" for at in range(class_count)]
    trial = Trial.of(make_run(tmp_path, "fednas", clients=ids, classes=classes))
    heat_map = clients.heat_map(trial)
    assert np.ma.getdata(heat_map.figure.axes[0].images[0].get_array()).sum() == (
        trial.partition[2].sum()
    )
    for chart in (heat_map, search.choices(trial)):
        chart.save()
        figure = chart.figure
        for axis in (figure.axes[0].xaxis, figure.axes[0].yaxis):
            labels = axis.get_ticklabels()
            boxes = [label.get_window_extent() for label in labels]
            assert len({label.get_text() for label in labels}) == len(labels)
            assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())
            if labels[0].get_rotation() in (0, 90):  # the boxes of slanted text always overlap
                assert not any(one.overlaps(other) for one, other in pairwise(boxes))


def test_a_flat_search_is_drawn_flat_about_the_uniform_weight(tmp_path):
    trial = Trial.of(make_run(tmp_path, "fednas"))
    for row in trial.metrics:
        row.update({key: 0.125 + (row[key] - 0.125) / 100 for key in row if "/" in key})
    axes = search.alpha(trial).figure.axes[0]
    assert (axes.get_ylim(), list(axes.lines[-1].get_ydata())) == ((0, 0.25), [0.125, 0.125])


def test_confusions_are_shares_of_the_true_class_at_the_worst_sites(tmp_path):
    scores = {"confusion": [[0, 0, 3], [0, 1, 1]], "calibration": [[9, 0.9, 0.6], [1, 0.2, 0]]}
    sites = [scores | {"id": f"s{n}", "unseen": n == 0, "test_accuracy": n} for n in range(9)]
    comparison = comparison_of(tmp_path, {"results": scores | {"sites": sites}})
    *panels, _ = errors.confusion(comparison).figure.axes
    assert [each.get_title() for each in panels[1:]] == [f"Site s{n}" for n in range(1, 7)] + [
        "Unseen s0"
    ]
    assert panels[0].images[0].get_array().tolist() == [[75, 25], [None, None]]
    assert points(errors.calibration(comparison).figure.axes[0].lines[1]) == [[90, 60]]


def test_each_clients_choice_is_on_its_edge(tmp_path):
    trial = Trial.of(make_run(tmp_path, "fednas"))
    trial.results["clients"][1]["genotype"] = genotype_text.to_json(PUBLISHED["DARTS_V2"])
    normal, reduce = search.chosen_operations(trial)[1].tolist()
    assert normal == [4, 4, 4, 4, 0, 3, 4, 0, 0, 3, 0, 6, 0, 0]
    assert reduce == [1, 1, 0, 1, 3, 1, 0, 3, 0, 0, 1, 3, 0, 0]


def test_the_drawing_names_every_operation(tmp_path):
    found = {"genotype": genotype_text.to_json(PUBLISHED["DARTS_V2"])}
    texts = cells.drawing(Trial.of(make_run(tmp_path, results=found))).figure.axes[0].texts
    names = [text.get_text() for text in texts]
    counts = {"sep_conv_3x3": 5, "skip_connect": 5, "dil_conv_3x3": 1, "max_pool_3x3": 5}
    assert {name: names.count(name) for name in counts} == counts


@settings(max_examples=30)
@given(st.integers(0, 10**6))
def test_a_layout_is_the_genotypes_graph_with_room_for_everything(seed):
    edges = list(genotype_text.from_json(genotype(seed)).edges("normal"))
    layout = cell_layout.lay_out(edges)

    def sources(place):
        before = [start for start, end in layout.links if end == place]
        return [n for p in before for n in ([p.number] if p.kind == "node" else sources(p))]

    drawn = [
        (edges[start.number][0], *sources(start), end.number)
        for start, end in layout.links
        if start.kind == "operation"
    ]
    assert sorted(drawn) == sorted(edges)
    assert sorted(sources(max(layout.heights))) == list(NODES)
    assert all(end.column == start.column + 1 for start, end in layout.links)
    for (one, at), (other, other_at) in combinations(layout.heights.items(), 2):
        room = (cell_layout.ROOM[one.kind] + cell_layout.ROOM[other.kind]) / 2
        assert one.column != other.column or abs(at - other_at) >= room - 1e-9
