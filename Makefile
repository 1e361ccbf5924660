# Every target sets up what it needs, given Python 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PEERS := .venv-peers
# The tests' time is mostly compilation, which these cut by half.
TEST_XLA_FLAGS ?= --xla_cpu_use_fusion_emitters=false --xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true --xla_cpu_parallel_codegen_split_count=1
WELLS := --formula "switch ~ distance + arsenic" --likelihood bernoulli --target distance

.PHONY: demo test bench

demo: $(VENV)/.demo
	$(BIN)/python -m experiments.wells
	$(BIN)/fisheral select --labeled output/asked.csv --pool output/households.csv --id household $(WELLS) -n 15 --output output/next.csv
	$(BIN)/fisheral replay --labeled output/wells.csv $(WELLS) --initial 50 --rounds 10 --realizations 400 --plot output/wells.png

test: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 XLA_FLAGS='$(TEST_XLA_FLAGS)' $(BIN)/pytest -n auto --dist worksteal

bench: $(VENV)/.test $(PEERS)/.ready
	$(BIN)/python -m experiments.benchmarks --peers $(PEERS)/bin/python

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo $(VENV)/.test: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[$*]'
	touch $@

$(PEERS)/.ready: experiments/benchmarks/peers.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet --requirement $<
	touch $@
