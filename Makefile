PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow test-oldest check pytest setup

# Tests start hundreds of processes, which must be free to cache their bytecode.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n 3 --dist loadfile

demo: setup
	@$(BIN)/fedfit demo

test: setup
	@$(MAKE) --no-print-directory -j2 check pytest

# Ray is large, and only these tests need it.
test-slow: setup
	$(BIN)/pip install --quiet ray==2.61.0
	$(PYTEST) -m slow

test-oldest:
	@$(MAKE) --no-print-directory setup VENV=.venv-oldest
	.venv-oldest/bin/python scripts/oldest_requirements.py > .venv-oldest/oldest.txt
	.venv-oldest/bin/pip install --quiet --requirement .venv-oldest/oldest.txt
	@$(MAKE) --no-print-directory pytest VENV=.venv-oldest

check:
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

pytest:
	$(PYTEST)

setup: $(VENV)/.ready

$(VENV)/.ready: pyproject.toml requirements-dev.txt scripts/setup_venv.py
	@command -v $(PYTHON) >/dev/null || { echo "There is no $(PYTHON). fedfit needs Python 3.11 or later: make PYTHON=/path/to/python" >&2; exit 1; }
	@$(PYTHON) scripts/setup_venv.py $(VENV)
	@touch $@
