PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
INSTALL = $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: demo test lint benchmark

demo: $(VENV)/.package
	$(BIN)/python examples/demo.py

test: lint
	$(BIN)/python -m pytest -n 2 --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

BENCHMARKS = stores shuffling growth scale generating appending files pyprob_import \
	training inference vectorized two_moons

benchmark: $(BENCHMARKS:%=benchmark-%)
	$(BIN)/python -m benchmarks.chart

benchmark-%: $(VENV)/.peers
	$(BIN)/python -m benchmarks.$*

# torch goes in first and pinned, so that nothing else chooses a build of it.
$(VENV)/.package: setup.cfg constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) torch
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.package
	$(INSTALL) --editable ".[dev]"
	touch $@

$(VENV)/.peers: $(VENV)/.dev benchmarks/requirements.txt
	$(INSTALL) -r benchmarks/requirements.txt
	$(INSTALL) --no-deps litdata sbibm
	touch $@
