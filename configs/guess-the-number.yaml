# SmolLM2 learns TextArena's GuessTheNumber. The game brings its prompts, and pays 1 for a win and less for a near miss.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {system: Answer with a number only.}
env:
  id: textarena:GuessTheNumber-v0
  args: {max_number: 9, max_turns: 2}
  max_turn_length: 6
  max_episode_length: 160
algorithm: {id: grpo, learning_rate: 3e-5}
eval: {limit: 96}
run: {iterations: 10, eval_every: 0, save_every: 0}
