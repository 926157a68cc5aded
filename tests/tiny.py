"""Tiny random models, with a tokenizer of a few words."""

import functools

from rl4text import Sample, TextGenEnv

WORDS = ["good", "bad", "a", "b", "c", "d", "e", "f", "g", "h", "user", "assistant", ":", "."]
TOKENS = ["<eos>", "<unk>", "<end>", "<mark>", *WORDS]
EOS, END, MARK, GOOD, BAD = (TOKENS.index(token) for token in ("<eos>", "<end>", "<mark>", "good", "bad"))
PADDED_VOCABULARY = 24
TEMPLATE = "{% for m in messages %}{{ m.role }} : {{ m.content }} <end> {% endfor %}assistant :"
PROMPTS = ["a", "b c", "d e f", "g h a b"]
ARCHITECTURES = ["gpt2", "llama", "qwen", "gemma", "t5"]


def goodness(completion):
    """The share of words that are "good"."""
    words = completion.split()
    return words.count("good") / max(len(words), 4)


def ids(text):
    return [TOKENS.index(word) for word in text.split()]


@functools.cache
def tokenizer():
    """Its pad token is its EOS."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.WordLevel({token: id for id, token in enumerate(TOKENS)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"eos_token": "<eos>", "pad_token": "<eos>", "unk_token": "<unk>"}
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, extra_special_tokens=["<end>", "<mark>"], chat_template=TEMPLATE, **special
    )


def model(architecture="gpt2", seed=0, **overrides):
    """With dropout, and in training mode, as a careless user would leave it."""
    import torch
    import transformers as hf

    common = {"vocab_size": PADDED_VOCABULARY, "eos_token_id": EOS, "pad_token_id": EOS, "bos_token_id": EOS}
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "initializer_range": 0.1}
    attention = {**sizes, "num_attention_heads": 4, "num_key_value_heads": 2, "attention_dropout": 0.3}
    bart = {
        f"{side}coder_{key}": n
        for side in ("en", "de")
        for key, n in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))
    }
    kind, settings = {
        "gpt2": (
            hf.GPT2Config,
            {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 64, "initializer_range": 0.05},
        ),
        "llama": (hf.LlamaConfig, attention),
        "qwen": (hf.Qwen3Config, {**attention, "head_dim": 8}),
        "qwen2": (hf.Qwen2Config, attention),
        "mistral": (hf.MistralConfig, {**attention, "sliding_window": 3}),
        "gemma": (hf.Gemma2Config, {**attention, "head_dim": 8, "sliding_window": 3, "final_logit_softcapping": 1.5}),
        "mamba": (hf.MambaConfig, {**sizes, "state_size": 4}),
        "gpt1": (hf.OpenAIGPTConfig, {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 64}),
        "t5": (
            hf.T5Config,
            {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": MARK},
        ),
        "bart": (hf.BartConfig, {"d_model": 32, **bart, "decoder_start_token_id": MARK, "forced_eos_token_id": None}),
    }[architecture]
    config = kind(**{**common, **settings, **overrides})
    torch.manual_seed(seed)
    return (hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM).from_config(config)


def env_kwargs(**overrides):
    samples = [Sample(prompt) for prompt in PROMPTS]
    limits = {"max_prompt_length": 6, "max_episode_length": 5}
    return {"reward_function": goodness, "samples": samples, **limits, **overrides} | (
        {} if "tokenizer" in overrides else {"tokenizer": tokenizer()}
    )


def env(**overrides):
    return TextGenEnv(**env_kwargs(**overrides))


def vec_env(n_envs=8, n_workers=0, wrapper=None, **overrides):
    from stable_baselines3.common.env_util import make_vec_env

    from rl4text import TextVecEnv

    return make_vec_env(
        TextGenEnv,
        n_envs,
        env_kwargs=env_kwargs(**overrides),
        wrapper_class=wrapper,
        vec_env_cls=TextVecEnv,
        vec_env_kwargs={"n_workers": n_workers},
    )


def trainer(id="ppo", net=None, env=None, model_keys=None, sampling=None, **keys):
    from rl4text import PPO, TextPolicy

    settings = {"name": model() if net is None else net, "precision": "float32", "device": "cpu", **(model_keys or {})}
    policy_kwargs = {"model": settings, "sampling": sampling}
    return PPO(TextPolicy, env or vec_env(), policy_kwargs=policy_kwargs, **{"id": id, "seed": 0, **keys})


def gather(trainer):
    """An iteration's batch, before any update."""
    from rl4text.agents.environment import EnvironmentAgent
    from rl4text.sb3.vec_env import environments_of
    from rl4text.training.schedule import Position

    return trainer.loop.batches(EnvironmentAgent(environments_of(trainer.env))).next(
        trainer.learner.state.iterations, Position(0, 1, 1)
    )


def learn(trainer, batch, done=0, total=1):
    """The rest of that iteration. Returns its metrics."""
    from rl4text.training.schedule import Position

    return trainer.loop.learn(batch, Position(done, total, 1 - done / total))


def annotated(trainer, batch=None):
    """The rows to learn from, with their advantages."""
    return trainer.algorithm.annotate((batch or gather(trainer)).kept, trainer.learner.passes)


def backward(trainer, rollouts, **keys):
    """Gives the policy the gradient of one of several updates, and returns its statistics."""
    from rl4text.training.passes import Passes
    from rl4text.training.update import Update

    algorithm, learner = trainer.algorithm.model_copy(update=keys), trainer.learner
    algorithm.take_logged()
    learner.policy.zero_grad()
    passes = Passes(learner.policy, learner.passes.frozen, algorithm.micro_batch_size)
    return Update(algorithm, passes).backward(rollouts.with_old_logp(rollouts.logp_BT))


def logprobs(trainer, rollouts):
    """Under the policy, by the update's pass."""
    return trainer.learner.passes.logprobs(trainer.learner.policy, rollouts)


def plain_logits(net, prompt, tokens):
    """TV: from the model's own forward pass, on this row alone."""
    import torch

    if net.config.is_encoder_decoder:
        decoder_ids = torch.tensor([[net.config.decoder_start_token_id, *tokens[:-1]]])
        return net(input_ids=torch.tensor([prompt]), decoder_input_ids=decoder_ids).logits[0]
    return net(input_ids=torch.tensor([[*prompt, *tokens[:-1]]])).logits[0, len(prompt) - 1 :]


def plain_logp(net, prompt, tokens, temperature=1.0):
    return (plain_logits(net, prompt, tokens) / temperature).log_softmax(-1)[range(len(tokens)), list(tokens)]


CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def byte_tokenizer(template=CHATML, **options):
    """One that can spell anything, a token a byte. `<think>` and the tool tags are added, but not special."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    tokens = ["<|im_end|>", "<|im_start|>", "<|endoftext|>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    backend = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, [("a", "b")]))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>", "extra_special_tokens": ["<|im_start|>"]}
    made = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **special | options)
    made.add_tokens([f"<{slash}{tag}>" for tag in ("think", "tool_call", "tool_response") for slash in ("", "/")])
    return made
