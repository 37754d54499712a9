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

benchmark: $(VENV)/.dev
	$(INSTALL) -r benchmarks/requirements.txt
	$(INSTALL) --no-deps litdata
	$(BIN)/python -m benchmarks.stores
	$(BIN)/python -m benchmarks.generating
	$(BIN)/python -m benchmarks.chart

# torch goes in first and pinned, so that nothing else chooses a build of it.
$(VENV)/.package: setup.cfg constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) torch
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.package
	$(INSTALL) --editable ".[dev]"
	touch $@
