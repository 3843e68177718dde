PYTHON ?= python3
BIN := .venv/bin
# Two processes of one thread each. Tests that share a server or a run are in one file, and stay together.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder
# pip compiles nothing below, so Python must keep the bytecode of what it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo check test lint docs benchmark gpu

demo: .venv/installed
	$(BIN)/quotorch demo

check: lint
	$(PYTEST) -q -m "not slow"

test: .venv/installed-dev
	$(PYTEST)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

docs: .venv/installed-dev
	$(BIN)/mkdocs build --strict

benchmark: .venv/installed-dev
	$(BIN)/python -m benchmarks

gpu: .venv/installed-dev
	$(BIN)/python -m benchmarks.gpu_report

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Without --no-compile, pip spends a minute on the bytecode of modules that are never imported.
.venv/installed: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --no-compile -e .
	touch $@

.venv/installed-dev: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --no-compile -e ".[dev]"
	touch $@ .venv/installed
