"""Training through a real vLLM server. The expected values come from transformers' plain forward pass."""

import contextlib
import itertools
import json
import threading
import time
from pathlib import Path
from statistics import fmean

import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from rl4text import PPO, Reply, Rollouts, RunError, Sample, TextGenEnv, TextVecEnv, UsageError
from tests import tiny
from tests.agents.endpoint import plain
from tests.experiment.conftest import Project
from tests.experiment.test_torchrun import TRAIN, torchrun
from tests.sampling import servers
from tests.sampling.servers import DROP, is_sample, llama
from tests.training.test_episodes import CODE, tokenizer
from tests.training.test_staleness import watched

pytestmark = [pytest.mark.cluster, pytest.mark.slow]

LORA = {"lora": {"r": 4, "lora_alpha": 16}}
both_ways = pytest.mark.parametrize("model_keys", [{}, LORA], ids=["whole", "lora"])


@pytest.fixture(scope="module")
def running(vllm_serve, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    with servers.serving(vllm_serve, servers.save(llama(), folder / "model"), folder / "log") as server:
        yield server


@pytest.fixture
def server(running):
    running.forget()
    return running


@pytest.fixture
def proxy(server):
    with contextlib.ExitStack() as stack:
        yield lambda fault=lambda *_: None: stack.enter_context(servers.Proxy(server, fault))


@pytest.fixture
def project(server, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    project = Project(tmp_path, server.model, capsys)
    sampling = f"sampling: {{engine: vllm, url: '{server.url}', weights_folder: sent}}\n"
    project.config.write_text(project.config.read_text() + sampling)
    return project


def trainer(url, model_keys=None, sampling=None, id="grpo", net=None, env=None, **keys):
    keys = {"learning_rate": 0.02, **({"group_size": 4} if id == "grpo" else {}), **keys}
    sampling = {"engine": "vllm", "url": url, **(sampling or {})}
    return tiny.trainer(id, net or llama(), env, model_keys, sampling, **keys)


def rows_of(rollouts):
    lengths = rollouts.length_B.tolist()
    return [
        (prompt, rollouts.token_ids_BT[row, : lengths[row]].tolist()) for row, prompt in enumerate(rollouts.prompt_ids)
    ]


@torch.no_grad()
def plain_logits(net, prompt, tokens):
    """Without the ids that the tokenizer lacks."""
    return tiny.plain_logits(net, list(prompt), tokens)[:, : len(tiny.TOKENS)]


def assert_sampled_by_the_recorded_weights(seen):
    """The learning rate is so high that any other step's weights would be far off."""
    for batch in seen.batches:
        rollouts = batch.sampled
        for row, (prompt, tokens) in enumerate(rows_of(rollouts)):
            logp_NTV = torch.stack([plain_logits(net, prompt, tokens) for net in seen.nets]).log_softmax(2)
            own_T, version_T = (column[row, : len(tokens)] for column in (rollouts.trained_BT, rollouts.version_BT))
            expected_T = logp_NTV[version_T, range(len(tokens)), tokens]
            torch.testing.assert_close(
                rollouts.sampler_logp_BT[row, : len(tokens)][own_T], expected_T[own_T], atol=1e-4, rtol=0
            )
    first, last = (plain_logits(net, [4], [5, 6, 7]) for net in (seen.nets[0], seen.nets[-1]))
    assert (first - last).abs().max() > 0.05


def tokens_of(seen):
    return [rows_of(batch.sampled) for batch in seen.batches]


@pytest.mark.parametrize("keys", [["algorithm.learning_rate=3e-3"], ["model.lora.r=8", "algorithm.learning_rate=3e-2"]])
def test_a_run_learns_through_the_server_and_leaves_nothing_behind(project, server, keys):
    project.train("algorithm.id=grpo", "env.n_envs=16", "run.iterations=12", "run.eval_every=12", "eval.n=8", *keys)
    start, *steps = project.read("metrics.jsonl")
    assert start["eval/reward"] < 0.15 and steps[-1]["eval/reward"] > 0.5
    assert all(abs(line["sampler/kl"]) < 1e-6 and line["entropy"] > 0 for line in steps)
    assert list(Path("sent").iterdir()) == server.adapters() == []

    server.forget()
    status, output, errors = project.run("eval", project.out, "sampling.engine=vllm")
    assert (status, json.loads(output)["eval/reward"]) == (0, steps[-1]["eval/reward"]), errors
    assert server.ask("/weight_info").json() != {"weight_version": "default"}


def test_the_users_own_agent_trains_through_the_server(project):
    limits = "env.max_prompt_length=40", "env.max_episode_length=40"
    project.train(f"env.agent={plain.__file__}:summarising", "algorithm.id=grpo", "run.iterations=2", *limits)
    for line in project.read("metrics.jsonl")[1:]:
        assert (line["turns/mean"], line["segments/mean"], line["reward/failed"]) == (3, 2, 0)
        assert abs(line["sampler/kl"]) < 1e-6 < line["entropy"]


@both_ways
@pytest.mark.parametrize("ahead", [0, 1])
def test_a_row_is_sampled_by_the_weights_that_it_records(proxy, model_keys, ahead):
    seen = watched(trainer((between := proxy()).url, model_keys, max_staleness=ahead), 3)
    assert_sampled_by_the_recorded_weights(seen)
    staleness = [metrics["sampler/staleness"] for metrics in seen.metrics]
    assert staleness[0] == 0 and max(staleness) <= ahead and (staleness[1] > 0) == bool(ahead)
    assert [metrics["sampler/kl"] > 1e-4 for metrics in seen.metrics] == [lag > 0 for lag in staleness]
    routes = [route for route, _ in between.seen]
    assert [routes.count("/collective_rpc"), routes.count("/v1/load_lora_adapter")] == (
        [0, 3] if model_keys else [3, 0]
    )


@both_ways
def test_new_weights_go_in_while_turns_are_under_way_and_no_token_is_sampled_twice(proxy, model_keys):
    def count(_, body, forward):
        answer = forward()
        if is_sample(body):
            counts.append(len(answer[1]["choices"][0]["token_ids"] or ()))
        return answer

    counts, sampling = [], {"min_new_tokens": 200, "max_batch": 6}
    env = tiny.vec_env(4, max_episode_length=200)
    seen = watched(trainer(proxy(count).url, model_keys, sampling, env=env, max_staleness=1), 4)
    rollouts = Rollouts.concat([batch.sampled for batch in seen.batches])
    assert (rollouts.version_BT[:, 0] < rollouts.version_BT[:, -1]).any()
    assert sum(counts) == rollouts.trained_BT.sum() == 16 * 200
    for row, (prompt, tokens) in enumerate(rows_of(rollouts)):
        logits_NTV = torch.stack([plain_logits(net, prompt, tokens) for net in seen.nets])
        logits_NTV[..., tiny.EOS] = -torch.inf
        expected_T = logits_NTV.log_softmax(2)[rollouts.version_BT[row], range(200), tokens]
        torch.testing.assert_close(rollouts.sampler_logp_BT[row], expected_T, atol=2e-4, rtol=0)


def test_center_gets_the_servers_likeliest_tokens(server):
    seen = watched(trainer(server.url, correction="center"), 1)
    rollouts = seen.batches[0].sampled
    for row, (prompt, tokens) in enumerate(rows_of(rollouts)):
        top = plain_logits(seen.nets[0], prompt, tokens).log_softmax(1).topk(8)
        assert rollouts.top_ids_BTK[row, : len(tokens)].tolist() == top.indices.tolist()
        torch.testing.assert_close(rollouts.top_logp_BTK[row, : len(tokens)], top.values, atol=1e-4, rtol=0)
    assert seen.metrics[0]["sampler/masked"] == 0 < seen.metrics[0]["grad_norm"]


def test_a_server_with_an_api_key_gets_it_from_vllms_own_variable(proxy, monkeypatch):
    guarded = proxy()
    guarded.api_key = "sesame"
    with pytest.raises(UsageError, match=r"needs its API key\. Set VLLM_API_KEY"):
        watched(trainer(guarded.url), 1)
    monkeypatch.setenv("VLLM_API_KEY", "sesame")
    assert_sampled_by_the_recorded_weights(watched(trainer(guarded.url), 2))


def test_a_revision_that_the_server_cannot_load_again_is_refused(server):
    watched(trainer(server.url), 1)
    pinned = {"name": server.model, "args": {"revision": "v1"}, **LORA}
    assert "cannot load model.args.revision again" in refusal(trainer(server.url, pinned))


@pytest.mark.parametrize(("lora", "sampling"), [({"use_dora": True}, {}), ({}, {"merge_lora": True})])
def test_an_adapter_that_vllm_is_not_to_load_is_merged(proxy, lora, sampling):
    assert_sampled_by_the_recorded_weights(watched(trainer((between := proxy()).url, {"lora": lora}, sampling), 2))
    assert "/v1/load_lora_adapter" not in dict(between.seen)


def test_top_k_top_p_and_a_least_length_are_not_mistaken_for_drift(server):
    def advantage(rollouts):
        trained.append(rollouts)
        return rollouts.advantages_BT

    trained, sampling = [], {"temperature": 0.7, "top_k": 8, "top_p": 0.8, "min_new_tokens": 3}
    made = trainer(server.url, sampling=sampling, id="ppo", advantage=advantage, env=tiny.vec_env(16))
    torch.nn.init.constant_(made.policy.value_head.bias, 0.25)
    seen = watched(made, 1)
    (rollouts,), net, entropies = trained, seen.nets[0], []
    for row, (prompt, tokens) in enumerate(rows_of(rollouts)):
        cut_TV, places = plain_logits(net, prompt, tokens) / 0.7, (range(len(tokens)), tokens)
        cut_TV[:3, tiny.EOS] = -torch.inf
        cut_T = TopPLogitsWarper(0.8)(None, TopKLogitsWarper(8)(None, cut_TV)).log_softmax(1)[places]
        whole_TV = (tiny.plain_logits(net, prompt, tokens).detach() / 0.7).log_softmax(1)
        torch.testing.assert_close(rollouts.sampler_logp_BT[row, : len(tokens)], cut_T, atol=1e-4, rtol=0)
        torch.testing.assert_close(
            rollouts.untruncated_logp_BT[row, : len(tokens)], whole_TV[places], atol=1e-4, rtol=0
        )
        assert (cut_T - whole_TV[places]).min() > 0.05
        entropies += torch.distributions.Categorical(logits=whole_TV).entropy().tolist()
    assert seen.metrics[0]["sampler/kl"] == pytest.approx(0, abs=1e-6)
    assert seen.metrics[0]["entropy"] == pytest.approx(fmean(entropies), abs=1e-4)
    assert rollouts.values_BT[rollouts.trained_BT].unique().tolist() == [0.25]


@pytest.mark.parametrize(("shift", "weight"), [(0, 1), (0.5, 0.6065), (-0.2, 1.2214), (-2, 2)])
def test_the_loss_is_weighted_by_old_over_the_samplers_up_to_the_cap(proxy, shift, weight):
    def shifted(_, body, forward):
        if is_sample(body):
            status, answer = forward()
            logprobs = answer["choices"][0]["logprobs"]
            logprobs["token_logprobs"] = [value + shift for value in logprobs["token_logprobs"]]
            return status, answer
        return None

    made = trainer(proxy(shifted).url, sampling={"top_k": 3}, advantage=lambda rows: torch.ones(len(rows)))
    assert watched(made, 1).metrics[0]["loss"] == pytest.approx(-weight, abs=1e-3)


class Talk(TextGenEnv):
    def reply(self, messages):
        return Reply("h")


def test_greedy_episodes_of_several_turns_are_those_of_the_built_in_sampler(server):
    def episodes(**engine):
        samples = [Sample([{"role": "user", "content": prompt}]) for prompt in tiny.PROMPTS]
        keys = tiny.env_kwargs(samples=samples, max_prompt_length=12, max_episode_length=48, max_turns=3)
        env = TextVecEnv([lambda: Talk(**keys, max_turn_length=6, eos_token_ids=[tiny.END])] * 4, n_workers=0)
        sampling = {"temperature": 0, "min_new_tokens": 2, **engine}
        return watched(tiny.trainer("ppo", llama(), env, sampling=sampling), 1)

    seen = episodes(engine="vllm", url=server.url)
    theirs, ours = seen.batches[0].sampled, episodes().batches[0].sampled
    assert seen.metrics[0]["sampler/kl"] < 1e-6  # EOS is banned at the start of every turn.
    assert rows_of(theirs) == rows_of(ours) and theirs.trained_BT.equal(ours.trained_BT)
    assert (theirs.trained_BT.int().diff() == 1).sum(1).tolist() == [2] * 4


def test_tools_are_called_while_sampling_runs_ahead(project):
    tokenizer().save_pretrained("with-calls")
    project.add_code(CODE)
    env = {"tools": "mine.py:look", "id": "mine.py:Talk", "max_turns": 3, "max_episode_length": 56, "n_workers": 1}
    keys = [f"env.{key}={value}" for key, value in env.items()] + ["model.tokenizer=with-calls", "data.chat=true"]
    project.train(*keys, f"env.args.eos_token_ids={tiny.ids('d e f')}", "algorithm.max_staleness=1", "run.iterations=2")
    steps = project.read("metrics.jsonl")[1:]
    assert all(line["tools/calls"] > 0 and line["turns/mean"] > 1 and not line["reward/failed"] for line in steps)
    assert steps[0]["sampler/kl"] < 1e-6 < steps[1]["sampler/kl"]


def test_sft_sends_its_weights_only_for_evaluations(project, proxy):
    keys, between = ["algorithm.id=sft", "eval.sampling.temperature=0"], proxy()
    project.train(*keys, f"sampling.url={between.url}")
    project.train(*keys, "sampling.engine=builtin", "run.output=builtin")
    theirs, ours = (project.read(f"{run}/evaluations/4.jsonl") for run in (".", "../builtin"))
    assert [row["output"] for row in theirs] == [row["output"] for row in ours]
    assert [route for route, _ in between.seen].count("/collective_rpc") == 3  # At steps 0, 2 and 4.


def test_a_turn_ends_at_its_first_stop_text_also_where_the_server_stops_elsewhere(proxy):
    def hasty(_, body, forward):
        if is_sample(body):
            body["max_tokens"] = min(3, body["max_tokens"])

    stop = ["good", "bad", "user", "<mark>", ":", "f"]  # vLLM takes four.
    seen = watched(trainer(proxy(hasty).url, sampling={"stop": stop}, env=tiny.vec_env(32, max_episode_length=9)), 2)
    assert_sampled_by_the_recorded_weights(seen)
    rows, ends = [tokens for batch in tokens_of(seen) for _, tokens in batch], {tiny.EOS, *tiny.ids(" ".join(stop))}
    assert all(ends.isdisjoint(tokens[:-1]) and (tokens[-1] in ends or len(tokens) == 9) for tokens in rows)
    assert {tokens[-1] for tokens in rows} >= ends and max(map(len, rows)) > 3


@pytest.mark.parametrize("keys", [[], ["model.lora.r=4"]], ids=["whole", "lora"])
def test_a_run_resumes_at_another_address_after_another_run_has_used_the_server(project, proxy, keys):
    project.train(*keys, "run.output=whole")
    project.train(*keys, "run.iterations=2")
    project.train("run.output=other", "run.seed=1", "run.iterations=2", "algorithm.learning_rate=0.05")
    project.train(*keys, "--resume", f"sampling.url={proxy().url}/v1", "sampling.weights_folder=elsewhere")
    resumed, whole = project.read("rollouts/4.jsonl"), project.read("../whole/rollouts/4.jsonl")
    assert [row["output"] for row in resumed] == [row["output"] for row in whole]
    assert all(line["sampler/kl"] < 1e-6 for line in project.read("metrics.jsonl")[1:])


@both_ways
@pytest.mark.parametrize("blow", ["has restarted", "was used by another run"])
def test_weights_that_are_lost_in_the_middle_of_an_iteration_are_sent_again(
    server, proxy, model_keys, blow, tmp_path, caplog
):
    def strike(_, body, forward):
        with lock:
            if is_sample(body) and next(count) == 12:
                server.forget() if blow == "has restarted" else server.load(other, "theirs")

    other, count, lock = servers.save(llama(1), tmp_path), itertools.count(), threading.Lock()
    undisturbed = watched(trainer(server.url, model_keys), 3)
    seen = watched(trainer(proxy(strike).url, model_keys), 3)
    assert_sampled_by_the_recorded_weights(seen)
    assert tokens_of(seen) == tokens_of(undisturbed) and blow in caplog.text


@both_ways
def test_a_slow_start_and_dropped_requests_change_nothing(server, proxy, model_keys, caplog):
    def flaky(route, body, forward):
        if (
            number := next(counts.setdefault((route, is_sample(body)), itertools.count()))
        ) < 10 and route == "/weight_info":
            return DROP
        if is_sample(body) and number == 9 and not model_keys:
            time.sleep(12)
        if number == 1 or (is_sample(body) and number % 5 == 0):
            return next(faults)(forward)
        return None

    def aborted(forward):
        status, answer = forward()
        for choice in answer.get("choices", ()):
            choice["finish_reason"] = "abort"
        return status, answer

    counts, failure = {}, {"error": {"message": "EngineDeadError"}}
    faults = itertools.cycle(
        [lambda _: DROP, lambda forward: forward() and DROP, lambda _: (503, {}), lambda _: (500, failure), aborted]
    )
    undisturbed = watched(trainer(server.url, model_keys), 3)
    seen = watched(trainer(proxy(flaky).url, model_keys, {"max_wait": 10}), 3)
    assert_sampled_by_the_recorded_weights(seen)
    assert tokens_of(seen) == tokens_of(undisturbed) and "Waiting for the vLLM server" in caplog.text


@both_ways
def test_several_servers_share_the_requests_and_one_may_go_and_come_back(proxy, model_keys):
    def watch(rollouts):
        shares.append([len(one.samples) for one in (first, second)])
        if len(shares) == 2:
            time.sleep(2.5)  # It is tried again every two seconds.
        return rollouts.advantages_BT

    shares, first = [], proxy()
    second = proxy(lambda *_: DROP if len(shares) == 1 else None)
    seen = watched(trainer([first.url, second.url], model_keys, advantage=watch), 3)
    assert_sampled_by_the_recorded_weights(seen)
    assert shares == [[4, 4], [12, 4], [16, 8]]


def test_a_server_that_stays_away_ends_the_run_with_its_steps_saved(project, proxy):
    gone = proxy(lambda *_: DROP if (project.out / "rollouts/3.jsonl").exists() else None)
    status, _, errors = project.run("train", project.config, f"sampling.url={gone.url}", "sampling.max_wait=5")
    assert status == 1 and "sampling.max_wait" in errors and "Step 3 of 4 is saved" in errors
    project.train("--resume")


def test_a_server_that_another_run_keeps_taking_is_given_up(server, proxy):
    def take(_, body, forward):
        if is_sample(body):
            server.ask("/update_weight_version", {"new_version": "theirs"})

    with pytest.raises(RunError, match="Another run is using"):
        watched(trainer(proxy(take).url), 1)


def refusal(made):
    with pytest.raises(UsageError, match=r"Start it with:\nVLLM_SERVER_DEV_MODE=1 .*vllm serve ") as caught:
        watched(made, 3)
    return str(caught.value)


@pytest.mark.parametrize(
    ("model", "model_keys", "words"),
    [
        ({"seed": 1}, LORA, "has another model, or has not taken the weights of step 0"),
        ({"rms_norm_eps": 0.1}, {}, "has another model, or has not taken the weights of step 0"),
        ({"intermediate_size": 32}, {}, "its intermediate_size is 64, and the policy's 32"),
        ({}, {"lora": {"r": 12}}, "has --max-lora-rank 8, and the adapter's rank is 12"),
    ],
)
def test_the_wrong_model_is_refused_and_the_server_stays_usable(server, model, model_keys, words):
    assert words in refusal(trainer(server.url, model_keys, net=llama(**model)))
    watched(trainer(server.url), 1)


def test_another_vocabulary_is_refused_where_the_servers_model_is_unknown_here(proxy):
    def renamed(route, _, forward):
        if route == "/v1/models":
            status, answer = forward()
            answer["data"][0]["root"] = "/only/on/its/machine"
            return status, answer
        return None

    assert "vocabulary is not of 20 tokens" in refusal(trainer(proxy(renamed).url, net=llama(vocab_size=20)))


def test_too_short_a_context_is_refused(server):
    message = refusal(trainer(server.url, env=tiny.vec_env(max_episode_length=300)))
    assert "has --max-model-len 256" in message and "--max-model-len 306" in message


def without_route(name):
    return lambda route, *_: (404, {"detail": "Not Found"}) if route == name else None


def with_config(edit):
    def fault(route, _, forward):
        if route.startswith("/server_info"):
            status, answer = forward()
            edit(answer["vllm_config"])
            return status, answer
        return None

    return fault


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (without_route("/weight_info"), "They need VLLM_SERVER_DEV_MODE=1"),
        (without_route("/v1/load_lora_adapter"), "lacks VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"),
        (with_config(lambda config: config.update(lora_config=None)), "lacks --enable-lora"),
        (with_config(lambda config: config["model_config"].update(logprobs_mode="raw_logprobs")), "lacks --logprobs"),
        (lambda *_: (200, "Welcome"), "does not answer as vLLM 0.32 does"),
    ],
)
def test_a_missing_flag_is_refused(proxy, fault, words):
    assert words in refusal(trainer(proxy(fault).url, LORA))


def test_a_folder_that_the_server_does_not_see_is_refused(proxy, tmp_path):
    def elsewhere(route, body, _):
        if route == "/v1/load_lora_adapter":
            body["lora_path"] = str(tmp_path / "absent")

    assert "sampling.weights_folder must name one" in refusal(trainer(proxy(elsewhere).url, LORA))


def test_an_update_that_the_server_did_not_take_is_refused(proxy):
    count = itertools.count()
    deaf = proxy(lambda route, *_: (200, {}) if route == "/collective_rpc" and next(count) else None)
    assert "has not taken the weights of step 1" in refusal(trainer(deaf.url))


def test_a_stale_prefix_cache_is_refused(proxy):
    def unsalted(route, body, _):
        (body or {}).pop("cache_salt", None)
        return (200, {"success": True}) if route == "/reset_prefix_cache" else None

    env = tiny.vec_env(max_prompt_length=160)  # The cache holds only whole blocks, of 128 tokens.
    assert "stale prefix cache" in refusal(trainer(proxy(unsalted).url, env=env))


def test_what_a_run_saved_opens_without_the_server(project, proxy):
    between = proxy()
    project.train(f"sampling.url={between.url}", "run.iterations=1")
    between.seen.clear()
    on_its_own = ["eval", project.out, "sampling.engine=builtin"]
    for command in ["generate", project.out, "a"], ["export", project.out, "exported"], on_its_own:
        assert project.run(*command)[0] == 0
    PPO.load(project.out / "checkpoints/1", tiny.vec_env(max_prompt_length=8)).learn(1)
    project.train("--resume", "run.iterations=2", "sampling.engine=builtin")
    assert between.seen == []
    texts = [path for folder in ("exported", "out/checkpoints") for path in Path(folder).rglob("*") if path.is_file()]
    assert not any(between.url.encode() in path.read_bytes() for path in texts)

    asked = {"sampling": {"engine": "vllm", "url": between.url}}
    PPO.load(project.out / "checkpoints/1", tiny.vec_env(max_prompt_length=8), policy_kwargs=asked).learn(1)
    assert len(between.samples) == 8


@pytest.mark.parametrize("model", [[], ["model.lora.r=4"]], ids=["whole", "lora"])
def test_two_shards_sample_what_one_process_does_send_each_update_once_and_outlast_a_restart(
    project, server, proxy, model
):
    def restart(_, body, forward):
        with lock:
            if is_sample(body) and (project.out / "rollouts/3.jsonl").exists() and next(count) == 2:
                loads.append(sum(route in ("/collective_rpc", "/v1/load_lora_adapter") for route, _ in between.seen))
                server.forget()

    keys, loads, count, lock = ["algorithm.adam_eps=1e-3", *model], [], itertools.count(), threading.Lock()
    project.train(*keys, "run.output=one")
    between = proxy(restart)
    with torchrun(2, *TRAIN, project.config, *keys, "model.shard=true", f"sampling.url={between.url}") as process:
        errors = process.communicate(timeout=400)[1]
    assert (process.returncode, loads) == (0, [4]), errors
    for name in "rollouts/4.jsonl", "evaluations/4.jsonl":
        assert [row["output"] for row in project.read(name)] == [
            row["output"] for row in project.read(f"../one/{name}")
        ]
    assert all(line["sampler/kl"] < 1e-6 for line in project.read("metrics.jsonl")[1:])
