PYTHON ?= python3
# Installed first, so that nothing else picks one. The version that the figures in docs/ were measured with.
TORCH ?= torch==2.13.0
BIN := .venv/bin
# Ray probes outside addresses, and torchrun listens on every interface.
LOOPBACK_ONLY := ../shared/tools/loopback-only

.PHONY: demo test lint bench

demo: .venv/core
	$(BIN)/rl4text demo

test: .venv/dev
	$(BIN)/pytest -q -n 2 -m "not cluster"
	$(LOOPBACK_ONLY) $(BIN)/pytest -q -n 2 --dist loadfile -m cluster

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/dev
	$(BIN)/python benchmarks/env_step.py
	$(LOOPBACK_ONLY) $(BIN)/python benchmarks/reward_pool.py ray
	$(BIN)/python benchmarks/training.py
	$(BIN)/python benchmarks/scale.py

.venv/core: setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/dev: .venv/core
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
