PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CPU_VENV ?= .venv-cpu
OLDEST_VENV ?= .venv-oldest

.PHONY: demo test test-cpu-build test-oldest lint bench

demo: $(VENV)/package
	$(BIN)/python -m mxtensor demo

test: $(VENV)/group-test
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal

# A build of PyTorch without CUDA lacks some private names, so these tests run again on one.
test-cpu-build: $(CPU_VENV)/cpu-build
	$(CPU_VENV)/bin/python -c 'import sys, torch; torch.backends.cuda.is_built() and sys.exit("$(CPU_VENV) has a CUDA build of torch; delete it and run this again")'
	$(CPU_VENV)/bin/python -m pytest tests/test_private_api.py tests/dispatch/test_tensor_ops.py tests/dispatch/test_writes.py tests/tensor/test_storage.py

test-oldest: $(OLDEST_VENV)/oldest
	$(OLDEST_VENV)/bin/python -m pytest -n auto --maxprocesses 8 --dist worksteal

lint: $(VENV)/group-test $(VENV)/group-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/group-bench
	$(BIN)/python -m benchmarks

# Dependency groups need pip 25.1.
$(VENV)/package: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/group-%: $(VENV)/package
	$(BIN)/python -m pip install --quiet --group $*
	touch $@

# Each of these files is named after the group that its environment has.
$(CPU_VENV)/cpu-build $(OLDEST_VENV)/oldest: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet "pip>=25.1"
	$(@D)/bin/python -m pip install --quiet --group $(@F) --editable .
	touch $@
