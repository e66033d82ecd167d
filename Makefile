PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-zoo test-floors gpu-suite lint

demo: .venv/installed
	$(BIN)/branchify audit resnet50

test: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

test-zoo: .venv/installed
	$(BIN)/pytest -m zoo

test-floors:
	$(PYTHON) -m venv .venv-floors
	$(PYTHON) .ci/floors.py > .venv-floors/constraints.txt
	.venv-floors/bin/pip install -c .venv-floors/constraints.txt -e ".[dev]"
	OMP_NUM_THREADS=1 .venv-floors/bin/pytest -n auto --maxprocesses 4 --dist worksteal

# With the machine's own Python and torch, since it may have no network.
GPU_RESULTS ?= benchmarks/results/gpu.json
gpu-suite:
	$(PYTHON) -m benchmarks.gpu_suite --out "$(GPU_RESULTS)"

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -e ".[dev]"
	touch $@
