# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin

INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --editable

.PHONY: run test lint docs install-all

run: .venv/installed-mpi
	$(BIN)/singa-py train configs/digits.toml

# tests/mpi/conftest.py turns a failure or a skip on any rank into the end of all.
test: .venv/installed-mpi .venv/installed-test
	$(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder --ignore tests/mpi
	MPIEXEC_TIMEOUT=900 $(BIN)/mpiexec -n 3 $(BIN)/python -m pytest --with-mpi -q \
		-p no:cacheprovider tests/mpi

lint: .venv/installed-mpi .venv/installed-test .venv/installed-peers
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports
	$(BIN)/mypy -p singa_py -p benchmarks

docs: .venv/installed-mpi
	$(BIN)/singa-py schema > docs/job.schema.json
	$(BIN)/python -X utf8 -m singa_py.job.tools.reference > docs/reference/job-reference.md

# The stem names an extra of pyproject.toml.
.venv/installed-%: pyproject.toml | $(BIN)/pip
	$(INSTALL) '.[$*]'
	touch $@

# What `test` and `lint` need, in one go. Python compiles the few modules that they import.
install-all: | $(BIN)/pip
	$(INSTALL) '.[cuda,mpi,test,peers]' --no-compile
	touch .venv/installed-mpi .venv/installed-test .venv/installed-peers

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.NOTPARALLEL:
