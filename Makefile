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

# A folder with a build of vLLM for a CPU, which is made if it is not there.
RL4TEXT_VLLM ?= .venv-vllm
override RL4TEXT_VLLM := $(abspath $(RL4TEXT_VLLM))
export RL4TEXT_VLLM
BUILD_VLLM := ../shared/tools/vllm-on-cpu

# The tests' OpenEnv servers run in an environment of their own, as that package needs another version of mcp.
RL4TEXT_OPENENV ?= .venv-openenv
override RL4TEXT_OPENENV := $(abspath $(RL4TEXT_OPENENV))
export RL4TEXT_OPENENV

.PHONY: demo test test-slow vllm openenv local-tests cluster-tests lint bench gpu-check

demo: .venv/core
	$(BIN)/rl4text demo

# The tests on Ray and torchrun spend much of their time waiting, so they run beside the rest.
test: .venv/dev
	$(MAKE) --jobs 2 --keep-going --output-sync local-tests cluster-tests WHICH='not slow'

# Real models, and most of the tests on clusters.
test-slow: .venv/dev vllm openenv
	$(MAKE) --jobs 2 --keep-going --output-sync local-tests cluster-tests WHICH=slow

# Where it cannot be built, the tests that need it say so, and the others still run.
# On a CPU with AVX-512's bfloat16, vLLM looks for the same kernels under the name _C.
vllm:
	-if [ -x $(BUILD_VLLM) ]; then $(BUILD_VLLM) "$(RL4TEXT_VLLM)" && \
	cd "$(RL4TEXT_VLLM)"/env/lib/python*/site-packages/vllm && ln -sf _C_AVX2.abi3.so _C.abi3.so; fi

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

bench: .venv/dev
	$(BIN)/python benchmarks/env_step.py
	$(LOOPBACK_ONLY) $(BIN)/python benchmarks/reward_pool.py ray
	$(BIN)/python benchmarks/code_reward.py
	$(BIN)/python benchmarks/curriculum.py
	$(BIN)/python benchmarks/pairs.py
	$(BIN)/python benchmarks/training.py
	$(BIN)/python benchmarks/own_loop.py
	$(BIN)/python benchmarks/sampling.py
	$(BIN)/python benchmarks/host.py
	$(BIN)/python benchmarks/update.py
	$(BIN)/python benchmarks/experts.py moe-lora
	$(BIN)/python benchmarks/waiting.py
	$(BIN)/python benchmarks/many_episodes.py
	$(BIN)/python benchmarks/scale.py
	$(LOOPBACK_ONLY) $(BIN)/python benchmarks/agents.py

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
