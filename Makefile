PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-e2e compiled lint

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt -e '.[dev]'
	touch $@

demo: install
	$(BIN)/tidegauge demo

# The tests start many processes. Under PYTHONDONTWRITEBYTECODE each would compile our source again.
compiled: install
	$(BIN)/python -m compileall -q telemetry perfmodel loadgen reports dashboards tidegauge

test: compiled
	$(BIN)/pytest -q -m 'not e2e' -n 3 --maxschedchunk 1

# Most run side by side. Those that time things follow, one at a time.
# The dashboard and the monitor lower their own priority, so the other tests would starve them unless all start at the lowest.
test-e2e: compiled
	nice -n 19 $(BIN)/pytest -q -m 'e2e and not alone' -n 4 --maxschedchunk 1
	$(BIN)/pytest -q -m 'e2e and alone'

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
