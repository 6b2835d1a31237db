PYTHON ?= $(shell command -v python3.11 || command -v python3)
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install demo test lint bench

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: $(INSTALLED)
	$(BIN)/ppo-gym train CartPole-v1
	$(BIN)/ppo-gym train ppo_gym/Sentiment-v0

test: $(INSTALLED)
	$(BIN)/pytest -q --numprocesses 2 --dist loadfile

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p ppo_gym

PEERS_baselines := stable-baselines3 sbx-rl==0.28.0 "gymnasium[mujoco]"
PEERS_trl-ppo := trl==1.12.0 peft
PEERS_trl-grpo := trl==1.20.0 peft

bench: $(INSTALLED) $(foreach peer,baselines trl-ppo trl-grpo,.peers/$(peer)/installed)
	$(BIN)/python experiments/benchmarks/speed/run.py $(CASES)

.peers/%/installed: constraints.txt
	$(PYTHON) -m venv .peers/$*
	.peers/$*/bin/python -m pip install --quiet --constraint constraints.txt $(PEERS_$*)
	touch $@
