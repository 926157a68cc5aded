"""The rule rewards on answers as chat models write them. The examples are model-written."""

import logging
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rl4text import Sample, UsageError
from rl4text.rewards import load_reward
from rl4text.rewards.builtin._numbers import read_number, undecorated
from tests.rewards.scorer_helpers import said, values

MATRIX = r"\begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix}"


def value(id, text, truth=None, **args):
    return values(load_reward(id, **args), said(text, truth))[0]


@pytest.mark.parametrize(
    ("text", "truth"),
    [
        (r"\boxed{7} and \boxed{4}", "4, 7"),
        (r"So $x = \boxed{7}$ or $x = \boxed{4}$.", "4, 7"),
        ("The roots are:\n1. \\(\\boxed{7}\\)\n2. \\(\\boxed{4}\\)", "4, 7"),
        ("\\[\n\\boxed{4} \\quad \\text{and} \\quad \\boxed{7}\n\\]", r"\{4, 7\}"),
        (r"First \boxed{3}. So \boxed{7} and \boxed{4}", "4, 7"),
        (r"\boxed{7}和\boxed{4}", "4，7"),
        (r"\boxed{7 或 4}", "4, 7"),
        (r"\boxed{7, 4}", r"So $\boxed{4}$ or $\boxed{7}$."),
        (r"\boxed{2}, \boxed{-2}", r"\pm 2"),
        (r"\boxed{0.5} or \boxed{\frac{1}{2}}", "1/2"),
        (r"\boxed{4}, no wait, \boxed{7}", 7),
        (r"Tom has \boxed{4} apples and Ann has \boxed{7}", 7),
        (r"\boxed{\boxed{7}}", 7),
        (r"$\\boxed{7}$", 7),
        (r"<think>\boxed{6}?</think> It is \boxed{7}.", 7),
        (r"<think>Hm. <answer>7</answer>", 7),
        ("#### Final Answer\n\n**7**\n\nAnything else?", 7),
        ("#### Final answer:\n\\[\n7\n\\]", 7),
        ("#### 答案\n7", 7),
        ("\\boxed{7}\n#### 验证\n代入即可。", 7),
        ("\\boxed{7}\n#### ✅ Check\nFine.", 7),
        ("\\boxed{7}\n#### जाँच\nठीक है।", 7),
        ("#### 12 (3 boxes of 4)", 12),
        ("#### 12 ✅", 12),
        ("#### 12 km/h", 12),
        ("<answer>The answer is 12! Checked.</answer>", 12),
        ("<answer>The answer is 12. I checked it 2 times.</answer>", 12),
        (r"\boxed{\text{Total} = 3 \times 400 = 1,200 \text{ apples}}", 1200),
        (r"\boxed{\textbf{(C)}\ 12}", 12),
        (r"\boxed{x \approx 3.14}", 3.14),
        (r"\boxed{\frac{1}{3} \approx 0.33}", "1/3"),
        (r"\boxed{\color{red}{12}}", 12),
        (r"\boxed{0.1\overline{6}}", "1/6"),
        (r"\boxed{2 1/2}", 2.5),
        (r"\boxed{2½}", 2.5),
        (r"\boxed{2√3}", r"\sqrt{12}"),
        (r"\boxed{x² + 1}", "1+x^2"),
        (r"\boxed{2*pi}", r"2\pi"),
        (r"\boxed{(0, ∞)}", r"(0,\infty)"),
        ("#### –3", -3),
        (r"\boxed{10^{-7}}", 1e-7),
        (r"\boxed{1 < x < 2}", "(1, 2)"),
        (r"\boxed{7}. I used \boxed{} as asked.", 7),
        (r"<answer>The answer is $\sqrt{8}$.</answer>", r"2\sqrt2"),
        ("#### １２．５", 12.5),
        ("<answer>答案是：４２个。</answer>", 42),
        ("<answer>答えは42です。</answer>", 42),
        (r"\boxed{5万元}", 50_000),
        (r"\boxed{5万元}", 5),
        (r"\boxed{5千克}", 5),
        ("<answer>Ответ: 1\N{NO-BREAK SPACE}200 ₽</answer>", 1200),
        (r"\boxed{3{,}5 \text{ кг}}", 3.5),
        ("#### 0,125", "1/8"),
        ("#### 3.5", "3{,}5"),
        ("<answer>الإجابة هي \N{RIGHT-TO-LEFT MARK}٤٢٫٥</answer>", 42.5),
        ("<answer>उत्तर ४२ है।</answer>", 42),
        ("#### ₹1,50,000", "1.5 lakh"),
        (r"\boxed{\frac{١}{\sqrt{٢}}}", r"\frac{\sqrt2}{2}"),
    ],
)
def test_math_reads_a_right_answer(text, truth):
    assert value("math", text, truth) == 1


@pytest.mark.parametrize(
    ("text", "truth"),
    [
        (r"\boxed{4} or \boxed{7}", 4),
        (r"\boxed{4} or \boxed{7}", 7),
        (r"$\boxed{4}$, $\boxed{7}$", 7),
        (r"\boxed{4} или \boxed{7}", 7),
        (r"\boxed{3}, \boxed{7} and \boxed{4}", "4, 7"),
        (r"\boxed{4}, no wait, \boxed{7}", "4, 7"),
        (r"\boxed{7}", "4, 7"),
        (r"\boxed{1} and \boxed{200}", "1,200"),
        (r"<think>\boxed{7}</think> It is 8.", 7),
        (r"\boxed{7}?</think> I do not know.", 7),
        (r"<think>It may be \boxed{7}, but", 7),
        (r"<|channel|>analysis<|message|>\boxed{7}<|end|><|channel|>final<|message|>No idea.", 7),
        (r"\boxed{x = 3 \text{ or } x = 7}", 7),
        (r"\boxed{x \ne 7}", 7),
        (r"\boxed{x >= 7}", 7),
        (r"\boxed{5²}", 52),
        (r"\boxed{5²}", 5),
        (r"\boxed{5!}", 5),
        (r"\boxed{3或4}", 3),
        (r"\boxed{3小时20分}", 3),
        (r"\boxed{不是3}", 3),
        (r"\boxed{5万}", "5亿"),
        (r"\boxed{5 миллионов}", 5),
        (r"\boxed{3 أو 4}", 3),
        (r"\boxed{3,5}", 35),
        (r"\boxed{4:30}", "2:15"),
        (r"\boxed{101_3}", "101_2"),
        (r"\boxed{3的平方}", 3),
    ],
)
def test_math_gives_nothing_for_a_hedge_a_draft_or_another_number(text, truth):
    assert value("math", text, truth) == 0


@pytest.mark.parametrize(
    ("text", "truth", "other"),
    [
        (r"Result \[ 12 \]", 12, 1),
        ("Result $$ 12 $$", 12, 1),
        ("We multiply:\n$$\n3 \\times 4 = 12\n$$\nHope that helps!", 12, 4),
        (f"The product is {MATRIX}.", MATRIX, 4),
        (f"The product is\n\\[\n{MATRIX}.\n\\]", MATRIX, 4),
        (f"So the answer is ${MATRIX}$.", MATRIX, 4),
        (r"The chance is \frac{1}{2} here.", 0.5, 2),
        (r"The side is 2\sqrt{3} long.", r"\sqrt{12}", 3),
        ("The area is 12 cm^2.", 12, 2),
        ("So 12 is the value of $x$.", 12, "x"),
        ("The answer is 12. I checked it 2 times.", 12, 2),
        ("The answer is 12. Wait, it is 13.", 13, 12),
        ("The answer is 3 * 4 = 12.", 12, 3),
        ("The answer is x^2 + 1.", "1+x^2", 1),
        ("Answer: There are 3 cars. 4 more come. So 7 cars.", 7, 3),
        ("The answer is:\n\n1. Add 3 and 4.\n2. We get 7.", 7, 1),
        ("We get\n\\begin{align*} x &= 3+4 \\\\ &= 7 \\end{align*}", 7, 4),
        ("She has **18** dollars left after 3 days.", 18, 3),
        ("He lost -$5 in all.", -5, 5),
        ("It costs 1.8 billion in all.", 1_800_000_000, 1.8),
        ("The roots are $7$ and $4$.", "4, 7", "4, 8"),
        ("<think>Is it 5?</think>12", 12, 5),
        ("3乘4，所以一共有１２个苹果。", 12, 4),
        ("温度是-5度", -5, 5),
        ("Получаем 3,5 кг.", 3.5, 5),
        ("إذن لديه ١٢ تفاحة.", 12, 2),
        ("इसलिए उसके पास १२ सेब हैं।", 12, 2),
    ],
)
def test_math_finds_an_unmarked_answer_when_not_strict(text, truth, other):
    assert [value("math", text, one, strict=False) for one in (truth, other)] == [1, 0]


@pytest.mark.parametrize("text", ["**Answer**: 7", "Answer：７", "**Answer: 7**\nThanks!", "Answer:\n\n$$7$$"])
def test_a_marker_is_found_through_bold_type_and_full_width_forms(text):
    assert value("math", text, 7, marker="Answer:") == 1


@settings(derandomize=True)
@given(st.integers(0, 10**12), st.sampled_from("0０٠۰०০๐"))
def test_a_number_is_the_same_in_any_scripts_digits(number, zero):
    written = "".join(chr(ord(zero) + int(digit)) if digit.isdigit() else digit for digit in f"{number:,}")
    assert read_number(undecorated(written)).value == number


@pytest.mark.parametrize(
    "text",
    [
        "The answer is C. This option is the only one that fits.",
        "The answer is C. A tempting wrong answer is B.",
        "The answer is C. Some might say the answer is B.",
        "The answer is C. A, B and D are wrong.",
        "The answer is B. Wait, actually the answer is C.",
        "After dropping the wrong options the answer is C",
        "The correct answer is:\n\n**C) Paris**\n\nA) is in Spain.\nB) is in Italy.",
        "The best answer is therefore option (C), not B.",
        "The answer would be 'C'.",
        "**Answer**: C Paris",
        "### Final Answer\nC",
        "A is wrong. C is correct.",
        "The answer is C. If it were night, the answer would be B.",
        "The answer is C. Option B is correct only for gases.",
        "The answer is B. No wait, it's C.",
        "The answer is C, and A is wrong.",
        "The correct answer is Paris (C).",
        r"We get $\boxed{12}$, so the answer is C",
        "Option C is the right one.",
        "Option C",
        "Ans: C",
        "Answer C",
        "It's C, Paris.",
        "The capital is Paris, which is option C.",
        "Rome is in Italy. The capital is Paris (C).",
        "I'd go with C!",
        "Paris is the capital.\n\n**C**",
        '{"answer": "C"}',
        "Answer: [C]",
        r"The answer is $\boxed{\textbf{(C)}\ 12}$",
        "<think>The answer is B.</think>\nC",
        "答案是Ｃ，因为巴黎是首都。",
        "A项错误，故选C。",
        "正确答案为：【C】",
        "正解は「C」です。",
        "정답은 C입니다.",
        "Правильный ответ — C.",
        "Ответ: \N{CYRILLIC CAPITAL LETTER ES}",
        "الإجابة الصحيحة هي C.",
        "सही उत्तर C है।",
    ],
)
def test_multiple_choice_finds_the_writers_own_pick(text):
    assert [value("multiple_choice", text, truth) for truth in "ABCD"] == [0, 0, 1, 0]


@pytest.mark.parametrize(
    "text",
    [
        r"\boxed{A} or \boxed{C}",
        "The answer is A or C.",
        "The answer is A, B or C",
        "The answer is C. Or maybe A.",
        "The answer is A) Rome or C) Paris",
        "Either A or C is correct.",
        "The answer is not C.",
        "I do not think the answer is C.",
        "C is wrong.",
        "The answer is C++",
        "The answer is C & D",
        "The answer is C, but it could be D.",
        "C, or possibly D",
        "C; D",
        "A\nB\nC\nD",
        r"\boxed{C} \boxed{D}",
        "We can rule out option C.",
        "It is Rome (A) or Paris (C).",
        "Answer: A cat",
        "A. Rome\nB. Oslo\nC. Paris",
        "<think>The answer is C.",
        "答案是A、C",
        "答案是A或C",
        "错误的答案是C",
        "В Париже.",
    ],
)
def test_multiple_choice_gives_nothing_without_one_pick(text):
    assert [value("multiple_choice", text, truth) for truth in "ABCD"] == [0, 0, 0, 0]


@pytest.mark.parametrize(
    ("choices", "text"), [("АБВГ", "Ответ: В"), ("アイウエ", "正解はウです。"), ("أبجد", "الإجابة: ج")]
)
def test_the_choices_may_be_letters_of_any_script(choices, text):
    assert [value("multiple_choice", text, truth, choices=choices) for truth in (choices[2], 2.0, 1)] == [1, 1, 0]


@pytest.mark.parametrize("truths", [[1, 2], [1, 2, 3, 4], ["A", "C", "2"]])
def test_indices_that_may_count_from_1_are_refused_until_that_is_settled(truths):
    samples = [Sample("Q", truth) for truth in truths]
    with pytest.raises(UsageError, match=r"no sample has 0.*first_index.*ABCDE12345"):
        load_reward("multiple_choice").prepare(samples)
    load_reward("multiple_choice").prepare([*samples, Sample("Q", 0)])
    for first_index, letter in (0, "C"), (1, "B"):
        reward = load_reward("multiple_choice", first_index=first_index)
        reward.prepare(samples)
        assert values(reward, said(letter, 2), said("A", 2)) == [1, 0]


@pytest.mark.parametrize("choices", ["ABCDE12345", 1234])
def test_options_may_be_labelled_with_digits(choices):
    reward = load_reward("multiple_choice", choices=choices)
    reward.prepare([Sample("Q", 1), Sample("Q", "2")])
    texts = ["2", "The answer is (2).", r"\boxed{2}", "2) Paris", "3", "2.5", "21", "2 or 3"]
    assert values(reward, *(said(text, 2) for text in texts)) == [1, 1, 1, 1, 0, 0, 0, 0]


QUESTIONS = [
    "Which?\nA. Rome\nB. 12\nC. Paris\nD. B cells\nGive a letter.",
    "Which? (A) Rome (B) $12$ (C) Paris (D) B cells",
]


@pytest.mark.parametrize("question", QUESTIONS)
@pytest.mark.parametrize(
    ("text", "choice"),
    [
        ("Paris", "C"),
        ("The answer is **paris**.", "C"),
        (r"\boxed{12}", "B"),
        ("The answer is B cells.", "D"),
        ("The answer is B.", "B"),
        ("C) Paris", "C"),
        ("C) Rome", ""),
        ("Paris or Rome", ""),
        ("The answer is not Paris.", ""),
    ],
)
def test_an_option_may_be_picked_by_its_text(question, text, choice):
    paid = values(load_reward("multiple_choice"), *(said(text, truth, question) for truth in "ABCD"))
    assert paid == [truth == choice for truth in "ABCD"]


@pytest.mark.parametrize("question", QUESTIONS)
def test_copying_the_options_picks_none(question):
    assert values(load_reward("multiple_choice"), *(said(question, truth, question) for truth in "ABCD")) == [0] * 4


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*"ABCD()\n", ". ", ", ", " or ", "The answer is ", r"\boxed{", "}", "Paris", "12"])))
def test_no_reply_is_paid_for_two_options(pieces):
    assert sum(values(load_reward("multiple_choice"), *(said("".join(pieces), t, QUESTIONS[0]) for t in "ABCD"))) <= 1


@pytest.mark.parametrize(
    ("text", "truth", "args", "expected"),
    [
        ("<think>Bergen? <answer>Bergen</answer></think>\n\nOslo", "Oslo", {}, 1),
        ("**Oslo**", "Oslo", {}, 1),
        (r"\boxed{\text{Oslo}}", "Oslo", {}, 1),
        ("**City: Oslo**", "Oslo", {"marker": "City:"}, 1),
        (r"\boxed{Bergen} or \boxed{Oslo}", "Oslo", {}, 0),
        ("ＮＨＫ ｶﾀｶﾅ", "NHKカタカナ", {}, 1),
        ("東京 都。", "東京都", {"ignore_punctuation": True}, 1),
        ("МОСКВА", "Москва", {"ignore_case": True}, 1),
        ("दिल", "दाल", {"ignore_punctuation": True}, 0),
        ("x²", "x2", {}, 0),
        ("-5", "5", {"ignore_punctuation": True}, 0),
        ("3.5", "35", {"ignore_punctuation": True}, 0),
        ("1,000.", "1000", {"ignore_punctuation": True}, 1),
        ("", "?", {"ignore_punctuation": True}, 0),
        ("7", 7.0, {}, 1),
        ("true", True, {}, 1),
        ("nan", math.nan, {}, None),
        ("Oslo", np.array(["Christiania", "Oslo"]), {}, 1),
        ("Blue.", [{"role": "assistant", "content": "Blue."}], {}, 1),
    ],
)
def test_exact_match_ignores_how_an_answer_looks(text, truth, args, expected):
    assert value("exact_match", text, truth, **args) == expected


@pytest.mark.parametrize("id", ["exact_match", "math", "multiple_choice", "bleu", "rouge", "cider", "bert_score"])
def test_a_ground_truth_that_is_no_text_is_refused_with_the_key_that_would_do(id):
    truth = {"target": ["Oslo", "Christiania"], "spans": [{"start": 1}]}
    samples = [Sample("Q", "A"), Sample("Q", truth, meta={"reward_model": {"ground_truth": truth}})]
    with pytest.raises(UsageError, match=r"data\.ground_truth to reward_model\.ground_truth\.target, or write"):
        load_reward(id).prepare(samples)


@pytest.mark.parametrize("truth", [{"target": "Oslo"}, [{"text": "Oslo"}], [["Oslo"]], b"Oslo"])
def test_a_ground_truth_that_is_no_text_fails_aloud_without_prepare_too(truth):
    with pytest.raises(UsageError, match="needs text, a number or a list"):
        value("exact_match", str(truth), truth)


def test_ground_truths_that_are_all_empty_are_refused():
    with pytest.raises(UsageError, match="every sample's is empty"):
        load_reward("math").prepare([Sample("Q", truth) for truth in ("", [], None, math.nan)])


def test_math_refuses_proofs_and_warns_of_a_few(caplog):
    proof = Sample("Q", "Suppose that the claim is false, and take the least counterexample to it.")
    with pytest.raises(UsageError, match="prose"):
        load_reward("math").prepare([proof])
    with caplog.at_level(logging.WARNING):
        load_reward("math").prepare([proof, Sample("Q", 1), Sample("Q", "Monday")])
    assert "1 of the 3" in caplog.text


@pytest.mark.parametrize(
    ("text", "count"), [("你好，世界。", 4), ("我用 Python 写", 4), ("「ねこ」だ", 3), ("नमस्ते दुनिया", 2), ("น้ำดี", 3)]
)
def test_a_character_is_a_word_where_a_script_has_no_spaces(text, count):
    assert value("length", text) == count


def test_repetition_is_seen_without_spaces():
    assert value("repetition", "好的好的好", n=2) == value("repetition", "a b a b a", n=2) == -0.5


@pytest.mark.parametrize(
    "text",
    [
        "### Step 1\nAdd.\n### Step 2\nCheck.",
        "**Step 1.** Add.\n**Step 2 - Check**, as in step 1 above.",
        "**1.** Add.\n### 2. Check",
        "第一步：相加。第二步：检查。",
        "首先，相加。然后检查。",
        "１．足す\n２．確かめる",
        "1、相加\n2、检查",
        "Шаг 1. Сложим.\nШаг 2. Проверим.",
        "الخطوة ١: نجمع.\nالخطوة ٢: نتحقق.",
        "चरण १: जोड़ें।\nचरण २: जाँचें।",
    ],
)
def test_steps_are_counted_in_markdown_and_in_other_scripts(text):
    assert value("reasoning_steps", text) == 2 / 3


@pytest.mark.parametrize(
    "text", ["7 + 5 is 12.", "The answer is 5 plus 7, so 12.", "There are **3** bags, so 12 apples."]
)
def test_a_short_sentence_of_working_answers_with_its_last_number(text):
    assert [value("math", text, truth, strict=False) for truth in (12, 3, 5)] == [1, 0, 0]


def test_a_sentence_that_ends_in_its_number_is_a_ground_truth():
    sample = Sample("Q", "The value that we are looking for here is clearly equal to 18.")
    load_reward("math").prepare([sample])
    assert value("math", r"\boxed{18}", sample.ground_truth) == 1


@pytest.mark.parametrize(
    ("text", "expected"),
    [("B) False", 1), ("(B) least squares", 1), ("B) 不变", 1), ("(B) is false", 0), ("B错误", 0), ("B不对", 0)],
)
def test_an_options_own_text_is_no_verdict_on_it(text, expected):
    assert value("multiple_choice", text, "B") == expected


@pytest.mark.parametrize("text", [r"I need no <think> tags. \boxed{7}", r"No `<think>` here. \boxed{7}"])
def test_speaking_of_the_tag_opens_no_reasoning(text):
    assert value("math", text, 7) == 1


@pytest.mark.parametrize("id", ["exact_match", "math", "multiple_choice", "bleu", "rouge", "cider", "bert_score"])
@pytest.mark.parametrize(
    "cell",
    [
        "['Oslo', 'Christiania']",
        '["Oslo"]',
        "['Oslo'\n \"St. John's\"]",
        "('Oslo', 'Christiania')",
        "{'text': array(['Oslo'], dtype=object), 'answer_start': array([4], dtype=int32)}",
    ],
)
def test_a_list_that_a_table_saved_as_text_is_refused(id, cell):
    with pytest.raises(UsageError, match=r"sample 7 .*saved as text.*JSON Lines.*data\.map"):
        load_reward(id).prepare([Sample("Q", "A"), Sample("Q", cell, id=7)])


@pytest.mark.parametrize("truth", ["[1, 2]", '{"city": "Oslo"}', "[citation needed]", ["['Oslo', 'Bergen']"]])
def test_other_brackets_are_part_of_the_answer(truth):
    assert value("exact_match", Sample("Q", truth).references[0], truth) == 1


@pytest.mark.parametrize("id", ["exact_match", "multiple_choice"])
def test_a_blank_reference_pays_no_blank_completion(id):
    assert [value(id, "", truth) for truth in ("", ["A", " "])] == [None, 0]
