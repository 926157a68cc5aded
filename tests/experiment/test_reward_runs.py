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
