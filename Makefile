PYTHON ?= python3
IMAGE ?= localhost/kvroute:dev
SGLANG_VERSION ?= 1.0.1
BIN := .venv/bin
FLOORS := .cache/floors
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
BUILD_INPUTS := pyproject.toml constraints.txt setup.py $(wildcard native/*)

.PHONY: demo test test-floors soak lint format generate image e2e e2e-full e2e-vllm e2e-sglang e2e-agents bench figures programs

# DEMO_FLAGS=--exit stops after the comparison.
demo: .venv/installed
	@$(BIN)/kvroute demo $(DEMO_FLAGS)

test: .venv/dev-installed programs
	$(BIN)/pytest

# The same tests with every dependency at the lowest release that pyproject.toml allows.
test-floors: programs
	$(PYTHON) -m venv --clear $(FLOORS)
	$(PYTHON) tests/floors.py >$(FLOORS)/floors.txt
	$(FLOORS)/bin/pip install --quiet --disable-pip-version-check --constraint $(FLOORS)/floors.txt \
	  --editable '.[dev]'
	$(FLOORS)/bin/pytest $(TESTS)

soak: .venv/dev-installed programs
	$(BIN)/pytest -m soak
	PYTHONPATH=tests $(BIN)/python -m simulation 10000

lint: .venv/dev-installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	e2e/lint.sh

format: .venv/dev-installed
	$(BIN)/ruff check --fix
	$(BIN)/ruff format

image:
	e2e/image.sh $(IMAGE)

e2e: .venv/dev-installed
	e2e/run.sh quick

e2e-full: .venv/dev-installed
	e2e/run.sh full

e2e-vllm: .venv/dev-installed programs
	PYTHON=$(PYTHON) e2e/vllm/install.sh
	$(BIN)/pytest -s e2e/vllm

# SGLANG_VERSION=0.5.23 runs the other release that we render for.
e2e-sglang: .venv/dev-installed programs
	PYTHON=$(PYTHON) e2e/sglang/install.sh $(SGLANG_VERSION)
	SGLANG_VERSION=$(SGLANG_VERSION) $(BIN)/pytest -s e2e/sglang

e2e-agents: .venv/dev-installed programs
	PYTHON=$(PYTHON) e2e/vllm/install.sh
	e2e/agents/run.sh

# TRACE names a Mooncake-format trace, and BENCH picks groups of rows.
bench: .venv/dev-installed programs
	$(BIN)/python -m benchmarks $(if $(TRACE),--trace $(TRACE)) $(BENCH)

# The simulated results in docs/reference/simulated-results.md, or those under the heading FIGURES.
figures: .venv/dev-installed
	$(BIN)/python docs/make_figures.py $(or $(TRACE),$(error set TRACE to conversation_trace.jsonl)) $(FIGURES)

generate: .venv/dev-installed
	$(BIN)/python -m kvroute_operator.schema
	$(BIN)/python docs/make_reference.py

programs:
	@tests/install-programs.sh

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: $(BUILD_INPUTS) | $(BIN)/pip
	@echo "Installing kvroute into .venv"
	$(INSTALL) --editable .
	@touch $@

.venv/dev-installed: $(BUILD_INPUTS) | $(BIN)/pip
	@echo "Installing kvroute and its test tools into .venv"
	$(INSTALL) --editable '.[dev]'
	@touch $@ .venv/installed
