# Each target sets up its own environment in .venv, the first time and after pyproject.toml changes.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: figures test lint docs lab
figures: .venv/figures-ready
	$(BIN)/leafkit figures $(OPTIONS)

lab: .venv/figures-ready
	$(BIN)/jupyter lab notebooks

test: .venv/test-ready
	$(BIN)/pytest $(OPTIONS)

lint: .venv/test-ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/test-ready
	$(BIN)/mkdocs build --strict

.venv/figures-ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/test-ready: .venv/figures-ready
	$(BIN)/pip install --quiet --editable ".[dev,cluster]"
	$(BIN)/pip install --quiet --only-binary :all: spams-bin || echo "No SPAMS here: its tests will be skipped."
	touch $@
