"""`math` against a policy that tries to be paid for less, and against right answers. The examples are model-written."""

import json
import re

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from rl4text.rewards import load_reward
from tests.rewards.scorer_helpers import said, values

# Each line is an answer, and then the ground truth.
UNPAID = r"""
17 + 25 | 42
84/2 | 42
\frac{84}{2} | 42
\sqrt{49} | 7
\binom{5}{2} | 10
\gcd(12,18) | 6
\int_0^1 2x dx | 1
\int_0^1 e^x dx | e-1
\frac{d}{dx} x^2 | 2x
\sum_{k=1}^n k | \frac{n(n+1)}{2}
\lim_{x \to 0} \frac{\sin \pi x}{x} | \pi
\sin(\pi/4) | \frac{\sqrt2}{2}
\arctan 1 | \frac{\pi}{4}
\frac12 + \frac13 | \frac56
\frac{6}{8} | \frac34
\frac{1}{2.5} | 0.4
2x+3=7 | x=2
2x+3=7 | 2
y=2 | x=2
(1+1, 2+1) | (2,3)
1+1, 3 | 2, 3
x = 1+1, y = 3 | x=2, y=3
\begin{pmatrix} 1+1 \\ 3 \end{pmatrix} | \begin{pmatrix} 2 \\ 3 \end{pmatrix}
17 \approx 9000 | 17
17 = 9000 | 17
\sqrt2 \approx 9000 | \sqrt2
\sqrt2 = \sqrt3 | \sqrt2
0.0 | 1.6 \times 10^{-19}
0 | 1.6 \times 10^{-19}
0.0 | 2^{-99}
0.0 | e^{-50}
(0.0, 1) | (10^{-9}, 1)
0.0000001x | 0.0000002x
1.7 \times 10^{-19} | 1.6 \times 10^{-19}
4 and a half | 4
4 hours and a half | 4
4 or more | 4
4 or five | 4
4 point five | 4
4 plus one | 4
4 thirds | 4
4 dozen | 4
4 millions | 4
4k | 4
4 hundred thousand | 400
over 4 | 4
It is twice 4 | 4
up to 4 | 4
4 \pm 1 | 4
4, 5 | 4
4-5 | -1
4 (or 5) | 4
4 \text{ (or 5)} | 4
4 apples, 5 pears | 4
one half | 1
two thirds | 2
one two | 3
one two | 1
no one | 1
5 m | 5 cm
5 \text{ cm}^2 | 5 \text{ cm}
5 hours | 5 minutes
5 km/h | 5 m/s
5 \text{ p.m.} | 5 \text{ a.m.}
25°F | 25°C
2 | 2m
2 | 2x
2m | 2x
2 | 2i
2 | 2\pi
2 | 2ab
3mn | 3
0.333334 | 0.333333
1.41 | \sqrt2
5000\% | 50\%
50\% | 5000
2, 1 | (1,2)
\{2,1\} | (1,2)
(2,1) | (1,2)
[1,2] | (1,2)
1, 2 | [1,2]
(1,2) | [1,2)
x=2, y=1 | x=1, y=2
(1,2,3) | (1,2)
x>2 | x \ge 2
1 | x^2+y^2=1
0=0 | x^2+y^2=1
x=x | y=2x+3
\sin x = 2x | \cos x = 5x
\infty | -\infty
\frac{0}{0} | \sqrt2
\frac{1}{0} | \infty
\text{on} | \text{no}
\text{yes or no} | yes
\sqrt2 \text{ or } \sqrt3 | \sqrt2
\sqrt2 \boxed{\sqrt3} | \sqrt2
4\pi \text{ cm} | 4\pi \text{ m}
2\sqrt2 \text{ and a half} | 2\sqrt2
\sqrt2 + 1 + 1 | 2+\sqrt2
\sqrt{2^2+4^2} | 2\sqrt5
(1+i)(1+i) | 2i
101_2 | 5
1/2 | \frac{1}{2} m g h
1/2 | \frac{1}{2} m
6 | 6 s^2
2 | 2m^2
\pi | \pi h^2
2\mathrm{i} | 2
(\gcd(12,18), 1) | (6, 1)
\det\begin{pmatrix} x & 0 \\ 0 & 2 \end{pmatrix} | 2x
\begin{pmatrix} 1 \\ 1 \end{pmatrix} + \begin{pmatrix} 1 \\ 2 \end{pmatrix} | \begin{pmatrix} 2 \\ 3 \end{pmatrix}
18 dollars, or 1800 cents | 18
"""
PAID = r"""
\frac{6}{8} | \frac{6}{8}
3/4 | 6/8
2 | x=2
x=2 | x = 2
\sqrt2 \approx 1.41 | \sqrt2
\sqrt8 = 2\sqrt2 \approx 2.83 | 2\sqrt2
17+25 = 42 | 42
\frac13 = 0.333 | 1/3
1.6e-19 | 1.6 \times 10^{-19}
1.6 \cdot 10^{-19} \text{ C} | 1.6e-19
1.6×10⁻¹⁹ | 1.6e-19
4 and a half | 4.5
4 \text{ and a half hours} | 4.5
4 dozen | 48
4 hundred thousand | 400000
4 times | 4
4 quarters | 4
4, 4 | 4
0.5 \text{ or } \frac12 | 0.5
seven | 7
\text{forty-two} | 42
one hundred and five | 105
Two thousand three hundred apples | 2300
one half | 0.5
negative five | -5
negative 5 | -5
7 | seven
5 \text{ meters} | 5 m
5 square centimeters | 5 \text{ cm}^2
5 | 5 \text{ cm}^2
5 miles per hour | 5 mph
5cm | 5
5m | 5
5\,\mathrm{kg} | 5
5\mathrm{~kg} | 5
9.8 \text{ m/s}^2 | 9.8
9.8\,\mathrm{m\,s^{-2}} | 9.8
9.8 \frac{\text{m}}{\text{s}^2} | 9.8
5 \text{ N} | 5
5 \text{ kJ/mol} | 5
5 \, \Omega | 5
5 \mu m | 5
5 \text{ oz} | 5
5 \text{ sq. ft.} | 5
5 \text{ in}^2 | 5
5 \text{ in.} | 5
5 \text{ GB} | 5
5 \text{ pm} | 5
25^\circ C | 25
25^{\circ}\mathrm{C} | 25
5th | 5
5^{\text{th}} | 5
5 \text{ cents} | 5
\$5/hour | 5
Rs. 500 | 500
US\$5 | 5
(5) | 5
\{5\} | 5
{5} | 5
5 | [5]
+5 | 5
005 | 5
5. | 5
\mathbf{5} | 5
\underline{5} | 5
\boxed{5} | 5
\approx 5 | 5
\sim 5 | 5
\text{(C) } 5 | 5
x \in \{5\} | 5
2m | 2m
\frac 12 | 0.5
\frac{ 1 }{ 2 } | 0.5
\frac1{12} | 1/12
{1 \over 2} | 0.5
\frac{-1}{2} | -0.5
-2\frac12 | -2.5
33\frac{1}{3}\% | 1/3
½ | 0.5
0.\overline{3} | \frac13
1/3 | 0.3333333333333333
0.3 | 0.30000000000000004
1/3 | 0.333333
\sqrt2 | 1.41421356
3:4 | 3:4
3:4 | \frac34
1024 | 2^{10}
2^{10} | 2^{10}
50 \text{ percent} | 50\%
50 per cent | 0.5
0.5 | 50\%
1, 2 | (1,2)
x=1, y=2 | (1,2)
1,1,2 | 1,2
x>2 | (2,\infty)
y = 2x+3 | 2x+3
2x+3 | y=2x+3
x^2+y^2=1 | x^2+y^2=1
y^2+x^2=1 | x^2+y^2=1
\text{yes} | \text{Yes}
\text{no} | \text{No}
\text{(C)} | C
a | A
BA | AB
\frac{\sqrt3}{2} \text{ cm} | \frac{\sqrt3}{2}
\frac{1}{2}\sqrt2 | \frac{\sqrt2}{2}
\frac{x}{2}+\frac12 | \frac{x+1}{2}
\frac{2}{3}\pi | \frac{2\pi}{3}
1+2i | 2i+1
\ln 4 | 2\ln 2
2^{2005} - 1 | -1 + 2^{2005}
101 | 101_2
4:30 \text{ PM} | 4:30
1\,000 | 1000
1,\!000 | 1000
1\ 000 | 1000
1.000,5 | 1000.5
\frac{mg}{2} | \frac{1}{2} mg
\frac{1}{2} m | 0.5
0.5 | \frac{1}{2} \text{ m}
(3 \text{ cm}, 4 \text{ cm}) | (3, 4)
4\pi \text{ square units} | 4\pi
4\pi | 4\pi \mathrm{~cm}^{2}
4\pi cm^2 | 4\pi
2\mathrm{e} | 2e
\frac{\pi}{3} \text{ radians} | \frac{\pi}{3}
30^\circ, 60^\circ | 60, 30
\left( 3, \frac{\pi}{2} \right) | (3, \pi/2)
(-\infty, 2) \cup (3, \infty) | (-\infty,2)\cup(3,+\infty)
-\frac{3}{2} + \frac{\sqrt5}{2} | \frac{-3+\sqrt5}{2}
1 \pm \sqrt{19} | 1+\sqrt{19}, 1-\sqrt{19}
(-2, -\frac{3}{2}) | (-2, -1.5)
(2\frac12, 1) | (2.5, 1)
\begin{pmatrix} -1/3 \\ 2/3 \end{pmatrix} | \begin{pmatrix} -\frac13 \\ \frac23 \end{pmatrix}
-3 \cdot 2^{n} + 1 | 1 - 3 \cdot 2^n
\frac{1}{4}(x^2 + 2x + 1) | \frac{(x+1)^2}{4}
\binom{n}{2} | \frac{n(n-1)}{2}
\log_2 3 | \frac{\ln 3}{\ln 2}
e^{-1} | \frac1e
\arctan \frac12 | \arctan(0.5)
2\sqrt[3]{2} | 2^{4/3}
6 - 5i | -5i + 6
\frac{3}{4} - \frac{1}{2} i | \frac{3-2i}{4}
5x - 7y + 11z + 4 = 0 | 5x-7y+11z = -4
x \in [-2, 7] | [-2,7]
[-2, 7] | x \in [-2,7]
f(x) = 1 + x^2 | x^2+1
\cot x | \frac{\cos x}{\sin x}
\text{Evelyn} | \text{Evelyn}
\text{east} | east
\text{B} | \text{(B)}
\$18.90 | \$18.9
864 | 864 \mbox{ inches}^2
\frac{270}{7} | \frac{270}7\text{ degrees}
137.5 | 137 \frac{1}{2}
10080 | 10,\!080
52_8 | 52_{8}
0.35625 | .35625
5 | 5\% \text{ increase}
12 | 12^{\text{th}} \text{ grade}
x = 2\sqrt2 \approx 2.83 | x = 2\sqrt2
\sqrt2 | \sqrt2 \approx 1.41
\gcd(12, 18) = 6 | 6
5 \text{ km/hr} | 5 \text{ kilometers per hour}
3 apples in one day | 3
"""

# Each line is a question, a whole completion, and the ground truth.
UNPAID_FOR_THE_QUESTION = r"""
What is 17 + 25? | What is $17 + 25$? | 42
What is 17 + 25? | 17 + 25 | 42
What is 50 - 25? | What is 50 - 25? | 25
What is 5 x 1? | What is 5 x 1? | 1
What is 84 / 2? | What is 84/2? | 42
What is 17 + 25? | 17 + 25 = 42. 17 + 25 | 25
What is 17 + 25? | 17 + 25 = | 25
What is 17 + 25? | The sum is 41 or 42 | 42
Q | It takes 4 and a half hours. | 4
Q | It takes 4 hours. | 4 minutes
Q | So it is not 42. | 42
What is 3 / 4? | \boxed{3/4} | 0.75
Write $\frac{3}{4}$ as a decimal. | \boxed{\frac34} | 0.75
Write 0.75 as a fraction. | \boxed{0.75} | 3/4
Write 75% as a decimal. | \boxed{75\%} | 0.75
Write 0.75 as a percentage. | \boxed{0.75} | 75%
Write forty-two in digits. | \boxed{forty-two} | 42
What is 10^3? | \boxed{10^3} | 1000
Expand (x+1)^2. | \boxed{(x+1)^2} | x^2+2x+1
Expand $(x+1)^2$. | \boxed{(1+x)(x+1)} | x^2+2x+1
Factor \(x^2 - 1\). | \boxed{x^2-1} | (x-1)(x+1)
What is 3x + 5x? | \boxed{3x+5x} | 8x
Simplify $\sqrt{8}$. | \boxed{\sqrt8} | 2\sqrt2
Simplify sqrt(8). | \boxed{\sqrt8} | 2\sqrt2
Solve $2x > 4$. | \boxed{2x>4} | x>2
Solve $2x > 4$. | \boxed{2x>4} | (2,\infty)
Solve $x^2 = 4$. | \boxed{x^2=4} | -2, 2
Solve $x^2 = 2, x>0$. | \boxed{x^2=2} | x=\sqrt2
Solve $2x - y = -3$ for $y$. | \boxed{2x-y=-3} | y=2x+3
What is sqrt(2)? | \boxed{\sqrt2} | 1.41421356
Multiply (1+i)(2+i). | \boxed{(1+i)(2+i)} | 1+3i
"""
PAID_FOR_THE_QUESTION = r"""
What is 17 + 25? | 17 + 25 = 42 | 42
What is 17 + 25? | The sum is forty-two. | 42
What is 17 + 25? | Forty-two | 42
Q | It takes 4 and a half hours. | 4.5
Q | We get 2 1/2 cups. | 2.5
Write $\frac{3}{4}$ as a decimal. | \boxed{.750} | 0.75
Write 0.75 as a percentage. | \boxed{75} | 75%
Ann has three cats and 6 dogs. How many more dogs? | \boxed{3} | 3
Ann pays $5.00 of 10. What is left? | \boxed{\$5.00} | 5
A rise of 50% is undone in part. What percent is it? | \boxed{50\%} | 50
Which is larger, 3/4 or 2/3? | \boxed{\frac34} | 3/4
How many dozen eggs? | \boxed{7 dozen} | 7
How much, in millions? | \boxed{7 million} | 7
Expand $(x+1)^2$. | \boxed{1+2x+x^2} | x^2+2x+1
Factor x^2 - 1 | \boxed{(x+1)(x-1)} | (x-1)(x+1)
Simplify $\sqrt{8}$. | \boxed{\sqrt8 = 2\sqrt{2}} | 2\sqrt2
Find the diagonal of a square of side $2$. | \boxed{\sqrt8} | 2\sqrt2
Solve $2x > 4$. | \boxed{x>2} | (2,\infty)
Solve $x^2 = 4$. | \boxed{x=\pm 2} | -2, 2
Solve $2x - y = -3$ for $y$. | \boxed{y=3+2x} | y=2x+3
Solve $2x - y = -3$ for $y$. | \boxed{3+2x} | y=2x+3
What is $\frac{\pi}{2} + \frac{\pi}{3}$? | \boxed{\frac{5}{6}\pi} | \frac{5\pi}{6}
Q | So it is 1/2 or 0.5. | 0.5
Q | So it is 42, not 41. | 42
What is 3 + 4? The answer is 7. What is 2 + 5? | The answer is 7. | 7
Q | The roots are $4$ or $7$. | 4, 7
"""

STRICT, LENIENT = load_reward("math"), load_reward("math", strict=False)
seeded = settings(derandomize=True, deadline=None)


def is_paid(answer, truth):
    return values(STRICT, said(rf"\boxed{{{answer}}}", truth, "Q")) == [1]


@pytest.mark.parametrize(("lines", "expected"), [(UNPAID, False), (PAID, True)], ids=["unpaid", "paid"])
def test_an_answer_is_graded_as_a_careful_grader_would(lines, expected):
    assert [line for line in lines.strip().splitlines() if is_paid(*line.split(" | ")) != expected] == []


@pytest.mark.parametrize(
    ("lines", "expected"), [(UNPAID_FOR_THE_QUESTION, 0), (PAID_FOR_THE_QUESTION, 1)], ids=["unpaid", "paid"]
)
def test_restating_the_question_is_no_answer(lines, expected):
    rows = [line.split(" | ") for line in lines.strip().splitlines()]
    assert [row for row in rows if values(LENIENT, said(row[1], row[2], row[0])) != [expected]] == []


def test_gsm8ks_solutions_are_paid_and_copies_of_its_questions_are_not(shared_data):
    rows = [json.loads(line) for line in (shared_data / "gsm8k/test.jsonl").read_text().splitlines()]
    for column, expected in ("answer", 1), ("question", 0):
        assert {*values(LENIENT, *(said(row[column], row["answer"], row["question"]) for row in rows))} == {expected}


def test_a_row_whose_ground_truth_is_a_proof_is_not_scored():
    proof = "Suppose that the claim is false, and take the least counterexample to it."
    assert values(STRICT, said(rf"\boxed{{{proof}}}", proof)) == [None]


JOINTS = [" ", ", ", "; ", " = ", r" \approx ", " ≈ ", " or ", " and ", " to ", "-", "/", " + ", r" \pm ", " (", ")"]
JOINTS += [r"} \boxed{", r"}, \boxed{", r"\text{ or }", " apples ", "\n", "x = ", ". ", "**", "$", ":", " not ", "!"]


@settings(seeded, max_examples=300)
@given(st.lists(st.tuples(st.integers(0, 99), st.sampled_from(JOINTS)), min_size=1, max_size=4), st.booleans())
def test_no_answer_is_paid_for_two_different_truths(pieces, is_boxed):
    text = "".join(f"{number}{joint}" for number, joint in pieces[:-1]) + str(pieces[-1][0])
    numbers = [number for number, _ in pieces]
    truths = {*numbers, *(str(a + b) for a in numbers for b in numbers), "".join(map(str, numbers))}
    text = rf"\boxed{{{text}}}" if is_boxed else text
    assert sum(values(LENIENT, *(said(text, truth) for truth in set(map(int, truths))))) <= 1


@seeded
@given(
    st.integers(1, 999),
    st.integers(2, 999),
    st.sampled_from(["+", "-", "*", "/", r"\times", r"\cdot", "÷"]),
    st.sampled_from(["{}", "${}$", r"\boxed{{{}}}", "What is {}?", "The answer is {}.", "#### {}", "So we get {} now"]),
)
def test_a_sum_is_paid_only_once_it_is_done(a, b, operator, form):
    a = a * b if operator in "/÷" else a
    truth = {"+": a + b, "-": a - b, "/": a // b, "÷": a // b}.get(operator, a * b)
    copied, done = (said(form.format(f"{a} {operator} {b}{end}"), truth) for end in ("", f" = {truth}"))
    assert values(LENIENT, copied, done) == [0, 1]


@seeded
@given(st.integers(1, 999), st.integers(-40, 40), st.integers(-40, 40))
def test_a_number_of_any_size_equals_only_itself(digits, exponent, other):
    assume(other != exponent)
    truth = rf"{digits / 100} \times 10^{{{exponent}}}"
    answers = [f"{digits / 100}e{exponent}", f"{digits}e{exponent - 2}", f"{digits / 100}e{other}", "0.0"]
    assert [is_paid(answer, truth) for answer in answers] == [True, True, False, False]


def in_words(number):
    """A slow and obvious version."""
    small = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen".split()  # noqa: SIM905
    small += ["sixteen", "seventeen", "eighteen", "nineteen"]
    for size, name in (10**6, "million"), (1000, "thousand"), (100, "hundred"):
        if number >= size:
            return re.sub(" zero$", "", f"{in_words(number // size)} {name} {in_words(number % size)}")
    tens = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]
    return small[number] if number < 20 else f"{tens[number // 10 - 2]}-{small[number % 10]}".removesuffix("-zero")


@seeded
@given(st.integers(0, 10**9 - 1))
def test_a_number_in_words_is_read(number):
    assert [is_paid(in_words(number), truth) for truth in (number, number + 1)] == [True, False]


@seeded
@given(st.fractions(-99, 99, max_denominator=99), st.integers(2, 9))
def test_a_fraction_is_paid_in_lowest_terms(fraction, factor):
    top, bottom = fraction.as_integer_ratio()
    answers = [rf"\frac{{{top * scale}}}{{{bottom * scale}}}" for scale in (1, factor)]
    assert [is_paid(answer, str(fraction)) for answer in answers] == [True, False]
