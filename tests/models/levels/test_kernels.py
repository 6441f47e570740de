"""The kernels' threads."""

import numpy as np

from fednas.models.levels.fused import threads


def count_visits(part, parts, visits):
    for unit in threads.share(part, parts, len(visits)):
        visits[unit] += 1


def test_every_unit_is_done_once_however_many_helpers_come():
    kernel, visits = threads.Threaded(count_visits), np.zeros(100_003, np.int64)
    for call in range(300):
        kernel(visits, threads=1 + call % 4)
        assert visits.min() == visits.max() == call + 1


def test_helpers_go_back_to_sleep():
    threads._recruit(2)
    assert [helper.result(timeout=120) for helper in threads._helpers[:2]] == [None, None]
