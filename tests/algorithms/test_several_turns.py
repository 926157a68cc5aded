"""Learning from episodes in which the environment writes too."""

import copy

import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.env_util import make_vec_env

import rl4text
from rl4text import Reply, TextGenEnv, TextPolicy, TextVecEnv, UsageError
from rl4text.experiment.checks.plan import Plan
from rl4text.experiment.config.schema import Config
from tests import tiny
from tests.tiny import EOS, ids

CHAT = [{"role": "user", "content": "a"}]
RESULT, REPLY = ids("<end> <unk> : bad bad <end> assistant :"), ids("<end> user : h <end> assistant :")


def look(word):
    return "bad bad"


class Talk(TextGenEnv):
    def reply(self, messages):
        return Reply("h", reward=0.125)


def tokenizer():
    """One for which a random model often makes a call, as it need only write "b" or "c"."""
    made = copy.deepcopy(tiny.tokenizer())
    made.chat_template = "{% if tools %}g {% endif %}" + tiny.TEMPLATE
    call = {"function": {"name": "look", "arguments": {"word": "{content}"}}}
    fields = {"tool_calls": {"open_pattern": r"\b[bc]\b", "content": "text", "transform": call}}
    made.response_template = {"start_anchor": "assistant :", "fields": fields}
    return made


def env_kwargs():
    limits = {"max_turns": 3, "max_prompt_length": 8, "max_episode_length": 56, "stop_at_turn_end": False}
    return tiny.env_kwargs(tokenizer=tokenizer(), samples=[CHAT], tools=[look], eos_token_ids=ids("d e f"), **limits)


def spelt_out(completion):
    """All the ids after the prompt, and which of them the model wrote."""
    roles = [message["role"] for message in completion.messages[1:] if message["role"] != "assistant"]
    tokens, written = [], []
    for token in completion.token_ids:
        if tokens and tokens[-1] in (EOS, *ids("d e f")):
            answer = RESULT if roles.pop(0) == "tool" else REPLY
            tokens, written = tokens + answer, written + [False] * len(answer)
        tokens, written = [*tokens, token], [*written, True]
    return tokens, torch.tensor(written)


def gathered(id, architecture, **keys):
    env = make_vec_env(Talk, 8, env_kwargs=env_kwargs(), vec_env_cls=TextVecEnv, vec_env_kwargs={"n_workers": 0})
    trainer = tiny.trainer(id, tiny.model(architecture), env, **keys)
    rollouts = tiny.annotated(trainer)
    roles = [[message["role"] for message in completion.messages] for completion in rollouts.completions]
    assert any(row.count("assistant") == 3 and "tool" in row and "user" in row[1:-1] for row in roles)
    return trainer, rollouts


@pytest.mark.parametrize(("id", "architecture"), [("ppo", "gpt2"), ("nlpo", "gemma"), ("grpo", "llama")])
@torch.no_grad()
def test_over_three_turns_the_ratio_before_the_first_update_is_1(id, architecture):
    trainer, rollouts = gathered(id, architecture, kl_coef=0.1, sampling={"temperature": 0.8})
    for logp_BT in tiny.logprobs(trainer, rollouts), rollouts.ref_logp_BT:
        torch.testing.assert_close(logp_BT, rollouts.logp_BT, atol=1e-4, rtol=0)
    pretrained = tiny.model(architecture).eval()
    for row, completion in enumerate(rollouts.completions):
        tokens, written = spelt_out(completion)
        assert rollouts.token_ids_BT[row, : len(tokens)].tolist() == tokens
        replies = sum(message["role"] == "user" for message in completion.messages[1:])
        assert rollouts.rewards_BT[row].sum() == pytest.approx(replies / 8 + tiny.goodness(completion.text))
        if id != "nlpo":
            expected = tiny.plain_logp(pretrained, rollouts.prompt_ids[row], tokens, 0.8)[written]
            torch.testing.assert_close(rollouts.logp_BT[row, rollouts.trained_BT[row]], expected, atol=1e-4, rtol=0)


def test_no_token_of_a_tool_or_a_reply_has_a_gradient():
    trainer, rollouts = gathered("grpo", "llama")
    tiny.backward(trainer, rollouts)
    plain = tiny.model("llama").eval()
    for row, completion in enumerate(rollouts.completions):
        tokens, written = spelt_out(completion)
        logp = tiny.plain_logp(plain, rollouts.prompt_ids[row], tokens)[written]
        (-rollouts.advantages_BT[row, 0] * logp.mean() / len(rollouts)).backward()
    assert plain.lm_head.weight.grad.abs().max() > 1e-3
    for ours, expected in zip(trainer.policy.lm.net.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, expected.grad, atol=1e-5, rtol=0)


def test_stock_sb3_acts_only_on_the_models_own_tokens():
    env = make_vec_env(Talk, 1, env_kwargs=env_kwargs())
    model = sb3.PPO(
        TextPolicy, env, n_steps=64, batch_size=64, n_epochs=1, policy_kwargs={"model": tiny.model()}, seed=0
    )
    completions = []

    def note(local, _):
        completions.extend(info["completion"] for info in local["infos"] if "completion" in info)
        return True

    model.learn(64, callback=note)
    sampled = [token for completion in completions for token in completion.token_ids]
    assert any(completion.tool_calls for completion in completions)
    assert model.rollout_buffer.actions.flatten()[: len(sampled)].tolist() == sampled


def test_a_config_takes_tools_from_a_file_to_its_workers(tmp_path):
    (tmp_path / "mine.py").write_text("async def look(word):\n    return 'bad good bad'\n")
    keys = {
        "model": {"name": tiny.model(), "tokenizer": tokenizer()},
        "data": {"train": ["a"], "chat": True},
        "rewards": [lambda tool_calls: tool_calls],
        "env": {"tools": f"{tmp_path}/mine.py:look", "n_envs": 4, "n_workers": 1, "max_turns": 2, "max_tool_output": 2},
        "run": {"iterations": 1, "output": tmp_path / "out", "tensorboard": False},
    }
    keys["env"] |= {"max_prompt_length": 8, "max_episode_length": 56}
    plan = Plan(Config.parse(keys))
    assert plan.encoder(plan.train[0]).ids == ids("g user : a <end> assistant :")
    rl4text.train(**keys)
    assert '"role": "tool", "name": "look", "content": "bad good..."' in (tmp_path / "out/rollouts/1.jsonl").read_text()


def test_generate_shows_the_tools_as_the_environment_does():
    env = Talk(**env_kwargs())
    model = {"name": tiny.model(), "tokenizer": env.tokenizer}
    policy = TextPolicy(env.observation_space, env.action_space, lambda _: 0.0, model=model)
    policy.chat_template_kwargs, shown = env.chat_template_kwargs, []
    policy.lm.net.get_input_embeddings().register_forward_pre_hook(lambda _, args: shown.append(args[0].tolist()))
    policy.generate([CHAT], max_new_tokens=1)
    assert [id for [row] in shown for id in row] == ids("g user : a <end> assistant :")


@pytest.mark.parametrize(
    ("architecture", "env", "message"),
    [
        ("t5", {"tools": [look]}, "t5 is an encoder-decoder model"),
        ("t5", {"id": Talk}, "t5 is an encoder-decoder model"),
        ("llama", {"args": {"tools": [look]}}, "belongs in env.tools"),
    ],
)
def test_a_config_that_cannot_work_is_refused(architecture, env, message):
    model = {"name": tiny.model(architecture), "tokenizer": tokenizer()}
    with pytest.raises(UsageError, match=message):
        Plan(Config.parse({"model": model, "data": {"train": ["a"]}, "rewards": [tiny.goodness], "env": env}))
