# Each target sets up what it needs in .venv or, for the golden digests, in build/.
PYTHON ?= python3
OLDEST_PYTHON ?= python3.11
NEWEST_PYTHON ?= python3.15
BIN := .venv/bin

INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --editable
PYTEST := $(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder --ignore tests/mpi

.PHONY: run test test-slow lint docs install-all golden-arm golden-newest golden-lowest

run: .venv/installed-mpi
	$(BIN)/singa-py train configs/digits.toml

# tests/mpi/conftest.py turns a failure or a skip on any rank into the end of all.
test: .venv/installed-mpi .venv/installed-test
	$(PYTEST) -m 'not slow'
	MPIEXEC_TIMEOUT=900 $(BIN)/mpiexec -n 3 $(BIN)/python -m pytest --with-mpi -q \
		-p no:cacheprovider tests/mpi

# TESTS may name some files or folders.
test-slow: .venv/installed-mpi .venv/installed-test .venv/installed-peers
	$(PYTEST) -m slow $(TESTS)

lint: .venv/installed-mpi .venv/installed-test .venv/installed-peers
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports
	$(BIN)/mypy -p singa_py -p benchmarks

docs: .venv/installed-mpi .venv/installed-torch
	$(BIN)/singa-py schema > docs/job.schema.json
	$(BIN)/python -X utf8 -m singa_py.job.tools.reference > docs/reference/job-reference.md
	$(BIN)/python -X utf8 -m singa_py.pytorch.importer.supported > docs/reference/torch-ops.md

# The stem names an extra of pyproject.toml.
.venv/installed-%: pyproject.toml | $(BIN)/pip
	$(INSTALL) '.[$*]'
	touch $@

# What `test` and `lint` need, in one go. Python compiles the few modules that they import.
# PyPI's PyTorch brings CUDA 13, which cannot share an environment with our extra's CUDA 12.
install-all: | $(BIN)/pip
	$(INSTALL) '.[mpi,test,peers]' --no-compile
	@if $(BIN)/pip freeze | grep -q '^cuda-toolkit==13'; then \
		echo "This PyTorch needs CUDA 13, so the extra cuda is left out and its tests will skip."; \
	else \
		$(INSTALL) '.[cuda,mpi,test,peers]' --no-compile; \
	fi
	touch .venv/installed-mpi .venv/installed-test .venv/installed-peers

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# Checks the golden digests with the Python $(1), on the wheels that uv's options $(2) choose.
# The kernels are compiled afresh, and -S hides any packages that this Python has already.
define check-golden
rm -rf build/$@
build/uv/bin/uv pip install --only-binary :all: --target build/$@/packages -r pyproject.toml $(2)
PYTHONPATH=build/$@/packages SINGA_PY_CACHE=build/$@/cache $(1) -S -m tests.training.golden
endef

golden-newest: build/uv/bin/uv
	$(call check-golden,$(NEWEST_PYTHON),--python $(NEWEST_PYTHON) --upgrade)

golden-lowest: build/uv/bin/uv
	$(call check-golden,$(OLDEST_PYTHON),--python $(OLDEST_PYTHON) --resolution lowest-direct)

ARM_ROOT := build/arm-python/root
ARM_PYTHON := qemu-aarch64 -cpu neoverse-n1 -L $(ARM_ROOT) $(ARM_ROOT)/usr/bin/python3
ARM_WHEELS := --python build/uv --python-platform aarch64-manylinux_2_28 \
	--python-version $$(readlink $(ARM_ROOT)/usr/bin/python3 | sed s/python//)

golden-arm: build/arm-python/unpacked build/uv/bin/uv
	$(call check-golden,$(ARM_PYTHON),$(ARM_WHEELS))

build/arm-python/unpacked: .ci/unpack-arm-python
	@command -v qemu-aarch64 >/dev/null || { echo "First run: apt install qemu-user" >&2; exit 1; }
	rm -rf $(@D)
	$< $(@D)
	touch $@

# Unlike pip, uv can choose the lowest versions, and resolve for another platform.
build/uv/bin/uv:
	$(PYTHON) -m venv build/uv
	build/uv/bin/pip install --quiet --disable-pip-version-check uv

.NOTPARALLEL:
