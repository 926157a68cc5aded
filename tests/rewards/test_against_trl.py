"""What a TRL reward is given here, beside what TRL's own trainer gives it for the same sampled tokens."""

import copy
from pathlib import Path

import datasets
import pytest
import trl
import trl.rewards
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, TrainerState
from trl.chat_template_utils import add_response_schema

from rl4text import Completion, Sample
from rl4text.data.load import load_data
from rl4text.data.settings import DataSettings
from rl4text.rewards import RewardPool, base, load_reward
from tests import tiny, tiny_vision
from tests.envs import talk
from tests.envs.talk import CHAT, add, call

HOOKS = ("trainer_state", "log_metric", "log_extra")
END = "<|im_end|>"


class Scored(Exception):
    """Ends TRL's step once the reward has been called."""


def qwen(name="qwen3"):
    return tiny.byte_tokenizer((Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text())


def given_by_trl(folder, processor, dataset, turns, *, net=None, limit=400, **keys):
    """The arguments for the first row, on which the model writes the ids of `turns`."""

    def reward(**arguments):
        raise Scored({name: values[:1] for name, values in arguments.items() if name not in HOOKS})

    sizes = {"per_device_train_batch_size": 2, "num_generations": 2, "max_completion_length": limit}
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
    trainer = trl.GRPOTrainer(
        model=net or tiny.model("llama", vocab_size=len(processor), max_position_embeddings=4096),
        reward_funcs=reward,
        args=trl.GRPOConfig(output_dir=str(folder), **sizes, **plain),
        train_dataset=dataset,
        processing_class=copy.deepcopy(processor),
        **keys,
    )
    script = iter(turns)

    def generate(prompts, *_, **__):
        turn = next(script)
        return [list(turn) for _ in prompts], None, None

    trainer._generate_single_turn = generate
    trainer.model.train()
    with pytest.raises(Scored) as scored:
        trainer._generate_and_score_completions([dataset[0], dataset[0]])
    return scored.value.args[0]


def given_here(completion):
    seen = {}

    def reward(completions, **arguments):
        seen.update({name: values for name, values in arguments.items() if name not in HOOKS}, completions=completions)
        return [0]

    load_reward(reward)([completion])
    return seen


def sample_of(dataset):
    return load_data(DataSettings.parse({"train": dataset})).train[0]


def played(tokenizer, sample, turns, limit=400, **keys):
    env = talk.make(tokenizer=tokenizer, max_episode_length=limit, **keys)
    env.reset(options={"sample": sample})
    return [env.step(token) for turn in turns for token in turn][-1][-1]["completion"]


def compare(folder, tokenizer, prompt, texts, *, spare=100, **keys):
    """`spare` tokens are left after the last turn. Returns the completion that both gave."""
    dataset = datasets.Dataset.from_list([{"prompt": prompt, "answer": "3", "tags": ["a", "b"]}] * 2)
    turns = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
    limit = len(turns[0]) + spare if len(turns) == 1 else 900
    ours = given_here(played(tokenizer, sample_of(dataset), turns, limit, **keys))
    assert ours == given_by_trl(folder, tokenizer, dataset, turns, limit=limit, **keys)
    return ours["completions"][0]


@pytest.mark.parametrize("prompt", ["Once", CHAT], ids=["text", "chat"])
@pytest.mark.parametrize(
    ("text", "spare"), [(f" <think>\nHm.\n</think>\n\nThree<|im_start|>.\n{END}", 9), ("<think>It is cut", 0)]
)
def test_a_single_turn(tmp_path, prompt, text, spare):
    compare(tmp_path, qwen(), prompt, [text], spare=spare)


def test_tool_calls_with_their_results(tmp_path):
    first = f"Let me see.\n{call(a=1, b=2)}\n{call(a=3, b=4)}{END}"
    texts = [first, call(a=3, b=7) + END, f"Ten.{END}"]
    messages = compare(tmp_path, qwen("qwen2_5"), CHAT, texts, tools=[add])
    assert [message["content"] for message in messages] == ["Let me see.", "3", "7", "", "10", "Ten."]


@pytest.mark.parametrize("own_template", [False, True])
@pytest.mark.parametrize(
    ("name", "texts", "spare"),
    [
        ("qwen3", [f"<think>\nAdd.\n</think>\n\n{call(a=1, b=2)}{END}", f"<think>\n\n</think>\n\nThree.{END}"], 9),
        ("qwen3", [f"<think>\nEasy.\n</think>\n\nThree.{END}"], 9),
        ("qwen3", ["<think>\nIt is cut"], 0),
        ("qwen3_6", [f"The prompt opened it.\n</think>\n\nThree.{END}"], 9),
        ("qwen3_6", ["It is cut"], 0),
    ],
)
def test_with_tools_reasoning_is_apart_from_the_content(tmp_path, name, texts, spare, own_template):
    tokenizer = add_response_schema(qwen(name)) if own_template else qwen(name)
    assert compare(tmp_path, tokenizer, CHAT, texts, spare=spare, tools=[add])[0]["reasoning_content"]


@pytest.mark.parametrize("text", [f"<think>Hm.</think>Three.\n{END}", f"<tool_call>{{</tool_call>{END}"])
def test_without_tools_a_tokenizers_response_template_still_parses(tmp_path, text):
    compare(tmp_path, add_response_schema(qwen()), CHAT, [text])


def test_sentencepiece_text_is_decoded_apart_from_its_prompt(tmp_path):
    backend = Tokenizer(models.WordLevel({"</s>": 0, "▁a": 1, "▁b": 2}, "</s>"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", pad_token="</s>")
    assert compare(tmp_path, tokenizer, "a", ["b a</s>"]) == "b a"


def test_a_data_sets_image_file_is_opened_and_a_bare_path_is_not(tmp_path):
    tiny_vision.noise(0).save(file := str(tmp_path / "noise.png"))
    paths = datasets.Dataset.from_list([{"prompt": CHAT, "image": file}])
    for dataset in paths, paths.cast_column("image", datasets.Image()):
        assert given_here(Completion(sample_of(dataset), ""))["image"] == [dataset[0]["image"]]


def test_a_tools_result_that_does_not_fit_is_left_out(tmp_path):
    assert len(compare(tmp_path, qwen("qwen2_5"), CHAT, [call(a=1, b=2) + END], spare=3, tools=[add])) == 1


@pytest.mark.parametrize(
    ("column", "cell", "content"),
    [
        ("image", tiny_vision.noise(0), "a b"),
        ("images", [tiny_vision.noise(0), tiny_vision.noise(1)], "a b"),
        ("images", [tiny_vision.noise(0)], [{"type": "image"}]),
    ],
)
def test_images_are_a_column_and_stand_in_the_prompt(tmp_path, column, cell, content):
    net, processor = tiny_vision.smolvlm()
    dataset = datasets.Dataset.from_list([{"prompt": [{"role": "user", "content": content}], column: cell}] * 2)
    ids = [tiny.GOOD, tiny.EOS]
    theirs = given_by_trl(tmp_path, processor, dataset, [ids], net=net)
    ours = given_here(Completion(sample_of(dataset), "good", token_ids=ids))
    assert {name: ours[name] for name in theirs} == theirs
    load_reward(lambda completions, image: []).prepare([sample_of(dataset)])


def test_trls_own_rewards_give_their_own_scores():
    texts = [r"<think>Hm.</think> \boxed{\frac{1}{2}}", r"\boxed{2} and again and again and again"]
    ids = [[1, 2, 3, 4], [1, 2, 1, 2, 1, 2, 1]]
    sample = Sample(CHAT, meta={"solution": r"$0.5$"})
    completions = [Completion(sample, text, token_ids=row) for text, row in zip(texts, ids, strict=True)]
    chats = [[{"role": "assistant", "content": text}] for text in texts]
    for function in (
        trl.rewards.think_format_reward,
        trl.rewards.get_repetition_penalty_reward(),
        trl.rewards.get_soft_overlong_punishment(8, 3),
    ):
        expected = function(completions=chats, completion_ids=ids)
        assert expected[0] != expected[1]
        assert [score.value for score in RewardPool(function, n_workers=0)(completions)] == expected


def state_in_a_reward(n_workers=0):
    with RewardPool(lambda completions, trainer_state: [{"score": 0, **vars(trainer_state)}], n_workers=n_workers) as p:
        return p([Completion(Sample("p"), "")])[0].extras


def test_the_trainers_state_has_the_runs_figures_under_transformers_names(monkeypatch):
    for name, value in {"step": 5, "max_steps": 9, "steps_per_epoch": 4, "rank": 2}.items():
        monkeypatch.setattr(base.progress, name, value)
    figures = {"global_step": 5, "max_steps": 9, "epoch": 1.25, "num_train_epochs": 3, "logging_steps": 1}
    expected = vars(TrainerState(**figures, is_world_process_zero=False))
    assert figures.items() < state_in_a_reward(n_workers=1).items() <= expected.items()


def test_outside_a_run_max_steps_may_be_divided_by_and_a_missing_field_is_named(monkeypatch):
    monkeypatch.setattr(base.progress, "step", 0)
    monkeypatch.setattr(base.progress, "max_steps", 0)
    state = state_in_a_reward()
    assert state["global_step"] / state["max_steps"] == state["epoch"] == 0
    with pytest.raises(AttributeError, match="has no log_history, only global_step"):
        load_reward(lambda completions, trainer_state: trainer_state.log_history)([Completion(Sample("p"), "")])
