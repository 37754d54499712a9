PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PIP = -W "ignore:Editable installation" -m pip install --quiet
INSTALL = $(BIN)/python $(PIP) --constraint constraints.txt --build-constraint constraints.txt

.PHONY: demo test lint benchmark pins

demo: $(VENV)/.package
	$(BIN)/python examples/demo.py

test: lint
	$(BIN)/python -m pytest -n 2 --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

BENCHMARKS = stores shuffling growth scale generating appending files pyprob_import \
	training inference vectorized two_moons large_models likelihood_free network_costs \
	refining reliability

benchmark: $(BENCHMARKS:%=benchmark-%)
	$(BIN)/python -m benchmarks.chart

benchmark-%: $(VENV)/.peers
	$(BIN)/python -m benchmarks.$*

# moto takes the newest boto3, and s3fs a narrow range of botocore. Left to find a pair, pip
# searches for many minutes, so s3fs goes in first and boto3 gets the version of its botocore.
pins: NEW = build/pins
pins:
	$(PYTHON) -m venv --clear --upgrade-deps $(NEW)
	$(NEW)/bin/python $(PIP) $$(grep '^torch==' constraints.txt) s3fs
	$(NEW)/bin/python $(PIP) $$($(NEW)/bin/pip freeze | sed -n 's/^botocore==/boto3==/p')
	$(NEW)/bin/python $(PIP) --editable ".[dev]"
	$(NEW)/bin/python tools/pin.py > $(NEW)/constraints.txt
	mv $(NEW)/constraints.txt constraints.txt
	rm -r $(NEW)

# torch goes in first and pinned, so that nothing else chooses a build of it.
$(VENV)/.package: setup.cfg constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python $(PIP) --constraint constraints.txt pip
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
