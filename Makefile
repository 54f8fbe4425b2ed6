PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt -e '.[dev]'
	touch $@

demo: install
	$(BIN)/tidegauge demo

# The tests start hundreds of processes. Under PYTHONDONTWRITEBYTECODE each would compile our source again.
test: install
	$(BIN)/python -m compileall -q telemetry loadgen reports dashboards tidegauge
	$(BIN)/pytest -q -n 4 --maxschedchunk 1

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
