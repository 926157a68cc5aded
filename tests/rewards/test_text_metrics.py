import importlib
import math
import pickle
from types import SimpleNamespace

import pytest
import sacrebleu
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from rouge_score.rouge_scorer import RougeScorer

from rl4text.errors import UsageError
from rl4text.rewards import load_reward
from rl4text.types import Sample
from tests.rewards.scorer_helpers import heavy_imports, said, values

WITH_REFERENCES = ["bleu", "chrf", "ter", "rouge", "meteor", "cider"]
SAMPLES = [Sample("", "the cat sat on the mat"), Sample("", "a dog ran off")]
SOFA_AND_COUCH = said("we bought a sofa", "we bought a couch")
ALL_FOUR_WORDS_IN_ONE_CHUNK = 1 - 0.5 * (1 / 4) ** 3


def missing_corpus():
    raise LookupError


@pytest.fixture
def wordnet(monkeypatch):
    """A WordNet in which only "sofa" has a synonym."""
    seats = SimpleNamespace(lemmas=lambda: [SimpleNamespace(name=lambda: "couch")])
    stand_in = SimpleNamespace(ensure_loaded=lambda: None, synsets=lambda word: [seats] if word == "sofa" else [])
    monkeypatch.setitem(vars(importlib.import_module("nltk.corpus")), "wordnet", stand_in)
    return stand_in


@pytest.fixture(params=WITH_REFERENCES)
def metric(request, wordnet):
    reward = load_reward(request.param)
    reward.prepare(SAMPLES)
    return reward


@pytest.fixture(scope="module")
def e2e(shared_data):
    """Ten system outputs, with 6 to 39 references each."""
    outputs = (shared_data / "e2e" / "baseline-output.txt").read_text().splitlines()
    blocks = (shared_data / "e2e" / "devel-conc.txt").read_text().strip().split("\n\n")
    return [said(output, block.splitlines()) for output, block in zip(outputs, blocks, strict=True)]


def test_bleu_gives_the_e2e_baseline_its_figure(e2e):
    assert load_reward("bleu", lowercase=True).corpus([*e2e, said("has no reference")]) == approx(72.03, abs=0.005)


@pytest.mark.parametrize(("id", "peer"), [("bleu", sacrebleu.sentence_bleu), ("chrf", sacrebleu.sentence_chrf)])
def test_a_completion_scores_sacrebleus_figure_over_100(e2e, id, peer):
    batch = [*e2e, said("Two words", "Two words")]
    assert values(load_reward(id), *batch) == approx([peer(c.text, c.sample.references).score / 100 for c in batch])


def test_chrf_of_a_corpus_equals_sacrebleus():
    batch = [said("the cat sat", ["a cat sat", "the cat lay"]), said("dogs bark", "a dog barks")]
    streams = [["a cat sat", "a dog barks"], ["the cat lay", None]]
    expected = sacrebleu.corpus_chrf(["the cat sat", "dogs bark"], streams, word_order=2).score
    assert load_reward("chrf", word_order=2).corpus(batch) == approx(expected)


def test_ter_is_turned_round_as_a_reward_and_not_for_a_corpus():
    batch = [said("a b c x", "a b c d"), said("e f g h i j", "e f g h i j"), said("x y z", "k")]
    assert values(load_reward("ter"), *batch) == approx([1 - 1 / 4, 1, 1 - 3 / 1])
    assert load_reward("ter").corpus(batch) == approx(100 * 4 / 11)


@pytest.mark.parametrize(
    ("arguments", "precision", "recall"),
    [({}, 3 / 4, 3 / 6), ({"rouge_type": "rouge2"}, 1 / 3, 1 / 5), ({"use_stemmer": True}, 1, 4 / 6)],
)
def test_rouge_is_the_f_measure_against_the_best_reference(arguments, precision, recall):
    [score] = load_reward("rouge", **arguments)([said("The cats sat on", ["dogs bark", "the cat sat on the mat"])])
    assert score.value == approx(2 * precision * recall / (precision + recall))
    assert score.extras == approx({"precision": precision, "recall": recall})


def test_meteor_matches_stems_and_synonyms(wordnet):
    stems = said("The cats sat down", ["no match", "the cat sat down"])
    assert values(load_reward("meteor"), stems, SOFA_AND_COUCH) == approx([ALL_FOUR_WORDS_IN_ONE_CHUNK] * 2)


def test_meteor_finds_synonyms_in_the_real_wordnet():
    try:
        meteor = load_reward("meteor")
    except UsageError as error:
        pytest.skip(str(error))
    assert values(meteor, SOFA_AND_COUCH) == approx([ALL_FOUR_WORDS_IN_ONE_CHUNK])


def test_meteor_without_wordnet_gives_the_install_command(wordnet):
    wordnet.ensure_loaded = missing_corpus
    with pytest.raises(UsageError, match=r"python -m nltk\.downloader wordnet"):
        load_reward("meteor")


def test_cider_equals_pycocoevalcap_even_on_one_sentence_at_a_time(e2e):
    expected = [2.201494, 1.655177, 2.911942, 4.676571, 0.213069, 1.832638, 1.501392, 1.894039, 2.691491, 3.386293]
    cider = load_reward("cider")
    cider.prepare([completion.sample for completion in e2e])
    assert [values(cider, completion)[0] for completion in e2e] == approx(expected, abs=1e-6)


def test_cider_refuses_to_score_without_a_data_set():
    with pytest.raises(UsageError, match="prepare"):
        values(load_reward("cider"), said("a cat", "a cat"))
    with pytest.raises(UsageError, match="at least 2"):
        load_reward("cider").prepare(SAMPLES[:1])


def test_diversity_is_the_share_of_distinct_ngrams():
    batch = [said("Good film, good film."), said("good film indeed"), said("good"), said(" ")]
    assert values(load_reward("diversity"), *batch) == approx([2 / 3, 1, 0, 0])
    assert load_reward("diversity").corpus(batch) == approx(3 / 5)
    assert load_reward("diversity", n=1).corpus(batch) == approx(3 / 8)


def test_the_reference_itself_beats_a_near_miss_which_beats_nothing(metric):
    texts = ["the cat sat on the mat", "the cat sat on it", "", " \n"]
    exact, near, empty, blank = values(metric, *(said(text, texts[0]) for text in texts))
    assert exact > near > empty == blank == 0


def test_reasoning_is_not_compared(metric):
    thought, plain = (said(text, "the cat sat on the mat") for text in ("<think>a dog</think> the cat", "the cat"))
    assert values(metric, thought) == values(metric, plain)
    assert metric.corpus([thought]) == metric.corpus([plain])


ASCII = st.lists(st.sampled_from(["The", "cats", "running", "it's", "a_b", "3.5", "-", " ", " ", "\n"])).map("".join)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(ASCII, ASCII, st.sampled_from(["rouge2", "rougeL", "rougeLsum"]), st.booleans())
def test_rouge_equals_rouge_score_on_ascii(text, reference, kind, stem):
    expected = RougeScorer([kind], use_stemmer=stem).score(reference, text)[kind].fmeasure
    assert values(load_reward("rouge", rouge_type=kind, use_stemmer=stem), said(text, reference)) == [expected]


@pytest.mark.parametrize("id", ["rouge", "meteor", "cider", "diversity"])
@pytest.mark.parametrize(
    "alphabet",
    [
        "猫坐在垫上",
        "あいうえお",
        ["кот ", "сидит ", "на ", "ковре ", "там "],
        ["قط ", "يجلس ", "على ", "بساط ", "هناك "],
        ["दिल ", "दाल ", "दिली ", "दोल ", "किताब "],
        ["Ａ ", "Ｂ ", "Ｃ ", "Ｄ ", "Ｅ "],
    ],
)
def test_the_same_words_score_the_same_in_any_script(id, alphabet, wordnet):
    def score(words):
        text, reference, other = ("".join(words[int(i)] for i in order) for order in ("010124", "0123", "4"))
        reward = load_reward(id)
        reward.prepare([Sample("", reference), Sample("", other)])
        return values(reward, said(text, reference))[0]

    assert score(alphabet) == approx(score(["a ", "b ", "c ", "d ", "e "]))


@pytest.mark.parametrize(
    ("id", "remedy", "reference"),
    [
        ("bleu", {"tokenize": "zh"}, "猫坐在垫子上。"),
        ("bleu", {"tokenize": "char"}, "ねこがすわっています。"),
        ("ter", {"normalized": True, "asian_support": True}, "猫坐在垫子上。"),
    ],
)
def test_a_tokenizer_that_finds_no_words_is_refused(id, remedy, reference):
    with pytest.raises(UsageError, match=next(iter(remedy))):
        load_reward(id).prepare([Sample("", reference)])
    load_reward(id).prepare([Sample("", "猫 坐 在 垫子 上 。")])
    reward = load_reward(id, **remedy)
    reward.prepare([Sample("", reference)])
    assert 0.5 < values(reward, said(reference[1:], reference))[0] < 1


def test_a_blank_reference_gives_a_finite_score(metric):
    assert all(map(math.isfinite, values(metric, said("", ""), said("a cat", " "))))


def test_a_row_with_no_reference_is_not_scored(metric):
    assert values(metric, said("a cat"), said("a cat", [])) == [None, None]
    assert metric.corpus([said("a cat")]) is None


def test_a_data_set_with_no_reference_is_refused(metric):
    with pytest.raises(UsageError, match="needs a ground truth"):
        metric.prepare([Sample("a prompt")])


def test_a_used_metric_pickles_and_scores_the_same(metric):
    completion = said("the cat sat", "the cat sat on the mat")
    before = values(metric, completion)
    assert values(pickle.loads(pickle.dumps(metric)), completion) == before


@pytest.mark.parametrize(
    ("id", "wrong"),
    [
        ("bleu", {"tokenize": "words"}),
        ("chrf", {"word_order": -1}),
        ("ter", {"lower": True}),
        ("rouge", {"rouge_type": "L"}),
        ("meteor", {"alpha": 2}),
        ("cider", {"sigma": 0}),
        ("diversity", {"n": True}),
    ],
)
def test_a_bad_argument_is_named(id, wrong):
    with pytest.raises(UsageError, match=rf"\b{next(iter(wrong))}\b"):
        load_reward(id, **wrong)


def test_building_the_metrics_loads_no_model_library():
    ids = ["bleu", "chrf", "ter", "rouge", "cider", "diversity", "bert_score", "perplexity"]
    assert heavy_imports(f"from rl4text.rewards import load_reward; list(map(load_reward, {ids}))") == []
