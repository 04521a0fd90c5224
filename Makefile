# Each target installs what it needs into .venv.
# Python 3.14 comes first because onnxruntime, which the tests use, has no 3.15 build. The search runs in /
# because pyenv's shims refuse to start here when the version in .python-version is not installed.
PYTHON ?= $(shell cd / && for name in python3.14 python3.15 python3; do \
	$$name -c 'import sys; print(sys.executable)' 2>/dev/null && break; done)
BIN := .venv/bin
ONE_THREAD := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 MKL_NUM_THREADS=1
PIP_INSTALL := -m pip install --quiet --disable-pip-version-check

.PHONY: demo test lint docs bench clean

demo: .venv/core-installed
	$(BIN)/comodal demo $(ARGS)

# The tests on real data skip unless COMODAL_DATA is set, and the browser tests unless chromium is on PATH.
test: .venv/dev-installed
	$(ONE_THREAD) $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/dev-installed
	$(BIN)/python docs/generate_reference.py

bench: .venv/dev-installed .venv-peers/installed
	$(BIN)/python benchmarks/run.py $(ARGS)

clean:
	rm -rf .venv .venv-peers build dist .mypy_cache .pytest_cache .ruff_cache

.venv/created:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14) and "comodal needs Python 3.14 or later: make PYTHON=/path/to/python3.14")'
	$(PYTHON) -m venv .venv
	@touch $@

.venv/core-installed: pyproject.toml | .venv/created
	$(BIN)/python $(PIP_INSTALL) --editable .
	@touch $@

.venv/dev-installed: pyproject.toml | .venv/created
	$(BIN)/python $(PIP_INSTALL) --editable '.[dev]'
	@touch $@ .venv/core-installed

# The peers have their own environment because cca-zoo does not import beside the latest scikit-learn.
.venv-peers/installed: benchmarks/peers/requirements.txt | .venv/created
	$(BIN)/python -m venv .venv-peers
	.venv-peers/bin/python $(PIP_INSTALL) --requirement $<
	@touch $@
