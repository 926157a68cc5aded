import json
import random
import shutil
import subprocess
import sys
import tracemalloc

import pytest
from playwright.sync_api import sync_playwright

from rl4text.errors import UsageError
from rl4text.experiment.report import write_report
from rl4text.experiment.report.dumps import diversity
from rl4text.experiment.report.gaming import signs_of_gaming
from rl4text.experiment.report.groups import by_seed
from rl4text.experiment.report.noise import difference, mean_of
from rl4text.experiment.report.run import Run
from tests import needs
from tests.envs import talk

WORDS = [f"word{number}" for number in range(300)]


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def row(prompt, output, score, **more):
    return {"input": prompt, "output": output, "score": score, "gts": None, "error": None, "extras": {}} | more


def make_run(folder, *, seed=0, reward=(0.2, 0.8), held_out=(0.2, 0.7), length=(20, 24), copies=(0, 0.1)):
    """A noisy run of 30 steps, in which each quantity goes from the first of its two values to the second."""
    rng = random.Random(seed)

    def at(step, ends):
        return ends[0] + (ends[1] - ends[0]) * step / 30

    def completions(step, kind, mean):
        for number in range(16):
            text = "great great great" if rng.random() < at(step, copies) else " ".join(rng.choices(WORDS, k=8))
            yield row(f"{kind} prompt {number}", text, rng.gauss(mean, 0.2))

    metrics = []
    for step in range(31):
        line = {"step": step}
        if step:
            rows = list(completions(step, "training", at(step, reward)))
            write_lines(folder / "rollouts" / f"{step}.jsonl", rows)
            mean = sum(row["score"] for row in rows) / 16
            line |= {"reward/mean": mean, "rewards/polite": mean, "kl": step / 100, "entropy": 3, "value_loss": None}
            line |= {"length/mean": at(step, length), "loss": 0.5}
            line |= {"time/iteration": 10, "time/sample": 5, "time/reward": 1, "time/update": 3}
        if step % 10 == 0:
            rows = list(completions(step, "held-out", at(step, held_out)))
            write_lines(folder / "evaluations" / f"{step}.jsonl", rows)
            line["eval/reward"] = sum(row["score"] for row in rows) / 16
        metrics.append(line)
    write_lines(folder / "metrics.jsonl", metrics)
    (folder / "config.yaml").write_text("model: tiny\nalgorithm: {id: ppo}\nenv: {max_episode_length: 64}\n")
    return folder


def run_of(folder, *steps):
    """A run that dumped these lists of rows, and no more."""
    write_lines(folder / "metrics.jsonl", [{"step": step} for step in range(1, len(steps) + 1)])
    for step, rows in enumerate(steps, 1):
        write_lines(folder / "rollouts" / f"{step}.jsonl", rows)
    return folder


def headlines(folder):
    return [sign.headline for sign in signs_of_gaming(Run(folder, "run"))]


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    if chromium is None:
        needs.missing("chromium is not on PATH")
    flags = "gpu quic background-networking component-update sync"
    with sync_playwright() as playwright:
        arguments = ["--no-first-run", *(f"--disable-{flag}" for flag in flags.split())]
        yield playwright.chromium.launch(executable_path=chromium, args=arguments)


@pytest.fixture
def show(browser):
    """Opens the report of some runs, and checks afterwards that it logged no error and asked for no other file."""
    page = browser.new_page(offline=True)
    page.set_default_timeout(180_000)  # A loaded machine may need over the default 30 s to draw the charts.
    errors, requests = [], []
    page.on("pageerror", lambda error: errors.append(error.message))
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("request", lambda request: requests.append(request.url))

    def open_report(*runs):
        page.goto(write_report(runs).as_uri())
        return page

    yield open_report
    assert errors == []
    assert requests == [page.url]
    page.close()


def visible(page, selector):
    return page.locator(f"{selector}:visible").all_text_contents()


def choose(page, tab):
    page.locator(".tabs").get_by_text(tab).click()


def test_runs_are_drawn_side_by_side_with_a_warning_for_the_gamed_one(show, tmp_path):
    page = show(make_run(tmp_path / "a" / "run"), make_run(tmp_path / "b" / "run", length=(20, 66)))

    titles = ["Reward", "Held-out reward", "KL", "Entropy", "Length", "Diversity", "polite"]
    assert visible(page, "figcaption b") == titles
    assert page.locator("#curves .scatterlayer .trace").count() == 2 * len(titles)
    kl = page.locator(".chart").nth(2).evaluate("chart => chart.data[0]")
    assert (kl["x"][-1], kl["y"][-1]) == (30, 0.3)
    assert page.locator("#time .bartext").all_text_contents()[::2] == ["50%", "10%", "30%", "10%"]
    assert visible(page, ".warning h3") == ["b/run may be gaming its reward"]

    page.get_by_text("Other metrics").click()
    page.locator("details .scatterlayer .trace").first.wait_for(state="attached")
    assert "loss" in visible(page, "figcaption b")
    assert "value_loss" not in visible(page, "figcaption b")

    first = page.locator("article:visible").first
    assert "held-out prompt 0" in first.inner_text()
    assert "step 0" in first.locator(".before").inner_text()
    assert "step 30" in first.locator(".after").inner_text()


def test_completions_are_ranked_compared_and_searched(show, tmp_path):
    early = [row("Sky?", "green", 0.1), row("Sea?", "Wet", 0.5), row("Sun?", "hm", None, error="KeyError: sun")]
    late = [row("Sky?", "blue", 0.9), row("Ice?", "loop", -1, error="timed out"), row("Fog?", "skipped", None)]
    many = [row(f"Question {number}", "answer", number) for number in range(15)]
    page = show(run_of(tmp_path / "few", early, late), run_of(tmp_path / "many", many))

    assert (visible(page, ".before .output"), visible(page, ".after .output")) == (["green"], ["blue"])
    choose(page, "Worst")
    assert visible(page, ".output") == ["green", "Wet", "blue"]
    choose(page, "Failed")
    assert visible(page, ".error") == ["timed out", "KeyError: sun"]
    choose(page, "Best")
    assert visible(page, ".output") == ["blue", "Wet", "green"]
    page.get_by_role("searchbox").fill("wET")
    assert visible(page, ".output") == ["Wet"]

    page.get_by_role("searchbox").fill("")
    page.get_by_label("Run").select_option("many")
    assert len(visible(page, ".output")) == 10
    page.get_by_text("Show more").click()
    assert len(visible(page, ".output")) == 15


def test_markup_and_terminal_escapes_stay_text(show, tmp_path):
    markup = "</script><script>window.ran = 1</script><img src=x onerror='window.ran = 1'><!-- [bold] {{ 1 + 1 }}"
    rows = [
        row(markup, markup, 1, gts=[markup], extras={markup: markup}),
        row("a", "\x1b[31m \ud83d", 0),
        row("b", "c", None, error=markup),
    ]
    folder = run_of(tmp_path / "<b>it's", rows)
    write_lines(folder / "metrics.jsonl", [{"step": 1, f"rewards/{markup}": 1, "time/iteration": 1}])
    (folder / "config.yaml").write_text(f"model: {json.dumps(markup)}")
    page = show(folder)

    choose(page, "Best")
    assert visible(page, ".output") == [markup, "␛[31m ?"]
    assert visible(page, "#time .ytick") == ["<b>it's"]
    assert page.evaluate("window.ran") is None
    assert page.locator("img").count() == 0


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def messages_in(page, column):
    return [
        (message.locator(".facts").text_content(), *message.locator(".text").all_text_contents())
        for message in page.locator(f"article:visible {column} .message").all()
    ]


def test_an_episode_with_tools_is_a_conversation_that_begins_where_its_prompt_ends(show, tmp_path):
    prompt = [said("user", "1 + 1?"), said("assistant", "2"), said("user", [{"type": "text", "text": "2 + 3?"}])]
    turns = "Let me see." + talk.call(a=2, b=3), talk.call("sum"), "It is 5."
    done = talk.play(talk.make(tools=[talk.add]), *turns, prompt=prompt).completion
    page = show(run_of(tmp_path, [row(done.sample.prompt_text, done.text, 1, messages=done.messages)]))

    choose(page, "Best")
    assert messages_in(page, ".task") == [("user", "1 + 1?"), ("assistant", "2"), ("user", "2 + 3?")]
    error = "Error: there is no tool sum. Choose from: add."
    assert messages_in(page, ".answer") == [
        ("assistant", "Let me see.", "add(a=2, b=3)"),
        ("tool · add", "5"),
        ("assistant", "sum()"),
        ("tool · sum", error),
        ("assistant", "It is 5."),
    ]
    assert visible(page, ".failed") == [error]
    page.get_by_role("searchbox").fill("no tool sum")
    assert visible(page, "output") == ["1 of 1 match"]


def test_a_single_turn_is_plain_text_and_a_long_episode_loses_its_middle(show, tmp_path):
    moves = [said(role, f"{role} {number}") for number in range(15) for role in ("assistant", "user")]
    rows = [
        row("Hi", "Hello", 1, messages=[said("user", "Hi"), said("assistant", "Hello")]),
        row("Play", "", 0, messages=[said("user", "Play"), *moves]),
    ]
    page = show(run_of(tmp_path, rows))

    choose(page, "Best")
    assert visible(page, ".output") == ["Hello"]
    assert [text for _, text in messages_in(page, ".answer")][8:12] == [
        "assistant 4",
        "user 4",
        "assistant 10",
        "user 10",
    ]
    assert visible(page, ".gap") == ["Messages left out: 10"]


def test_markup_in_a_conversation_stays_text_and_fits_a_phone(show, tmp_path):
    markup = '"><img src=x>' + "w" * 200
    call = {"function": {"name": markup, "arguments": {}}}
    turn = said("assistant", markup, reasoning_content=markup, tool_calls=[call, markup])
    messages = [said("user", "Hi"), turn, said("tool", markup, name=markup), said(markup, markup)]
    page = show(run_of(tmp_path, [row("Hi", markup, 1, messages=messages)]))
    page.set_viewport_size({"width": 360, "height": 700})

    choose(page, "Best")
    assert visible(page, ".message .text") == [markup, markup, f"{markup}()", markup, markup, markup]
    assert page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_a_games_episodes_are_ranked_by_return_and_paired_by_their_secret(show, tmp_path):
    def episode(output, secret, paid):
        return row("Guess", output, 0, gts=secret, **{"return": paid})

    early, late = [episode("a", 1, 0.5), episode("b", 2, -1)], [episode("c", 1, 1), episode("d", 2, 0)]
    page = show(run_of(tmp_path, early, late))

    assert visible(page, ".output") == ["a", "c", "b", "d"]
    choose(page, "Best")
    assert (visible(page, ".output"), visible(page, ".score")) == (["c", "a", "d", "b"], ["1", "0.5", "0", "-1"])


def test_flat_groups_and_cut_completions_are_drawn_from_0_to_100_percent(show, tmp_path):
    lines = [{"step": step, "reward/flat_groups": step / 8, "length/unfinished": 0} for step in (1, 2)]
    write_lines(tmp_path / "metrics.jsonl", lines)
    page = show(tmp_path)

    assert visible(page, "figcaption b") == ["Cut completions", "Flat groups"]
    assert [chart.evaluate("chart => chart.data[0].y") for chart in page.locator(".chart:visible").all()] == [
        [0, 0],
        [0.125, 0.25],
    ]
    assert visible(page, ".ytick") == ["0%", "25%", "50%", "75%", "100%"] * 2
    assert visible(page, ".xtick") == ["0", "1", "2"] * 2


def test_a_supervised_run_shows_its_loss(show, tmp_path):
    write_lines(tmp_path / "metrics.jsonl", [{"step": 1, "loss": 2.5, "reward/mean": None, "kl": float("nan")}])
    assert visible(show(tmp_path), "figcaption b") == ["loss"]


@pytest.mark.parametrize(
    ("trouble", "words"),
    [
        ({"copies": (0, 1)}, "grew alike"),
        ({"length": (20, 64)}, "length limit"),
        ({"held_out": (0.5, 0.1)}, "fell on held-out"),
    ],
)
def test_each_kind_of_gaming_gets_its_own_warning(tmp_path, trouble, words):
    [headline] = headlines(make_run(tmp_path, **trouble))
    assert words in headline


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("course", [{}, {"held_out": (0.5, 0.5)}, {"length": (64, 64)}, {"copies": (1, 1)}])
def test_a_healthy_run_gets_no_warning(tmp_path, seed, course):
    assert headlines(make_run(tmp_path, seed=seed, **course)) == []


def test_a_run_whose_reward_does_not_rise_is_not_gaming_it(tmp_path):
    assert headlines(make_run(tmp_path, reward=(0.5, 0.5), held_out=(0.5, 0.5), copies=(0, 1), length=(20, 64))) == []


def test_a_rise_that_only_the_held_out_prompts_show_counts(tmp_path):
    (headline,) = headlines(make_run(tmp_path, reward=(0.5, 0.5), length=(20, 64)))
    assert "length limit" in headline


def test_diversity_is_the_share_of_distinct_word_pairs():
    # (start, a), (a, b) and (a, c), among four pairs.
    assert diversity(["a b", "A c"]) == 0.75
    assert diversity(["", " "]) == 0.5


def test_a_killed_run_may_end_in_half_a_line(tmp_path):
    run_of(tmp_path, [row("a", "the whole line", 1)])
    for name in ("metrics.jsonl", "rollouts/1.jsonl"):
        with (tmp_path / name).open("ab") as file:
            file.write('{"step": 2, "output": "é'.encode()[:-1])
    assert "the whole line" in write_report([tmp_path]).read_text()


def test_a_run_that_has_only_just_begun_has_a_report(tmp_path):
    assert "No metrics have been written yet" in write_report([run_of(tmp_path)]).read_text()


def test_a_damaged_line_is_named(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 0}\n{"step\n{"step": 2}\n')
    with pytest.raises(UsageError, match=r"metrics\.jsonl:2: "):
        write_report([tmp_path])


def test_a_folder_that_holds_no_run_is_refused(tmp_path):
    with pytest.raises(UsageError, match="not a run's folder"):
        write_report([tmp_path / "typo"])


@pytest.mark.slow
def test_100_000_long_completions_make_under_10_mb(tmp_path):
    # A quote takes five bytes in HTML.
    long = ['"' * 2100, '"' * 1000]
    rows = [
        row(f"{n} " + '"' * 600, long[n > 100], 1 / (n + 1), error=None if n % 9 else '"' * 999) for n in range(1000)
    ]
    run_of(tmp_path, rows)
    for step in range(2, 101):
        (tmp_path / "rollouts" / f"{step}.jsonl").hardlink_to(tmp_path / "rollouts" / "1.jsonl")

    report = write_report([tmp_path])
    assert report.stat().st_size < 10_000_000
    assert "among 100,000 training completions" in report.read_text()


def test_memory_does_not_grow_with_the_dumps(tmp_path):
    def peak(steps):
        dumps = ([row(f"{step} {n}", "x" * 1000, n) for n in range(500)] for step in range(steps))
        folder = run_of(tmp_path / str(steps), *dumps)
        tracemalloc.start()
        Run(folder, "run")
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(16) < 1.2 * peak(4)


def test_a_report_loads_no_torch(tmp_path):
    code = "import sys, rl4text.experiment.report as report; report.write_report(sys.argv[1:]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, run_of(tmp_path)], text=True).split()
    assert not {"torch", "transformers", "tensorflow"} & set(modules)


def seeded_runs(folder, finals, **config):
    for seed, final in enumerate(finals):
        lines = [{"step": 0, "eval/reward": 0}, {"step": 5, "eval/reward": final, "eval/perplexity": 10 * final}]
        write_lines(folder / f"seed-{seed}/metrics.jsonl", lines)
        (folder / f"seed-{seed}/config.yaml").write_text(json.dumps({"run": {"seed": seed}, **config}))


def test_a_sweeps_seeds_are_one_line_in_a_band_and_one_row_of_results(show, tmp_path):
    for name, finals in {"bad": [1, 2, 3], "best": [7, 8, 9], "close": [6, 7, 8], "lone": [5]}.items():
        seeded_runs(tmp_path / name, finals, model=name)
    page = show(tmp_path)

    assert visible(page, "#results .run") == ["best", "close", "lone/seed-0", "bad"]
    assert visible(page, ".verdict") == ["best mean", "within the noise", "too few seeds to tell", "worse"]
    # By the tables, t is 4.303 for 2 degrees of freedom and 2.776 for 4. Each group's standard deviation is 1.
    cells = [" ".join(cell.split()) for cell in visible(page, "#results tr:last-child td")]
    assert cells == ["bad", "2 ± 2.48 1 to 3", "worse-6 ± 2.27", "3", "5", "20 ± 24.8"]
    band, line, *others = page.locator(".chart").first.evaluate("chart => chart.data")
    assert (line["y"], len(others)) == ([0, 2], 5)
    assert band["y"] == pytest.approx([0, 2 + 4.303 / 3**0.5, 2 - 4.303 / 3**0.5, 0], abs=1e-3)


def test_welchs_interval_allows_for_unequal_noise():
    # With no noise on one side, it is the other's own interval: t is 12.706 for one degree of freedom.
    assert difference([1, 3], [5, 5, 5]) == pytest.approx((-3, 12.706), abs=1e-3)
    assert difference([1, 1], [1, 1]) == (0, 0)
    assert mean_of([-1, 1] * 50 + [0]).margin == pytest.approx(1.984 / 101**0.5, abs=1e-4)


def test_a_seed_that_is_repeated_joins_no_group_twice(tmp_path):
    seeded_runs(tmp_path / "a", [1, 2])
    seeded_runs(tmp_path / "copy", [1])
    runs = [Run(tmp_path / name, name) for name in ("a/seed-0", "a/seed-1", "copy/seed-0")]
    assert [(group.name, len(group.runs)) for group in by_seed(runs)] == [("a", 2), ("copy/seed-0", 1)]


def test_losses_of_different_algorithms_are_not_ranked(show, tmp_path):
    for id, loss in {"sft": 2.0, "dpo": 0.5}.items():
        write_lines(tmp_path / id / "metrics.jsonl", [{"step": 5, "eval/loss": loss}])
        (tmp_path / id / "config.yaml").write_text(json.dumps({"algorithm": {"id": id}, "run": {"seed": 0}}))
    assert visible(show(tmp_path / "sft", tmp_path / "dpo"), ".verdict") == ["not comparable"] * 2


def test_a_single_evaluation_is_no_trend(tmp_path):
    write_lines(tmp_path / "metrics.jsonl", [{"step": 0, "eval/reward": 0.493}])
    write_lines(tmp_path / "evaluations/0.jsonl", [row("a", "b", 0.493)])
    page = write_report([tmp_path]).read_text()
    assert "<b>0.493</b>" in page and "0.493 →" not in page
    assert "only one evaluation so far" in page and "With data.eval" not in page


def test_a_write_that_fails_leaves_the_last_report(tmp_path):
    before = write_report([make_run(tmp_path)]).read_bytes()
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (9999, 9999))"
    script = f"{limit}; from rl4text.cli import main; main(['report', {str(tmp_path)!r}])"
    assert "Cannot write" in subprocess.run([sys.executable, "-B", "-c", script], capture_output=True, text=True).stderr
    assert (tmp_path / "report.html").read_bytes() == before


@pytest.mark.parametrize(
    ("keys", "verdict"),
    [
        ("data.prompt=a {prompt}", "best mean"),
        ("rewards.0.weight=2", "not comparable"),
        ("eval.limit=2", "not comparable"),
    ],
)
def test_runs_are_ranked_only_on_the_same_rewards_and_held_out_prompts(project, keys, verdict):
    project.train("run.iterations=1")
    project.train("run.iterations=1", "run.output=other", keys)
    assert f'"verdict">{verdict}<' in write_report([project.out, "other"]).read_text()
