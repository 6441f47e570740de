from itertools import pairwise

import numpy as np
import pytest
from matplotlib.colors import to_hex

from fednas.report.comparison import compare
from fednas.report.figures import cells, charts_of, clients, curves, privacy, search, style
from fednas.report.trial import Trial
from fednas.spaces import genotype_text
from fednas.spaces.genotype import PUBLISHED
from tests.report.made_up import comparison_of, make_run, make_sites_run

DARTS = genotype_text.to_json(PUBLISHED["DARTS_V2"])


@pytest.fixture(autouse=True)
def styled():
    with style.paper_style():
        yield


def points(line):
    return np.round(line.get_xydata().astype(float), 6).tolist()


def test_curves_are_means_over_seeds_at_the_chosen_lr(tmp_path):
    runs = {"test": 0.6}, {"test": 0.8, "seed": 1}, {"test": 0.1, "val": 0.1, "lr": 1.0}
    validation, test = next(curves.draw_curves(comparison_of(tmp_path, *runs))).figure.axes
    assert points(validation.lines[0])[-1] == [5, 50]
    assert points(test.lines[0])[-1] == [5, 70]
    band = test.collections[0].get_paths()[0].vertices
    assert band[:, 1].max() == pytest.approx(70 + 10 * 2**0.5)


def test_curves_show_the_measure_that_selects_and_bytes_include_the_search(tmp_path):
    same = {"select": "balanced_accuracy", "balanced": (0.2, 0.3)}
    runs = {"baseline": "fednas", "mode__name": "transfer"} | same, {"baseline": "local"} | same
    by_round, by_bytes = curves.draw_curves(comparison_of(tmp_path, *runs))
    assert [points(axes.lines[0])[-1] for axes in by_round.figure.axes] == [[20, 20], [20, 30]]
    (transfer,) = by_bytes.figure.axes[0].lines
    assert transfer.get_xdata().tolist() == [2e6 * (5 + round) for round in range(1, 21)]
    assert points(transfer)[-1][1] == 30


def test_single_scores_and_a_frozen_alpha_get_no_figure(tmp_path):
    same = {"eval_every": 5, "clients": ["a"], "results": {"genotype": None}}
    runs = {"baseline": "fednas", "alpha_lr": 0.0} | same, same
    assert list(charts_of(comparison_of(tmp_path, *runs))) == []


def dots(axes):
    return {each.get_label(): each.get_offsets().tolist() for each in axes.collections}


def marks(axes):
    return [line.get_xdata()[0] for line in axes.lines if line.get_label() == "budget"]


def test_candidates_are_accuracy_against_each_cost_that_a_budget_limits(tmp_path):
    macs, size, latency = search.draw_candidates(Trial.of(make_sites_run(tmp_path))).figure.axes
    assert [marks(axes) for axes in (macs, size, latency)] == [[150e6], [8], [5]]
    assert dots(size)["chosen"] == dots(size)["candidate"] == [[6.1, 80], [16.2, 80]]
    assert len(dots(latency)["dropped on fewer images"]) == 200


def test_candidates_of_different_clients_do_not_share_a_panel(tmp_path):
    tried = ("a", 10, 9, 0.5), ("b", 10, 8, None), ("c", 50, 45, 0.7), ("d", 50, 40, 0.6)
    keys = "network", "budget_macs", "macs", "error"
    found = {"candidates": [dict(zip(keys, each, strict=True)) for each in tried]}
    small, large = search.draw_candidates(Trial.of(make_run(tmp_path, results=found))).figure.axes
    assert (dots(small), marks(small)) == ({"candidate": [[9, 0.5]]}, [10])
    assert (dots(large), marks(large)) == ({"candidate": [[45, 0.7], [40, 0.6]]}, [50])
    assert small.yaxis_inverted()


def test_methods_are_set_against_each_other_within_a_budget(tmp_path):
    runs = make_sites_run(tmp_path / "a"), make_sites_run(tmp_path / "b", -0.1, search__pick="x")
    assert search.draw_accuracy_by_budget(*compare(runs[:1])) is None
    phone, clinic = search.draw_accuracy_by_budget(*compare(runs)).figure.axes
    assert [points(line) for line in phone.lines[:2]] == [[[6.1, 80]], [[6.1, 70]]]
    assert (marks(phone), marks(clinic)) == ([8], [150e6])


def test_accuracy_is_drawn_against_epsilon_when_that_varies(tmp_path):
    runs = [
        {"privacy__noise": noise, "test": test, "results": {"epsilon": epsilon, "delta": 1e-5}}
        for noise, epsilon, test in ((1.0, 8.0, 0.7), (4.0, 1.0, 0.4))
    ]
    assert privacy.draw_accuracy_by_epsilon(comparison_of(tmp_path, runs[0], {"test": 0.9})) is None
    chart = privacy.draw_accuracy_by_epsilon(comparison_of(tmp_path, *runs, {"test": 0.9}))
    private, plain = chart.figure.axes[0].lines
    assert points(private) == [[1, 40], [8, 70]]
    assert list(plain.get_ydata()) == [90, 90]


@pytest.mark.parametrize(("client_count", "class_count"), [(2, 2), (1000, 200)])
def test_names_neither_collide_nor_leave_the_figure(tmp_path, client_count, class_count):
    ids = [f"a hospital with a very long name, number {at}" for at in range(client_count)]
    classes = [f"$\\not_math{{{at}$" for at in range(class_count)]
    comparison = comparison_of(tmp_path, {"clients": ids, "classes": classes})
    chart = clients.draw_partition(comparison)
    chart.save()
    axes = chart.figure.axes[0]
    assert axes.images[0].get_array().sum() == comparison.example.run.partition[2].sum()
    for labels in (axes.get_xticklabels(), axes.get_yticklabels()):
        boxes = [label.get_window_extent() for label in labels]
        assert len({label.get_text() for label in labels}) == len(labels)
        assert all(chart.figure.bbox.contains(*each) for box in boxes for each in box.corners())
        assert not any(one.overlaps(other) for one, other in pairwise(boxes))


def test_a_flat_search_is_drawn_flat_about_the_uniform_weight(tmp_path):
    trial = Trial.of(make_run(tmp_path, "fednas"))
    for row in trial.metrics:
        row.update({key: 0.125 + (row[key] - 0.125) / 100 for key in row if "/" in key})
    axes = cells.draw_alpha(trial).figure.axes[0]
    assert (axes.get_ylim(), list(axes.lines[-1].get_ydata())) == ((0, 0.25), [0.125, 0.125])


def test_confusions_are_shares_of_the_true_class(tmp_path):
    comparison = comparison_of(tmp_path, {"results": {"confusion": [[0, 0, 3], [0, 1, 1]]}})
    image = clients.draw_confusion(comparison).figure.axes[0].images[0]
    assert image.get_array().tolist() == [[75, 25], [None, None]]


def test_each_clients_choice_is_on_its_edge(tmp_path):
    trial = Trial.of(make_run(tmp_path, "fednas"))
    trial.clients["b"]["genotype"] = DARTS
    normal = cells.draw_client_choices(trial).figure.axes[0]
    row = [label.get_text() for label in normal.get_yticklabels()].index("b")
    names = {to_hex(line.get_color()): line.get_label() for line in normal.lines}
    drawn = [names.get(to_hex(colour), "")[:3] for colour in normal.images[0].get_array()[row].data]
    assert drawn == ["sep", "sep", "sep", "sep", "", "ski", "sep", "", "", "ski", "", "dil", "", ""]


def test_the_drawing_joins_each_operation_to_its_two_nodes(tmp_path):
    normal = cells.draw_cells(
        Trial.of(make_run(tmp_path, results={"genotype": DARTS}))
    ).figure.axes[0]
    drawn = [
        (text.get_text(), round(min(line.get_xdata())), round(max(line.get_xdata())))
        for text, line in zip(normal.texts, normal.lines, strict=False)
    ]
    assert sorted(drawn) == sorted(PUBLISHED["DARTS_V2"].edges("normal"))
