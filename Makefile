PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: run test test-gpu lint

# A whole search, retraining and test on digits. Add settings with ARGS="seed=1".
run: $(VENV)/.installed
	$(BIN)/python run.py $(ARGS)

# Many tests start a process. Where Python writes no bytecode, each would compile the package again.
test: $(VENV)/.installed-dev
	$(BIN)/python -m compileall -q fednas tests
	$(BIN)/python -m pytest --numprocesses=2 --dist=worksteal $(ARGS)

# Needs an NVIDIA GPU, and fails without one.
test-gpu: $(VENV)/.installed-dev
	FEDNAS_TEST_GPU=1 $(BIN)/python -m pytest --numprocesses=4 tests/gpu $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

$(BIN)/python:
	@$(PYTHON) -c "import sys; sys.exit(not (3, 11) <= sys.version_info[:2] < (3, 14))" || \
		{ echo "FedNAS needs Python 3.11, 3.12 or 3.13. Try: make PYTHON=python3.12"; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: requirements.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -r requirements.txt
	@touch $@

$(VENV)/.installed-dev: $(VENV)/.installed $(wildcard requirements/*.txt)
	$(BIN)/python -m pip install --quiet -r requirements/dev.txt
	@touch $@
