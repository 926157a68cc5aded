"""The manual's examples as they are written, with tiny models for the named ones, and its links."""

import copy
import json
import re
import shlex
import shutil
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pyarrow.parquet
import pytest
from markdown_it import MarkdownIt

from rl4text import Completion, Sample, Score
from rl4text.cli import main
from rl4text.experiment.config.source import ConfigSource
from rl4text.rewards import Mixture
from tests import tiny
from tests.envs import talk
from tests.rewards.scorer_helpers import save_tiny

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
POLICIES = re.compile(r"distilbert/distilgpt2|HuggingFaceTB/SmolLM2-135M-Instruct|Qwen/Qwen2.5-0.5B-Instruct")
CLASSIFIERS = re.compile(r"distilbert/distilbert-base-uncased-finetuned-sst-2-english|my/reward-model")


class Manual:
    def __init__(self, policy, classifier):
        self.policy, self.classifier = str(policy), str(classifier)

    def text(self, page):
        return CLASSIFIERS.sub(self.classifier, POLICIES.sub(self.policy, (ROOT / f"docs/{page}.md").read_text()))

    def blocks(self, page):
        """Each example's language and text, after the name to save it under, if it has one."""
        return re.findall(r"(?ms)(?:as\s`([\w.]+)`:\n\n)?^```(\w*)\n(.*?)^```", self.text(page))

    def example(self, page, language, containing):
        return next(code for _, kind, code in self.blocks(page) if kind == language and containing in code)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    policy, classifier = tmp_path_factory.mktemp("policy"), tmp_path_factory.mktemp("classifier")
    tiny.model(n_positions=1024).save_pretrained(policy)
    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.add_tokens(["abcdef"])  # transformers' `stop_strings` must be able to spell this.
    tokenizer.save_pretrained(policy)
    save_tiny(classifier, "Bert", "ForSequenceClassification", id2label={0: "POSITIVE"})
    return policy, classifier


@pytest.fixture
def manual(models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Manual(*models)


def shell(commands):
    for command in commands.splitlines():
        program, *arguments = shlex.split(command, comments=True)
        assert (program, main(arguments)) == ("rl4text", 0), command


def python(code, **given):
    """The script's variables."""
    variables = {"__name__": "__main__", **given}
    exec(code, variables)
    return variables


def last_metrics(run):
    return json.loads(Path(run, "metrics.jsonl").read_text().splitlines()[-1])


def rewards_of(section):
    Path("rewards.yaml").write_text(f"model: any\ndata: {{train: any.csv}}\n{section}")
    config = ConfigSource("rewards.yaml").config
    return Mixture([dict(entry) for entry in [*config.rewards, *config.metrics]])


def dry_run(manual, section, capsys, *overrides):
    Path("config.yaml").write_text(f"model: {manual.policy}\nrewards: [length]\n{section}")
    assert main(["train", "config.yaml", "--dry-run", *overrides]) == 0
    return "".join(capsys.readouterr())


def test_the_tutorial_runs_from_top_to_bottom(manual, capsys):
    for name, language, code in manual.blocks("tutorial"):
        if name:
            Path(name).write_text(code)
        elif language:
            {"sh": shell, "python": python}[language](code)
    for run in ("runs/grpo", "runs/ppo"):
        last = last_metrics(run)
        assert (last["step"], last["reward/failed"], last["eval/failed"]) == (12, 0, 0)
        assert last["eval/rewards/one_sentence/words"] > 0
    assert last["value_loss"] is not None
    assert "ppo" in Path("runs/grpo/report.html").read_text()
    assert capsys.readouterr().out.splitlines()[-1].startswith("<unk> <unk>")


def test_the_first_script_from_python_trains_and_generates(manual, capsys):
    python(manual.example("python", "python", "rl4text.train("))
    last = last_metrics("runs/run")
    assert (last["step"], last["reward/failed"]) == (2, 0)
    assert last["rewards/brevity"] < 0
    assert capsys.readouterr().out.startswith("['")


def test_the_first_agents_dry_run_shows_a_call(manual, capsys):
    tiny.byte_tokenizer().save_pretrained("bytes")
    tiny.model(n_positions=2048, vocab_size=320).save_pretrained("bytes")
    Path("my_tools.py").write_text(manual.example("environments", "python", "def convert"))
    Path("agent.yaml").write_text(manual.example("environments", "yaml", "my_tools.py:convert"))
    shell("rl4text train agent.yaml --dry-run model=bytes env.max_prompt_length=1024 env.max_episode_length=512")
    assert "A dry run calls no tool" in capsys.readouterr().out


def test_the_environments_with_replies_and_state_play(manual):
    door = talk.make(python(manual.example("environments", "python", "class Password"))["Password"])
    episode = talk.play(door, "Please", "Sesame", sample=Sample(talk.CHAT, "Sesame"))
    assert [message["content"] for message in episode.completion.messages[2::2]] == ["Try again.", "Come in."]

    shop = python(manual.example("environments", "python", "class Shop"))
    env = talk.make(shop["Shop"], tools=["order"], reward_function=shop["is_right"])
    assert talk.play(env, talk.call("order", item="tea"), "Done.", sample=Sample(talk.CHAT, ["tea"])).rewards[-1] == 1


def test_trls_environment_and_the_tool_with_a_schema_pass_a_dry_run(manual, capsys):
    tiny.byte_tokenizer().save_pretrained("bytes")
    tiny.model(n_positions=2048, vocab_size=320).save_pretrained("bytes")
    Path("counter.py").write_text(manual.example("environments", "python", "class Counter"))
    Path("counter.yaml").write_text(manual.example("environments", "yaml", "counter.py"))
    shell("rl4text train counter.yaml --dry-run model=bytes env.n_workers=0")
    assert "Use the tool. Reach 7." in capsys.readouterr().out

    Path("my_tools.py").write_text(manual.example("environments", "python", "def convert"))
    section = manual.example("environments", "yaml", "euros_to") + "data: {train: [{prompt: Hi, tools: euros_to}]}"
    assert '{"amount": 1, "currency": "USD"}' in dry_run(manual, section, capsys, "model=bytes", "env.n_workers=0")


def test_the_script_for_trls_users_trains(manual):
    python(manual.example("moving", "python", "rl4text.train"))
    last = last_metrics("runs/run")
    assert (last["step"], last["reward/failed"], last["rewards/contains_answer"]) == (3, 0, 0)


def test_the_config_for_verls_users_trains(manual):
    question, truth = [{"role": "user", "content": "a b"}], {"style": "rule", "ground_truth": "7"}
    rows = [{"prompt": question, "data_source": "sums", "reward_model": truth, "extra_info": {"index": 0}}] * 8
    for name in ("train", "test"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), f"{name}.parquet")
    shutil.copy(ROOT / "rewards/verl_style.py", ".")
    Path("verl.yaml").write_text(manual.example("moving", "yaml", "parquet"))
    shell("rl4text train verl.yaml env.max_episode_length=16")  # Greedy, the tiny model never stops.
    last = last_metrics("runs/verl")
    assert (last["step"], last["reward/failed"], last["eval/sums/reward"]) == (2, 0, 0)


def test_data_from_a_table_fills_its_template(manual, capsys):
    for name in ("reviews.csv", "reviews-dev.csv"):
        Path(name).write_text("title,text\ngood,a b\n")
    assert "\nuser : <unk> good <end>" in dry_run(manual, manual.example("data", "yaml", "reviews-dev.csv"), capsys)


def test_data_from_the_hub_is_replaced_by_a_file(manual, capsys):
    Path("hard.jsonl").write_text('{"question": "a b", "answer": "c"}\n')
    overrides = ["data.train=hard.jsonl", "data.eval.0.source=hard.jsonl"]
    assert "\nuser : a b <end>" in dry_run(
        manual, manual.example("data", "yaml", "hf:openai/gsm8k"), capsys, *overrides
    )


def test_data_is_rewritten_by_a_function(manual, capsys):
    Path("rows.py").write_text(manual.example("data", "python", "def opening"))
    Path("reviews.tsv").write_text("bad bad\t0\na b c d e f\t1\n")
    assert "\nuser : a b c d <end>" in dry_run(manual, manual.example("data", "yaml", "map_args"), capsys)


def test_a_reward_of_ones_own_scores_from_yaml_python_and_a_pool(manual):
    Path("my_rewards.py").write_text(manual.example("rewards", "python", "def brevity"))
    completions = [Completion(Sample("Review:"), "word " * count) for count in (12, 13)]
    assert [score.value for score in rewards_of(manual.example("rewards", "yaml", "brevity"))(completions)] == [1, 0]

    *steps, last = manual.example("rewards", "python", "load_reward(").splitlines()
    call, _, printed = last.partition("  # ")
    assert repr(eval(call, python("\n".join(steps)))) == printed

    pooled = python(manual.example("rewards", "python", "with RewardPool"), completions=completions)["scores"]
    assert pooled == [Score(1.0, extras={"words": 12}), Score(1.0, extras={"words": 13})]


def test_a_lazy_reward_builds_its_pipeline(manual):
    reward = python(manual.example("rewards", "python", "def make_sentiment"))["reward"]
    assert 0 < reward([Completion(Sample(""), "the film was good")])[0].value < 1


def test_several_rewards_each_take_their_rows(manual):
    reward = rewards_of(manual.example("rewards", "yaml", "when:"))
    rows = [Sample("a", "7", meta=meta) for meta in ({"data_source": "gsm8k"}, {"categories": 0})]
    maths, chat = reward([Completion(sample, "#### 7") for sample in rows])
    assert (maths.value, {*chat.extras}) == (1, {"classifier", "think_format"})


def test_a_dump_is_scored(manual, capsys):
    Path("runs/demo/rollouts").mkdir(parents=True)
    Path("runs/demo/rollouts/12.jsonl").write_text('{"input": "3 + 4?", "output": "A: 7", "gts": "7"}\n')
    shell(manual.example("rewards", "sh", "rl4text score").replace("--workers 4", "--workers 1"))
    assert json.loads(capsys.readouterr().out)["score"] == 1


def test_mindspeeds_rules_score_a_text_with_no_answer(manual):
    entries = re.findall(r"\| `(\{id: .*\})` \|", manual.text("rewards"))
    completions = [Completion(Sample("3 + 4?", "7"), "No idea")]
    assert [rewards_of(f"rewards: [{entry}]")(completions)[0].value for entry in entries] == [-1, -1, -0.5, 0, 0]


def test_bleurt_and_the_metrics_load(manual):
    save_tiny("checkpoints/BLEURT-20", "Bert", "ForSequenceClassification", num_labels=1)
    section = manual.example("rewards", "yaml", "bleurt").replace("perplexity, ", "")  # Its default model is real.
    (score,) = rewards_of(section)([Completion(Sample("a", "the cat sat on a mat"), "the cat sat on a mat")])
    assert (score.error, score.extras["bleu"]) == (None, pytest.approx(1))


def test_the_judge_takes_its_arguments(manual, monkeypatch):
    monkeypatch.setenv("GRADER_KEY", "secret")
    rewards_of(manual.example("rewards", "yaml", "id: judge")).prepare([Sample("a")])  # This sends nothing.


def parse(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def anchors(page):
    """As GitHub makes them."""
    tokens = parse(page)
    headings = [tokens[index + 1] for index, token in enumerate(tokens) if token.type == "heading_open"]
    titles = ["".join(part.content for part in heading.children) for heading in headings]
    slugs = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
    return {f"{slug}-{count}" if (count := slugs[:index].count(slug)) else slug for index, slug in enumerate(slugs)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_leads_somewhere(page):
    def is_broken(link):
        target = page.parent / unquote(link.path) if link.path else page
        return not target.exists() or (link.fragment and unquote(link.fragment) not in anchors(target))

    parts = (part for token in parse(page) for part in token.children or ())
    links = [urlsplit(part.attrs.get("href") or part.attrs["src"]) for part in parts if {"href", "src"} & {*part.attrs}]
    assert [link.geturl() for link in links if not link.scheme and is_broken(link)] == []


def test_the_recipes_for_large_models_pass_a_dry_run_and_start_their_servers_as_it_says(manual, capsys):
    Path("big.yaml").write_text(manual.example("scaling", "yaml", "problems.jsonl"))
    Path("problems.jsonl").write_text("".join(f'{{"question": "a {n}", "answer": "{n}"}}\n' for n in range(300)))
    tiny.model("llama", max_position_embeddings=2048).save_pretrained("model")
    tiny.tokenizer().save_pretrained("model")
    recipes = [code for _, _, code in manual.blocks("scaling") if "train big.yaml" in code]
    for recipe in recipes:
        *server, run = [shlex.split(line, comments=True) for line in recipe.replace("\\\n", "").splitlines()]
        keys = [word for word in run[run.index("big.yaml") :] if "=" in word]
        here = "model.name=model", "run.output=out", "env.n_workers=0"
        assert main(["train", "big.yaml", "--dry-run", *keys, *here]) == 0
        printed = [shlex.split(line) for line in capsys.readouterr().out.splitlines() if "vllm serve" in line]
        assert len(printed) == any(server)
        needed = {word for words in printed for word in words} - {str(Path("model").resolve())}
        needed -= {"--gpu-memory-utilization", "0.3"}  # These servers have GPUs of their own.
        assert needed <= {word for words in server for word in words}
    assert len(recipes) == 3


def test_several_tasks_pass_a_dry_run(manual, capsys):
    tiny.byte_tokenizer().save_pretrained("bytes")
    tiny.model(n_positions=2048, vocab_size=320).save_pretrained("bytes")
    shutil.copy(talk.__file__, "my_tools.py")
    for number, ending in enumerate(["", "-test"]):
        Path(f"sums{ending}.jsonl").write_text(f'{{"question": "{number} + 1?", "answer": {number + 1}}}\n')
        Path(f"reviews{ending}.csv").write_text(f"title,stars\nFilm {number},3\n")
    Path("tasks.yaml").write_text("model: bytes\n" + manual.example("data", "yaml", "sums-test.jsonl"))
    shell("rl4text train tasks.yaml --dry-run env.n_workers=0")
    reviews, sums = capsys.readouterr().out.split("The source sums:")
    assert "Review Film 0." in reviews and "diversity" in reviews and "A dry run calls no tool" in sums
