# Each target sets up what it needs, in a virtual environment of its own.
PYTHON ?= python3
VENV ?= .venv
TESTS ?= not slow
WORKERS ?= 2
BIN := $(VENV)/bin
INSTALL ?= $(BIN)/python -m pip install --quiet

.PHONY: demo test test-libraries lint bench gpu-compile gpu-check gpu-rehearsal

demo: $(VENV)/.core
	$(BIN)/python examples/demo.py

# `make test TESTS=` runs the slow tests too.
test: $(VENV)/.test
	@# Tests start hundreds of interpreters, which may be told to write no bytecode themselves.
	@$(BIN)/python -m compileall -q tracekit plugins conformance benchmarks tests
	@# The two workers fill both cores, so more threads for linear algebra would only wait.
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -n $(WORKERS) --dist worksteal -m "$(TESTS)" $(FOLDERS)

# PyMC-Marketing does not install beside the newest PyMC, so these have their own environment.
test-libraries:
	$(MAKE) VENV=$(VENV)-libraries $(VENV)-libraries/.libraries
	OPENBLAS_NUM_THREADS=1 $(VENV)-libraries/bin/python -m pytest --confcutdir tests/libraries tests/libraries

lint: $(VENV)/.lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

HIERARCHY_SAMPLERS := auto,stan,stan+noncentred,nutpie-diag,nutpie-diag+noncentred
# These fail if they miss a target, which must not keep the others from running.
WITH_TARGETS := leapfrog_step start_up discrete_models \
	$(and $(TRACEKIT_REFERENCE_POSTERIORS),$(TRACEKIT_HARD_POSTERIORS),ess_per_second $(and $(CMDSTAN),stan_programs))

# About five hours on two cores. docs/architecture.md describes the two folders of data.
bench: $(VENV)/.bench
	$(BIN)/python benchmarks/compare.py --chart docs/memory.svg
	$(BIN)/python benchmarks/analysis.py summary "$$(mktemp -d)/wide.zarr" --make 4,1000,6000 --arviz
	$(BIN)/python benchmarks/checks.py "$$(mktemp -d)"
	$(BIN)/python benchmarks/closed_forms.py
	$(BIN)/python benchmarks/sinks.py "$${TMPDIR:-/tmp}"
	$(BIN)/python benchmarks/integrity.py "$${TMPDIR:-/tmp}"
	$(BIN)/python benchmarks/workflow.py table "$${TMPDIR:-/tmp}/tracekit-workflow"
	$(BIN)/python benchmarks/cmdstan.py table "$${TMPDIR:-/tmp}/tracekit-cmdstan"
	$(if $(TRACEKIT_REFERENCE_POSTERIORS),$(BIN)/python benchmarks/efficiency.py)
	$(BIN)/python benchmarks/efficiency.py --samplers $(HIERARCHY_SAMPLERS) --models funnels,hierarchies
	$(BIN)/python benchmarks/efficiency.py --samplers auto,auto+default-noncentred --models untuned --warmup 1000
	$(BIN)/python benchmarks/exactness.py
	$(BIN)/python benchmarks/correctness.py orbits
	$(BIN)/python benchmarks/verdict.py false-alarms
	$(BIN)/python benchmarks/verdict.py cost
ifdef TRACEKIT_HARD_POSTERIORS
	$(BIN)/python benchmarks/efficiency.py --samplers $(HIERARCHY_SAMPLERS) --models hard
	$(BIN)/python benchmarks/correctness.py stranded
	$(BIN)/python benchmarks/correctness.py agreement
	$(BIN)/python benchmarks/many_chains.py
	$(BIN)/python benchmarks/warm_start.py
endif
	$(MAKE) --keep-going $(addprefix bench-,$(WITH_TARGETS))

bench-%: $(VENV)/.bench
	$(BIN)/python benchmarks/$*.py

# It needs no card. JAX's CUDA plugin would slow every other test, so it has its own environment.
gpu-compile:
	$(MAKE) VENV=$(VENV)-gpu $(VENV)-gpu/.gpu-compile
	JAX_PLATFORMS=cpu JAX_SKIP_CUDA_CONSTRAINTS_CHECK=1 TRACEKIT_COMPILE_CACHE=off \
		$(VENV)-gpu/bin/python -m pytest -n $(WORKERS) --dist loadgroup --confcutdir tests/gpu --tb=line \
		tests/gpu/compile_for_h100.py

# If PYTHON has JAX, it is used as it is. `make gpu-check FLAGS=--cpu` rehearses on the CPU.
gpu-check:
	@if $(PYTHON) -c 'import jax' 2>/dev/null; then $(PYTHON) benchmarks/gpu_check.py $(FLAGS); \
	else $(MAKE) $(VENV)/.test $(VENV)/.cuda && $(BIN)/python benchmarks/gpu_check.py $(FLAGS); fi

# Rehearses on the CPU as on a bare GPU machine: with JAX 0.11, and neither tracekit nor PyMC.
# The newest JAX runs the case that needs PyMC. Mere variants of a case are left out.
REHEARSE = benchmarks/gpu_check.py --cpu --seconds 3000 --case-seconds 600 --output "$$(mktemp -d)/results.jsonl"
gpu-rehearsal: $(VENV)/.test
	$(MAKE) VENV=$(VENV)-jax0.11 $(VENV)-jax0.11/.jax0.11
	$(VENV)-jax0.11/bin/python $(REHEARSE) --only tests --only 'kill and resume' \
		--only irt --only 'irt, longer' --only 'indexed, NumPyro'
	$(BIN)/python $(REHEARSE) --only PyMC --only 'a step, 100, one chain'

$(VENV)/.core: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit("Python 3.11 or newer is needed: set PYTHON=..." if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) -c constraints.txt -e .
	@touch $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.bench $(VENV)/.cuda $(VENV)/.gpu-compile: $(VENV)/.%: $(VENV)/.core
	$(INSTALL) -c constraints.txt -e ".[$*]"
	@touch $@

$(VENV)/.jax0.11: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) . 'jax==0.11.*' pytest-xdist
	$(BIN)/python -m pip uninstall --quiet --yes tracekit-mcmc
	@touch $@

$(VENV)/.libraries: pyproject.toml tests/libraries/constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) -c tests/libraries/constraints.txt -e . bambi pymc-marketing pytest
	@touch $@
