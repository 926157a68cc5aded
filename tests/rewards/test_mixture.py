import pytest

from rl4text import Completion, Sample, UsageError
from rl4text.rewards import Mixture, RewardPool, load_reward
from tests.rewards import unruly


def two(completion):
    return {"score": 2, "words": len(completion.split())}


def row(text="#### 7", **meta):
    return Completion(Sample("p", "7", meta=meta), text)


@pytest.fixture(params=["called", "in a pool"])
def run(request):
    return lambda mixture: mixture if request.param == "called" else RewardPool(mixture, n_workers=1)


def test_a_weighted_sum_with_each_part_by_name(run):
    (score,) = run(Mixture(["math", {"id": two, "weight": -0.25, "name": "style"}]))([row()])
    assert score.value == 0.5
    assert score.extras == {"math": 1, "math/accuracy": 1, "style": 2, "style/words": 2}


def test_when_routes_each_row(run):
    mixture = Mixture([{"id": "math", "when": {"categories": 1}}, {"id": two, "when": {"data_source": ["chat", "qa"]}}])
    rows = [row(categories="1"), row(categories=[1.0], data_source="qa"), row(data_source="chat"), row(categories=0)]
    assert [score.value for score in run(mixture)(rows)] == [1, 3, 2, None]


def test_a_part_that_returns_none_adds_nothing(run):
    assert run(Mixture([two, lambda completion: None]))([row()])[0].value == 2


def test_a_part_that_fails_fails_the_total_unless_it_has_on_failure():
    (failed,) = RewardPool(Mixture([two, unruly.single]), n_workers=0)([row("raise")])
    (excused,) = RewardPool(Mixture([two, {"id": unruly.single, "on_failure": -5}]), n_workers=0)([row("raise")])
    assert (failed.value, excused.value) == (None, -3)
    assert failed.error.startswith("single: ") and excused.error.startswith("single: ")


def test_each_part_has_its_own_timeout():
    with RewardPool(Mixture([two, {"id": unruly.single, "timeout": 0.3}]), n_workers=1, timeout=600) as pool:
        assert pool([row("spin")])[0].error == "single: timed out after 0.3 s"


def test_parts_of_one_name_stay_apart_and_the_originals_keep_theirs():
    reward = load_reward(two)
    assert list(Mixture([reward, reward])([row()])[0].extras) == ["two", "two/words", "two_2", "two_2/words"]
    assert reward.name == "two"


def test_a_route_on_a_column_that_no_sample_has_is_refused():
    with pytest.raises(UsageError, match="categorys, which no sample has"):
        Mixture([{"id": two, "when": {"categorys": 1}}]).prepare([Sample("p", meta={"categories": 1})])


def test_a_ground_truth_is_needed_only_among_the_rows_of_its_part():
    samples = [Sample("p", meta={"kind": "sum"}), Sample("q", "7", meta={"kind": "chat"})]
    Mixture([{"id": "math", "when": {"kind": "chat"}}]).prepare(samples)
    with pytest.raises(UsageError, match="math needs a ground truth"):
        Mixture([{"id": "math", "when": {"kind": "sum"}}]).prepare(samples)


def test_a_when_that_matches_no_sample_of_the_run_is_refused():
    mixture, samples = Mixture([{"id": two, "when": {"source": "gsm8k"}}]), [Sample("p", meta={"source": "hf/gsm8k"})]
    with pytest.raises(UsageError, match=r"two would never be used.*source: 'gsm8k'.*\['hf/gsm8k'\]"):
        mixture.prepare(samples)
    mixture.prepare(samples, others=[Sample("held out", meta={"source": "gsm8k"})])
