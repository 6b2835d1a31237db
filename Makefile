PYTHON ?= $(shell command -v python3.11 || command -v python3.12 || command -v python3.13 || command -v python3)
BIN := .venv/bin
INSTALLED := .venv/installed

PIP_INSTALL := -m pip install --quiet --constraint constraints.txt
# Without cached bytecode, each process that a test starts would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-slow lint docs bench gpu-check sampler-check

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python $(PIP_INSTALL) --no-compile --no-deps torch uv  # pip may know of a build for this machine
	$(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt --editable ".[dev]"
	$(BIN)/python -c "import peft, ppo_gym.cli.train, ppo_gym.ppo"  # compiles just what is used
	touch $@

$(BIN)/ppo-gym: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python $(PIP_INSTALL) --editable .

demo: $(BIN)/ppo-gym
	$(BIN)/ppo-gym train CartPole-v1
	$(BIN)/ppo-gym train ppo_gym/Sentiment-v0

gpu-check: $(BIN)/ppo-gym
	$(BIN)/python $(PIP_INSTALL) hypothesis peft pytest
	$(BIN)/pytest -q tests/test_devices.py
	$(BIN)/python experiments/benchmarks/gpu_check.py

test: $(INSTALLED)
	$(BIN)/pytest -q --numprocesses 2 --dist loadfile -m "not slow"

test-slow: $(INSTALLED)
	$(BIN)/pytest -q -m slow

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p ppo_gym

docs: $(INSTALLED)
	$(BIN)/mkdocs build
	@echo "The site is in site/. To read and search it: python -m http.server --bind 127.0.0.1 -d site"

PEERS_baselines := stable-baselines3 sbx-rl==0.28.0 "gymnasium[mujoco]"
PEERS_trl-ppo := trl==1.12.0 peft
PEERS_trl-grpo := trl==1.20.0 peft
PEERS_rejax := rejax==0.1.3 gymnax==0.0.9

bench: $(INSTALLED) $(foreach peer,baselines trl-ppo trl-grpo rejax,.peers/$(peer)/installed)
	$(BIN)/python experiments/benchmarks/speed/run.py $(CASES)

sampler-check: $(INSTALLED) .peers/vllm/installed
	$(BIN)/python experiments/benchmarks/sampler/check.py .peers/vllm/bin/python $(CHECKS)

.peers/vllm/installed: experiments/benchmarks/sampler/install_vllm.py
	$(PYTHON) -m venv .peers/vllm
	.peers/vllm/bin/python $<
	touch $@

.peers/%/installed: constraints.txt
	$(PYTHON) -m venv .peers/$*
	.peers/$*/bin/python $(PIP_INSTALL) $(PEERS_$*)
	touch $@
