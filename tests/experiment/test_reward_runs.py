"""What a reward is told in a whole run, and what it may give back."""

import json

UNRULY = """
import random
def unruly(completions, trainer_state):
    loop = []
    loop.append(loop)
    extras = {"epoch": trainer_state.epoch, "epochs": trainer_state.num_train_epochs, "huge": 10**5000, "loop": loop}
    return [{"score": random.random(), **extras} for _ in completions]
def sees_tools(solution_str):
    return "42" in solution_str
"""


def test_a_random_reward_with_odd_extras_is_told_the_epoch_and_scores_alike_with_workers(project):
    project.add_code(UNRULY)
    dumps = []
    for n_workers in 0, 1:
        project.out = project.folder / f"out{n_workers}"
        project.train("rewards=project/mine.py:unruly", f"env.n_workers={n_workers}", f"run.output={project.out}")
        dumps.append(project.read("rollouts/4.jsonl") + project.read("evaluations/4.jsonl"))
    assert dumps[0] == dumps[1]
    assert len({row["score"] for row in dumps[0]}) == len(dumps[0])
    # Each iteration takes 8 prompts, and there are 6.
    assert [(row["extras"]["unruly/epoch"], row["extras"]["unruly/epochs"]) for row in dumps[0][7:9]] == [
        (3 * 8 / 6, 6),
        (4 * 8 / 6, 6),
    ]


def test_a_dumped_episode_is_scored_with_its_tools_results(project):
    project.add_code(UNRULY)
    project.write_rows([{"output": "call", "episode_text": "call 42"}, {"output": "call"}], "dump.jsonl")
    _, output, _ = project.run("score", "project/dump.jsonl", "--reward", "project/mine.py:sees_tools", "--workers", 0)
    assert [json.loads(line)["score"] for line in output.splitlines()] == [1, 0]


def test_under_grpo_an_evaluation_gives_a_list_function_one_prompt_a_call(project):
    project.add_code("def prompts_seen(prompts, completions): return [len(set(prompts))] * len(prompts)")
    reward = "project/mine.py:prompts_seen"
    project.train(f"rewards={reward}", f"metrics={reward}", "algorithm.id=grpo", "run.iterations=1")
    last = project.read("metrics.jsonl")[-1]
    assert last["eval/reward"] == last["eval/prompts_seen"] == 1


def test_rows_that_only_the_environment_pays_are_trained_on_and_a_when_that_matches_nothing_is_refused(project):
    project.add_code(
        "import rl4text\n"
        "class Pays(rl4text.TextGenEnv):\n"
        "    def reply(self, messages): return rl4text.Reply('', reward=self.sample.prompt == 'won', done=True)\n"
    )
    project.write_rows([{"prompt": prompt, "answer": prompt} for prompt in ("won", "lost", "other")])
    keys = "env.id=project/mine.py:Pays", "env.n_envs=3", "env.max_turn_length=2", "run.iterations=1", "data.eval=null"
    status, _, errors = project.run("train", project.config, *keys, "rewards.0.when.answer=ohter")
    assert status == 2 and "would never be used" in errors
    project.train(*keys, "rewards.0.when.answer=other")
    rows = {row["input"]: (row["score"], row["return"]) for row in project.read("rollouts/1.jsonl")}
    assert (rows["won"], rows["lost"]) == ((0, 1), (0, 0))
