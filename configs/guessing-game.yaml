# Three guesses at a number from 1 to 7, which is enough only for a player who heeds the hints.
# The game pays its own rewards, so there is no `rewards`.
# It has been run only for one step, with a tiny random model. guess-the-number.yaml is a similar game with a measured result.
model: HuggingFaceTB/SmolLM2-135M-Instruct
env:
  id: ../envs/guessing_game.py:GuessingGame
  args: {largest: 7}
  max_turns: 3
  n_envs: 32
  max_prompt_length: 64
  max_episode_length: 64
sampling: {stop: [".", "\n"]}  # Or the model would chat away the whole episode in its first turn.
algorithm: {id: grpo, learning_rate: 2e-5}
run: {iterations: 40, eval_every: 10}
