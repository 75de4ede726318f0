PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo docs test test-release test-ray test-oldest test-arm test-windows coverage check pytest install setup

# Tests start hundreds of processes, which must be free to cache their bytecode.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n 3 --no-loadscope-reorder
SET_UP = command -v $(PYTHON) >/dev/null || { echo "There is no $(PYTHON). fedfit needs Python 3.11 or later: make PYTHON=/path/to/python" >&2; exit 1; }; \
	$(PYTHON) scripts/setup_venv.py $(VENV)

demo: install
	@PYTHONDONTWRITEBYTECODE= $(BIN)/fedfit demo

test: setup
	@$(MAKE) --no-print-directory -j2 check pytest

# Fresh installs, Flower and the benchmarks' smoke runs. They need a package index.
test-release: setup
	$(PYTEST) -m release

# Ray is large, and only this test needs it.
test-ray: setup
	$(BIN)/pip install --quiet ray==2.61.0
	$(PYTEST) -m ray

# It needs qemu-aarch64-static and micromamba, and downloads an aarch64 Python.
test-arm: setup
	scripts/make_arm_root.sh .arm
	ARM_PYTHON=$(CURDIR)/.arm/python $(BIN)/pytest -m arm

# It needs wine and micromamba, and downloads a Windows Python.
test-windows: setup
	$(BIN)/pip install --quiet uv
	scripts/make_wine_root.sh .wine
	WINDOWS_PYTHON=$(CURDIR)/.wine/python $(BIN)/pytest -m windows

coverage: setup
	$(BIN)/coverage erase
	COVERAGE_PROCESS_START=$(CURDIR)/pyproject.toml COVERAGE_FILE=$(CURDIR)/.coverage \
		PYTHONPATH=$(CURDIR)/scripts/coverage_hook $(PYTEST) --ignore tests/benchmarks
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report

test-oldest:
	@$(MAKE) --no-print-directory setup VENV=.venv-oldest
	.venv-oldest/bin/python scripts/oldest_requirements.py > .venv-oldest/oldest.txt
	.venv-oldest/bin/pip install --quiet --requirement .venv-oldest/oldest.txt
	@$(MAKE) --no-print-directory pytest VENV=.venv-oldest

# The reference pages are kept in the repository, and a test says when they are out of date.
docs: setup
	$(BIN)/python scripts/write_reference.py
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --quiet --strict
	@echo "The site is in site/. To read and search it, run: $(BIN)/mkdocs serve"

check:
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

pytest:
	$(PYTEST)

# `install` has all but torch and the development tools, which `setup` adds.
install: $(VENV)/.installed
setup: $(VENV)/.ready

$(VENV)/.installed: pyproject.toml scripts/setup_venv.py
	@$(SET_UP)
	@touch $@

$(VENV)/.ready: pyproject.toml requirements-dev.txt scripts/setup_venv.py
	@$(SET_UP) --dev
	@touch $@ $(VENV)/.installed
