# Each target sets up what it needs, in a virtual environment of its own.
PYTHON ?= python3
VENV ?= .venv
TESTS ?= not slow
BIN := $(VENV)/bin
INSTALL ?= $(BIN)/python -m pip install --quiet

.PHONY: demo test lint bench gpu-check

demo: $(VENV)/.core
	$(BIN)/python examples/demo.py

# `make test TESTS=` runs the slow tests too.
test: $(VENV)/.test
	@# Tests start hundreds of interpreters, which may be told to write no bytecode themselves.
	@$(BIN)/python -m compileall -q tracekit plugins conformance benchmarks tests
	@# The two workers fill both cores, so more threads for linear algebra would only wait.
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist worksteal -m "$(TESTS)"

lint: $(VENV)/.lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

HIERARCHY_SAMPLERS := auto,stan,stan+noncentred,nutpie-diag,nutpie-diag+noncentred

# About four hours on two cores. docs/development.md describes the two folders of data.
bench: $(VENV)/.bench
	$(BIN)/python benchmarks/compare.py --chart docs/memory.svg
	$(BIN)/python benchmarks/sinks.py "$${TMPDIR:-/tmp}"
	$(BIN)/python benchmarks/against_commit.py 9618ee1
	$(if $(TRACEKIT_REFERENCE_POSTERIORS),$(BIN)/python benchmarks/efficiency.py)
	$(BIN)/python benchmarks/efficiency.py --samplers $(HIERARCHY_SAMPLERS) --models funnels,hierarchies
	$(BIN)/python benchmarks/exactness.py
	$(BIN)/python benchmarks/correctness.py orbits
	$(BIN)/python benchmarks/verdict.py false-alarms
	$(BIN)/python benchmarks/verdict.py cost
ifdef TRACEKIT_HARD_POSTERIORS
	$(BIN)/python benchmarks/efficiency.py --samplers $(HIERARCHY_SAMPLERS) --models hard
	$(BIN)/python benchmarks/correctness.py stranded
	$(BIN)/python benchmarks/correctness.py agreement
endif

gpu-check: $(VENV)/.test $(VENV)/.cuda
	TRACEKIT_NEEDS_GPU=1 $(BIN)/python -m pytest tests/gpu
	$(BIN)/python benchmarks/compare.py --workloads logistic \
		--samplers tracekit-cold,tracekit,numpyro-sequential,numpyro-vectorized

$(VENV)/.core: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit("Python 3.11 or newer is needed: set PYTHON=..." if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) -c constraints.txt -e .
	@touch $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.bench $(VENV)/.cuda: $(VENV)/.%: $(VENV)/.core
	$(INSTALL) -c constraints.txt -e ".[$*]"
	@touch $@
