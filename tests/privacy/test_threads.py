"""Sharing the cores out changes the speed, and neither a result nor the bound."""

import time

import pytest
import torch

from sottovoce.privacy.threads import thread_pool

pytestmark = pytest.mark.usefixtures("four_threads")


def test_results_keep_their_order_and_few_jobs_are_taken_ahead():
    taken = []

    def work(job):
        time.sleep(0.01 * (job % 3))
        return job

    with thread_pool(2) as spread:
        results = spread(work, (taken.append(job) or job for job in range(20)))
        assert next(results) == 0 and len(taken) == 5
        assert list(results) == list(range(1, 20))


@pytest.mark.parametrize("jobs", [1, 5])
def test_a_jobs_share_of_the_threads_does_not_depend_on_the_other_jobs(jobs):
    with thread_pool(2) as spread:
        assert list(spread(lambda _: torch.get_num_threads(), range(jobs))) == [2] * jobs


def test_a_jobs_error_reaches_the_caller_who_gets_the_threads_back():
    with pytest.raises(ZeroDivisionError), thread_pool(2) as spread:
        list(spread(lambda job: 1 / job, range(-3, 9)))
    assert torch.get_num_threads() == 4
