PYTHON ?= python3
BIN := .venv/bin
SERVERS := .venv-servers
OTHERS := $(SERVERS)/.installed .venv-agents/.packages .venv-verifiers/.packages
INSTALL := install --quiet $(INSTALL_OPTIONS)
JOBS ?= 2
# A file stays in one process, with its fixtures. In their own order, the long files come early.
PYTEST := $(BIN)/pytest --numprocesses=$(JOBS) --dist=loadfile --no-loadscope-reorder

.PHONY: install install-slow demo test test-slow test-exhaustive test-mix test-cuda lint

install: .venv/.installed

.venv/.installed: pyproject.toml requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip $(INSTALL) --requirement requirements.txt --editable '.[dev]'
	touch $@

# For the kernels' tests alone. On the path, it would slow the start of every process that has torch.
.venv/triton: | .venv/.installed
	$(BIN)/pip $(INSTALL) --no-deps --target $@ triton==3.7.1

$(SERVERS)/.installed: tests/servers/requirements.txt
	$(PYTHON) -m venv $(SERVERS)
	$(SERVERS)/bin/pip $(INSTALL) --no-deps --requirement $<
	touch $@

.venv-%/.packages: tests/packages/%.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip $(INSTALL) --no-deps --requirement $<
	touch $@

# GEM pins old versions of what we use, so these come without their requirements.
.venv/.gyms: .venv/.installed tests/envs/requirements.txt
	$(BIN)/pip $(INSTALL) --no-deps --ignore-requires-python -r tests/envs/requirements.txt
	touch $@

demo: install
	$(BIN)/rollover demo

test: lint .venv/triton
	$(PYTEST) -m 'not slow'

install-slow: $(OTHERS)

test-slow: .venv/triton .venv/.gyms $(OTHERS)
	$(PYTEST) -m 'slow and not exhaustive'

test-exhaustive: .venv/triton .venv/.gyms $(OTHERS)
	$(PYTEST) -m exhaustive

test-mix: install
	$(PYTEST) tests/envs/assignments

# EPISODES is a workload file. VLLM and SGLANG name the interpreters that have those servers.
test-cuda: install
	$(BIN)/python -m tests.benchmarks.gpu --episodes=$(or $(EPISODES),$(error name a workload file, as EPISODES=FILE))
	$(BIN)/pytest tests/inference/test_contract.py \
	  $(if $(VLLM),--vllm=$(VLLM)) $(if $(SGLANG),--sglang=$(SGLANG)) \
	  -k 'test$(if $(VLLM),, and not vllm)$(if $(SGLANG),, and not sglang)'

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
