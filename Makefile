PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-zoo lint

demo: .venv/installed
	$(BIN)/branchify audit resnet50

test: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

test-zoo: .venv/installed
	$(BIN)/pytest -m zoo

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -e ".[dev]"
	touch $@
