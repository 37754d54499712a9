PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PIP = -W "ignore:Editable installation" -m pip install --quiet
INSTALL = $(BIN)/python $(PIP) --constraint constraints.txt --build-constraint constraints.txt

.PHONY: demo check test test-oldest lint benchmark pins

demo: $(VENV)/.package
	$(BIN)/python examples/demo.py

test: lint
	$(BIN)/python -m pytest -n 2 --dist worksteal

QUICK_TESTS = trace storage/manifest storage/shelf loading/batch loading/reading \
	simulate/test_statements.py simulate/test_vectorized.py jobs/test_writer.py jobs/test_sort.py \
	format inference/test_posterior.py test_architecture.py

check: lint
	$(BIN)/python -m pytest -n 2 --dist worksteal $(QUICK_TESTS:%=tests/%)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

BENCHMARKS = stores waiting shuffling growth scale generating appending files pyprob_import ppx \
	training inference vectorized two_moons large_models likelihood_free network_costs \
	refining reliability amortized

benchmark: $(BENCHMARKS:%=benchmark-%)
	$(BIN)/python -m benchmarks.chart

benchmark-%: $(VENV)/.peers
	$(BIN)/python -m benchmarks.$*

# moto takes the newest boto3, and s3fs a narrow range of botocore. Left to find a pair, pip
# searches for many minutes, so s3fs goes in first and boto3 gets the version of its botocore.
MATCHING_BOTO3 = $$($(1)/bin/pip freeze | sed -n 's/^botocore==/boto3==/p')

pins: NEW = build/pins
pins:
	$(PYTHON) -m venv --clear --upgrade-deps $(NEW)
	$(NEW)/bin/python $(PIP) $$(grep '^torch==' constraints.txt) s3fs
	$(NEW)/bin/python $(PIP) $(call MATCHING_BOTO3,$(NEW))
	$(NEW)/bin/python $(PIP) --editable ".[dev]"
	$(NEW)/bin/python tools/pin.py > $(NEW)/constraints.txt
	mv $(NEW)/constraints.txt constraints.txt
	rm -r $(NEW)

# Between them, these use every package that has a lower bound, except sbi and BayesFlow.
OLDEST_TESTS = cli/test_commands.py format inference/test_posterior.py \
	inference/test_figures.py interop/arrays \
	interop/test_ppx.py interop/test_pyprob_training.py interop/test_pyro.py \
	interop/test_webdataset_import.py \
	jobs/executors/test_dask.py jobs/test_concurrency.py jobs/test_writer.py loading/batch \
	loading/test_statistics.py simulate/test_identity.py storage/fs trace/test_values.py

# BayesFlow needs a newer numpy and tqdm than the package does, so it is added afterwards.
# pandas 3, with which the tests write files, refuses the oldest zstandard.
test-oldest: OLD = build/oldest
test-oldest: AT_BOUNDS = $(OLD)/bin/python $(PIP) --constraint $(OLD)/bounds.txt
test-oldest:
	$(PYTHON) -m venv --clear $(OLD)
	$(OLD)/bin/python $(PIP) --constraint constraints.txt pip packaging
	$(OLD)/bin/python tools/oldest.py > $(OLD)/bounds.txt
	$(AT_BOUNDS) $$(grep '^torch==' constraints.txt) s3fs
	$(AT_BOUNDS) $(call MATCHING_BOTO3,$(OLD))
	$(AT_BOUNDS) --editable ".[dask,http,s3,gcs,ppx,pyprob,pyro,images,hdf5,zarr,plots]" duckdb \
		hypothesis "moto[server]" "pandas<3" pytest pytest-timeout scipy torchdata webdataset
	$(OLD)/bin/python -m pytest $(OLDEST_TESTS:%=tests/%)
	$(OLD)/bin/python $(PIP) $$(grep -E '^(torch|sbi|bayesflow)==' $(OLD)/bounds.txt)
	$(OLD)/bin/python -m pytest tests/interop/test_bayesflow.py tests/interop/test_sbi_page.py
	rm -r $(OLD)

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
