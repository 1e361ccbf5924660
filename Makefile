# Every target sets up what it needs, given Python 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PEERS := .venv-peers
LOWEST := .venv-lowest
# Later versions of JAX abort on this flag, so it is passed only to one that starts with it.
OLD_EMITTERS := --xla_cpu_use_fusion_emitters=false
IF_KNOWN = $(shell ulimit -c 0; exec 2>/dev/null; XLA_FLAGS=$(1) $(BIN)/python -c 'import jax; jax.devices("cpu")' && echo $(1))
# The tests' time is mostly compilation, which these cut by half.
TEST_XLA_FLAGS ?= $(call IF_KNOWN,$(OLD_EMITTERS)) --xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true --xla_cpu_parallel_codegen_split_count=1
WELLS := --formula "switch ~ distance + arsenic" --likelihood bernoulli --target distance
PYTEST = OMP_NUM_THREADS=1 XLA_FLAGS='$(TEST_XLA_FLAGS)' $(BIN)/pytest
EXACTNESS := tests/search/test_exactness.py
# Between them, these use every dependency. The manual's snippets include the README's command.
LOWEST_TESTS := cli tables test_docs.py test_libraries.py models/test_models.py runtime/test_resources.py \
	search/test_out_of_core.py search/test_planning.py selection/test_results.py sources/test_fit.py \
	sources/test_process.py sources/networks/test_linearize.py sources/networks/test_saving.py

.PHONY: demo test exactness scripts lowest bench

demo: $(VENV)/.demo
	$(BIN)/python -m experiments.wells
	$(BIN)/fisheral select --labeled output/asked.csv --pool output/households.csv --id household $(WELLS) -n 15 --output output/next.csv
	$(BIN)/fisheral replay --labeled output/wells.csv $(WELLS) --initial 50 --rounds 10 --realizations 400 --plot output/wells.png

test: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(PYTEST) -n auto --dist worksteal -m 'not scripts' --ignore $(EXACTNESS)
	$(MAKE) exactness

# The margins for rounding depend on the compiled arithmetic, so this runs with XLA's own defaults.
exactness: TEST_XLA_FLAGS :=
exactness: $(VENV)/.test
	$(PYTEST) -n auto --dist worksteal $(EXACTNESS)

# Runs the notebooks, and every experiment and benchmark in its quick mode.
scripts: $(VENV)/.test
	$(PYTEST) -n auto --dist worksteal -m scripts

# Tests the lower bounds in pyproject.toml. The oldest wheels need PYTHON to be 3.11 or 3.12.
lowest: BIN := $(LOWEST)/bin
lowest: $(LOWEST)/.ready
	$(BIN)/python -m experiments.wells
	$(PYTEST) $(LOWEST_TESTS:%=tests/%)

bench: $(VENV)/.test $(PEERS)/.ready
	$(BIN)/python -m experiments.benchmarks --peers $(PEERS)/bin/python

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo $(VENV)/.test: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[$*]'
	touch $@

# Every "name>=version" becomes "name==version", so a bound that cannot be installed is an error.
$(LOWEST)/.ready: pyproject.toml
	$(PYTHON) -m venv --clear $(LOWEST)
	grep -oE '"[a-z-]+>=[0-9.]+"' $< | tr -d '"' | tr '>' '=' > $(LOWEST)/pins.txt
	$(LOWEST)/bin/pip install --quiet --requirement $(LOWEST)/pins.txt
	$(LOWEST)/bin/pip install --quiet --no-build-isolation --constraint $(LOWEST)/pins.txt --editable '.[demo,test]'
	touch $@

$(PEERS)/.ready: experiments/benchmarks/peers.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet --requirement $<
	touch $@
