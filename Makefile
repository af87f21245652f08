PYTHON ?= python3
BIN := .venv/bin
SERVERS := .venv-servers

.PHONY: install demo test test-slow test-exhaustive test-mix test-cuda lint

install: .venv/.installed

.venv/.installed: pyproject.toml requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements.txt --editable '.[dev]'
	touch $@

$(SERVERS)/.installed: tests/servers/requirements.txt
	$(PYTHON) -m venv $(SERVERS)
	$(SERVERS)/bin/pip install --quiet --no-deps --requirement $<
	touch $@

# GEM pins old versions of what we use, so these come without their requirements.
.venv/.gyms: .venv/.installed tests/envs/requirements.txt
	$(BIN)/pip install --quiet --no-deps --ignore-requires-python -r tests/envs/requirements.txt
	touch $@

demo: install
	$(BIN)/rollover demo

test: lint
	$(BIN)/pytest -m 'not slow'

test-slow: .venv/.gyms $(SERVERS)/.installed
	$(BIN)/pytest -m 'slow and not exhaustive'

test-exhaustive: .venv/.gyms $(SERVERS)/.installed
	$(BIN)/pytest -m exhaustive

test-mix: install
	$(BIN)/pytest tests/assignments

# VLLM and SGLANG name the interpreters that have those servers. One that is not named is left out.
test-cuda: install
	$(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and "torch finds no GPU")'
	$(BIN)/pytest tests/engines tests/learn/test_trainer.py tests/distill \
	  --ignore=tests/engines/test_servers.py \
	  $(if $(VLLM),--vllm=$(VLLM)) $(if $(SGLANG),--sglang=$(SGLANG)) \
	  -k 'test$(if $(VLLM),, and not vllm)$(if $(SGLANG),, and not sglang)'
	$(BIN)/python -m tests.benchmarks.engine $(if $(VLLM),--vllm=$(VLLM))
	$(BIN)/python -m tests.benchmarks.retention --no-ray
	$(BIN)/python -m tests.benchmarks.trainer

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
