PYTHON ?= python3
BIN := .venv/bin
export OMP_NUM_THREADS := 1
export OPENBLAS_NUM_THREADS := 1

.PHONY: test test-all lint docs lint-workflow browser

# Tests also need g++, which compiles the CUDA kernels for the host.
test: lint docs
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadgroup

test-all: lint docs browser
	$(BIN)/pip install -q -e '.[ray]'
	$(BIN)/pytest -q -rsfE -n auto --maxprocesses 4 --dist loadgroup -m ''

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy tools
	$(BIN)/lint-imports --no-cache

# Writes the manual to site/. A broken link or anchor fails it.
docs: .venv/installed
	$(BIN)/mkdocs build --strict

# Both programs are in conda-forge. actionlint passes the workflow's scripts to shellcheck.
lint-workflow:
	actionlint
	shellcheck .ci/run .github/scripts/*.sh

# For the server's page: the system's Chromium if it is there or we may install it, or else Playwright's.
browser: .venv/installed
	command -v chromium >/dev/null \
		|| { [ "$$(id -u)" = 0 ] && apt-get update -q && apt-get install -qy --no-install-recommends chromium; } \
		|| $(BIN)/playwright install --only-shell chromium

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e '.[dev]'
	touch $@
