PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test setup

demo: setup
	@$(BIN)/fedfit demo

test: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@# Tests start hundreds of processes, which may be forbidden to cache their bytecode.
	$(BIN)/python -m compileall -q fedfit fedfit_core edge_sdk coordinator export
	$(BIN)/pytest -n 3 --dist loadfile

setup: $(VENV)/.ready

$(VENV)/.ready: pyproject.toml requirements-dev.txt scripts/setup_venv.py
	@command -v $(PYTHON) >/dev/null || { echo "There is no $(PYTHON). fedfit needs Python 3.11 or later: make PYTHON=/path/to/python" >&2; exit 1; }
	@$(PYTHON) scripts/setup_venv.py $(VENV)
	@touch $@
