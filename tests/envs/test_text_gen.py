import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env as gymnasium_check
from stable_baselines3.common.env_checker import check_env as sb3_check

from rl4text import RewardError, Sample, Score, TextGenEnv, UsageError
from rl4text.rewards import Reward
from tests import tiny
from tests.tiny import END, EOS, GOOD, MARK, ids

CHAT = [{"role": "user", "content": "a"}]


def play(env, tokens, sample="a b"):
    env.reset(options={"sample": sample if isinstance(sample, Sample) else Sample(sample)})
    return [env.step(token) for token in tokens]


def visible(observation):
    return observation["input_ids"][observation["attention_mask"] == 1].tolist()


@pytest.mark.filterwarnings("error")
def test_it_passes_both_checkers():
    gymnasium_check(gymnasium.make("rl4text/TextGen-v0", **tiny.env_kwargs()).unwrapped)
    sb3_check(tiny.env())


def test_an_episode_that_ends_early_gets_its_reward():
    *early, (observation, reward, terminated, truncated, info) = play(tiny.env(), [GOOD, GOOD, EOS])
    assert [step[1:4] for step in early] == [(0, False, False)] * 2
    assert (reward, terminated, truncated) == (0.5, True, False)
    assert visible(observation) == [*ids("a b good good"), EOS]
    assert (info["prompt"], info["output"], info["score"]) == ("a b", " good good", Score(0.5))
    assert info["completion"].finished


def test_the_limit_is_a_scored_real_end():
    _, reward, terminated, truncated, info = play(tiny.env(), [GOOD] * 5)[-1]
    assert (reward, terminated, truncated, info["completion"].finished) == (1, True, False, False)


def test_observations_are_fresh_arrays():
    first, second = (step[0] for step in play(tiny.env(), [GOOD, GOOD]))
    assert visible(first) == ids("a b good")
    assert not any(np.shares_memory(first[key], second[key]) for key in first)


def test_special_tokens_stay_in_the_text_but_not_for_a_peers_function():
    seen = []

    def verl(solution_str):
        seen.append(solution_str)
        return 0

    info = play(tiny.env(reward_function=verl), [MARK, GOOD, EOS])[-1][-1]
    assert (info["output"].split(), seen[0].split()) == (["<mark>", "good"], ["good"])


def test_every_eos_of_the_generation_config_ends_the_episode(tmp_path):
    net = tiny.model()
    net.generation_config.eos_token_id = [EOS, END]
    net.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    *_, terminated, _, info = play(tiny.env(tokenizer=tmp_path), [GOOD, END])[-1]
    assert terminated
    assert info["output"].strip() == "good"


def test_it_can_run_past_eos_or_stop_on_a_text():
    assert [step[2] for step in play(tiny.env(terminate_on_eos=False), [EOS] * 5)] == [False] * 4 + [True]
    assert [step[2] for step in play(tiny.env(stop="bad ."), ids(". bad ."))] == [False, False, True]


def test_a_chat_goes_through_the_template():
    chat = [{"role": "user", "content": "a"}]
    observation, *_, info = play(tiny.env(), [GOOD, EOS], Sample(chat))[-1]
    assert visible(observation) == ids("user : a <end> assistant : good <eos>")
    assert list(info["completion"].messages) == [*chat, {"role": "assistant", "content": "good"}]


@pytest.mark.parametrize(("side", "kept"), [("left", "c d e"), ("right", "a b c")])
def test_a_long_prompt_is_cut_on_the_chosen_side_with_a_warning(side, kept):
    with pytest.warns(UserWarning, match="1 of 1 prompts are over 3 tokens"):
        env = tiny.env(samples=["a b c d e"], max_prompt_length=3, prompt_truncation_side=side)
    assert visible(env.reset()[0]) == ids(kept)


def test_sentencepiece_keeps_the_space_between_prompt_and_completion():
    env = tiny.env(tokenizer="google/flan-t5-small")
    hello, world, eos = env.tokenizer.encode("Hello world")
    env.reset(options={"sample": Sample("Hello"), "prompt_ids": [hello]})
    assert [env.step(token) for token in (world, eos)][-1][-1]["output"] == " world"


def test_text_is_decoded_only_at_the_end(monkeypatch):
    env, calls = tiny.env(max_episode_length=50), []
    decode = type(env.vocabulary).decode
    monkeypatch.setattr(
        type(env.vocabulary), "decode", lambda *args, **kwargs: calls.append(1) or decode(*args, **kwargs)
    )
    play(env, [GOOD] * 49)
    assert not calls
    env.step(GOOD)
    assert calls


def test_per_token_rewards_arrive_with_their_tokens():
    class Shaped(Reward):
        def __call__(self, completions):
            return [Score(10.0) for _ in completions]

        def per_token(self, completion):
            return len(completion.token_ids)

    assert [step[1] for step in play(tiny.env(reward_function=Shaped()), [GOOD, GOOD, EOS])] == [1, 2, 13]


@pytest.mark.parametrize(
    ("result", "cause"), [(lambda: 1 / 0, "1 / 0"), (lambda: np.nan, "nan"), (lambda: None, "None")]
)
def test_a_step_that_cannot_score_raises_with_the_sample(result, cause):
    with pytest.raises(RewardError, match=f"(?s){cause}.*prompt: 'a b'.*completion: ' good'"):
        play(tiny.env(reward_function=lambda completion: result()), [GOOD, EOS])


def test_a_subclass_makes_its_samples_and_keeps_notes():
    class Own(TextGenEnv):
        def make_sample(self, rng):
            self.state["word"] = word = str(rng.choice(tiny.WORDS))
            return Sample(word)

    env = Own(**tiny.env_kwargs(samples=[]))
    words = []
    for seed in 0, 1, 2, 0:
        env.reset(seed=seed)
        completion = env.step(EOS)[-1]["completion"]
        assert completion.state == {"word": completion.sample.prompt}
        words.append(completion.sample.prompt)
    assert words[0] == words[3] != words[1]


def test_misuse_is_named():
    with pytest.raises(UsageError, match="max_episode_length should be greater than or equal to 1"):
        tiny.env(max_episode_length=0)
    with pytest.raises(UsageError, match="no samples"):
        tiny.env(samples=[]).reset()
    with pytest.raises(UsageError, match="not a token id"):
        play(tiny.env(), [len(tiny.TOKENS)])
    with pytest.raises(gymnasium.error.ResetNeeded):
        play(tiny.env(), [EOS, GOOD])
    with pytest.raises(UsageError, match="math needs a ground truth"):
        tiny.env(reward_function="math")


@pytest.mark.parametrize(("mode", "kwargs"), [("sync", {}), ("async", {"context": "spawn"})])
def test_it_works_in_gymnasiums_vector_environments(mode, kwargs):
    envs = gymnasium.make_vec("rl4text/TextGen-v0", 2, mode, kwargs, **tiny.env_kwargs())
    envs.reset(seed=0)
    envs.step([GOOD, GOOD])
    _, rewards, terminated, _, infos = envs.step([EOS, GOOD])
    envs.close()
    assert (rewards.tolist(), terminated.tolist()) == ([0.25, 0], [True, False])
    assert infos["score"][0] == Score(0.25)


def test_samples_may_be_replaced_between_episodes():
    env = tiny.env()
    for word in tiny.WORDS * 3:
        env.samples = [Sample(word)]
        assert visible(env.reset()[0]) == ids(word)


def test_a_bare_tokenizer_of_the_tokenizers_library_will_do():
    env = tiny.env(tokenizer=tiny.tokenizer().backend_tokenizer, eos_token_ids=[EOS])
    assert play(env, [GOOD, EOS])[-1][1:3] == (0.25, True)


@pytest.mark.parametrize(
    ("prompt", "keys", "ends"),
    [(CHAT, {}, True), ("a", {}, False), (CHAT, {"stop_at_turn_end": False}, False)],
)
def test_a_chats_turn_ends_where_its_template_ends_one(prompt, keys, ends):
    env = tiny.env(samples=[Sample(prompt)], max_prompt_length=16, **keys)
    assert play(env, [GOOD, END], prompt)[-1][2] == ends
