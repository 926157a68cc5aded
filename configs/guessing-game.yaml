# Three guesses at a number from 1 to 7, which is enough only for a player who heeds the hints.
# The game pays its own rewards, so there is no `rewards`.
model: HuggingFaceTB/SmolLM2-135M-Instruct
env:
  id: ../envs/guessing_game.py:GuessingGame
  args: {largest: 7}
  max_turns: 3
  n_envs: 32
  max_episode_length: 64
sampling: {stop: [".", "\n"]}  # Or the model would chat away the whole episode in its first turn.
algorithm: {id: grpo, learning_rate: 2e-5}
eval: {limit: 96}
run: {iterations: 15, eval_every: 0, save_every: 0}
