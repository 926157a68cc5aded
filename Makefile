PYTHON ?= python3
# Installed first, so that nothing else picks one. The version that the figures in docs/ were measured with.
TORCH ?= torch==2.13.0
DEVICE ?= cuda
BIN := .venv/bin
PYTEST := $(BIN)/pytest -q -rsfE
# Or each of the tests' many processes would compile torch again.
unexport PYTHONDONTWRITEBYTECODE
# Ray probes outside addresses, and torchrun listens on every interface.
LOOPBACK_ONLY := $(BIN)/python tools/loopback-only

# The tests' OpenEnv servers run in an environment of their own, as that package needs another version of mcp.
RL4TEXT_OPENENV ?= .venv-openenv
override RL4TEXT_OPENENV := $(abspath $(RL4TEXT_OPENENV))
export RL4TEXT_OPENENV

.PHONY: demo test test-slow openenv local-tests cluster-tests lint bench bench-slow gpu-check

demo: .venv/core
	$(BIN)/rl4text demo

# The tests on Ray and torchrun spend much of their time waiting, so they run beside the rest.
test: .venv/dev
	$(MAKE) --jobs 2 --keep-going --output-sync local-tests cluster-tests WHICH='not slow'

# Real models, and most of the tests on clusters. tests/README.md says what some tests need besides.
test-slow: .venv/dev openenv
	$(MAKE) --jobs 2 --keep-going --output-sync local-tests cluster-tests WHICH=slow

openenv: .venv/core
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python "$(RL4TEXT_OPENENV)"
	$(BIN)/uv pip install --quiet --python "$(RL4TEXT_OPENENV)/bin/python" 'openenv==0.10.*'

local-tests:
	$(PYTEST) -n 2 --dist worksteal -m '$(WHICH) and not cluster'

cluster-tests:
	if why=$$($(LOOPBACK_ONLY) true 2>&1); then $(LOOPBACK_ONLY) $(PYTEST) -m '$(WHICH) and cluster'; \
	else NOT_ISOLATED="$$why" $(PYTEST) -m '$(WHICH) and cluster'; fi

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Public data is downloaded, unless RL4TEXT_DATA names a folder that has it.
bench: .venv/dev
	$(BIN)/python benchmarks/training.py ppo grpo
	$(BIN)/python benchmarks/sampling.py many-turns long-context device-waits
	$(BIN)/python benchmarks/update.py
	$(BIN)/python benchmarks/host.py
	$(BIN)/python benchmarks/saves.py
	$(BIN)/python benchmarks/experts.py moe-lora
	$(BIN)/python benchmarks/many_episodes.py
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/env_step.py
	$(BIN)/python benchmarks/code_reward.py
	$(LOOPBACK_ONLY) $(BIN)/python benchmarks/reward_pool.py ray
	$(LOOPBACK_ONLY) $(BIN)/python benchmarks/agents.py

# These are the other workloads, most of which train a real model.
bench-slow: .venv/dev
	$(BIN)/python benchmarks/training.py long envs
	$(BIN)/python benchmarks/pairs.py
	$(BIN)/python benchmarks/features.py
	$(BIN)/python benchmarks/same_samples.py
	$(BIN)/python benchmarks/own_loop.py
	$(BIN)/python benchmarks/sampling.py uneven hybrid-turns
	$(BIN)/python benchmarks/waiting.py
	$(BIN)/python benchmarks/curriculum.py

# PARTS may name some of: paths algorithms memory speed. On a CPU, it takes its stand-ins from the tests.
gpu-check: $(if $(filter cpu,$(DEVICE)),.venv/dev,.venv/quantize)
	$(BIN)/python benchmarks/gpu_check.py $(DEVICE) $(PARTS)

.venv/core: setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile $(TORCH) uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable .
	touch $@

.venv/dev .venv/quantize: .venv/core
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable '.[$(@F)]'
	touch $@
