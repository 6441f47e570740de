import pytest

from fednas.errors import FedNASError
from fednas.spaces.budget import Cost, as_written, budgets_of

IDS = "phone", "clinic", "lab"


@pytest.mark.parametrize(
    ("written", "limits"),
    [
        (0.35, {"macs": 350}),
        ("1", {"macs": 1000}),
        ("1e-9", {"macs": 1}),
        ("50MMAC", {"macs": 50_000_000}),
        (" 0.5 mmac ", {"macs": 500_000}),
        ("20ms", {"latency_ms": 20}),
        ("1.5e1MB", {"megabytes": 15}),
        (["20ms", "5MB", "10ms"], {"latency_ms": 10, "megabytes": 5}),
        ([0.5, "0.0001MMAC"], {"macs": 100}),
        ([], {}),
    ],
)
def test_amounts_are_read_and_come_back_from_the_stored_settings(written, limits):
    assert Cost.parse(written, whole_macs=1000).known() == limits
    assert Cost.parse(as_written(written), whole_macs=1000).known() == limits


@pytest.mark.parametrize(
    "written",
    [0, -0.5, 1.5, 50, True, None, "", ".", "1.2.3MB", "0ms", "5GB", "ms", "nan", "1e999MMAC", {}],
)
def test_what_is_no_amount_is_refused(written):
    with pytest.raises(ValueError, match=r"no amount|out of range|could not convert"):
        as_written(written)


def test_a_budget_limits_only_the_measures_that_it_has():
    budget = Cost(macs=1000, megabytes=2.5)
    assert list(budget.excess(Cost(macs=1000, megabytes=2.6, latency_ms=99))) == ["megabytes"]
    assert list(budget.excess(Cost(parameters=10**9))) == []
    assert (str(budget), str(Cost())) == ("1,000 multiply-accumulates, 2.5 MB", "no limit")


@pytest.mark.parametrize(
    ("written", "limits"),
    [
        (None, [{}] * 3),
        ((1.0, 0.5), [{"macs": 10}, {"macs": 5}, {"macs": 10}]),
        (("20ms", "5MB"), [{"megabytes": 5, "latency_ms": 20}] * 3),
        (("20ms", "9ms"), [{"latency_ms": 20}, {"latency_ms": 9}, {"latency_ms": 20}]),
        ((("20ms",), ("5MB",)), [{"latency_ms": 20}, {"megabytes": 5}, {"latency_ms": 20}]),
        ({"clinic": 0.5, "lab": ("1ms", 1.0)}, [{}, {"macs": 5}, {"macs": 10, "latency_ms": 1}]),
    ],
)
def test_budgets_go_to_clients_in_turn_or_by_name(written, limits):
    assert [each.known() for each in budgets_of(written, IDS, whole_macs=10)] == limits


@pytest.mark.parametrize(
    ("written", "message"),
    [({"Phone": 1.0}, "names 'Phone'.*Choose from 'phone'"), ((1.0,) * 4, "4 budgets for 3")],
)
def test_a_budget_without_a_client_is_refused(written, message):
    with pytest.raises(FedNASError, match=message):
        budgets_of(written, IDS, whole_macs=10)
