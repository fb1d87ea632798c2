PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --only-binary :all:
IS_SUPPORTED = $(shell $(PYTHON) -c 'import sys; sys.version_info < (3, 14) or sys.stdout.write("yes")' 2>/dev/null)

.PHONY: install demo test lint docs bench

install: .venv/installed-package

.venv/pyvenv.cfg:
	$(if $(IS_SUPPORTED),,$(error likewise needs Python 3.14 or later: choose one with PYTHON=python3.14))
	$(PYTHON) -m venv .venv

.venv/installed-package: pyproject.toml | .venv/pyvenv.cfg
	$(INSTALL) --editable .
	@touch $@

# One of the dependency groups in pyproject.toml.
.venv/installed-group-%: pyproject.toml | .venv/pyvenv.cfg
	$(INSTALL) --editable ".[dask]" --group $*
	@touch $@

demo: install
	@$(BIN)/likewise demo

test: .venv/installed-group-test
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist loadfile

lint: .venv/installed-group-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed-group-docs
	$(BIN)/mkdocs build --strict --quiet

bench: .venv/installed-group-test
	env -u PYTHONDONTWRITEBYTECODE $(BIN)/python -m benchmarks.table
