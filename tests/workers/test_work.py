import pytest

from rl4text.workers.jobs import Died, Failure, Interrupted, MethodCall, Service
from rl4text.workers.work import Job, Work, after_death

SUSPECTED = Interrupted("crashed", is_suspect=True)


@pytest.mark.parametrize(
    ("uses_threads", "n_calls", "expected"),
    [
        (False, 2, [Failure("crashed"), Interrupted("crashed")]),
        (True, 2, [SUSPECTED, SUSPECTED]),
        (True, 1, [Failure("crashed")]),
    ],
)
def test_the_main_threads_holder_is_blamed_for_a_crash_unless_another_calls_thread_may_have_caused_it(
    uses_threads, n_calls, expected
):
    call = MethodCall("run", on="loop", is_repeatable=False, uses_threads=uses_threads)
    works = [Work(Service(int, "The agent"), call, [None], 60, None) for _ in range(n_calls)]
    jobs = {order: Job(work, [0]) for order, work in enumerate(works)}
    assert not list(after_death(jobs, Died("crashed", [(0, 0)])))
    assert [work.results[0] for work in works] == expected
