# Knobs pass through, from the environment or the command line: `make run SEED=7`.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check --quiet --constraint constraints.txt

.PHONY: run test setup check data gpu-check reproduce

run: .venv/run.stamp
	PRESET=$${PRESET:-demo} $(BIN)/python train_elt.py

test: setup
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal --quiet

setup: .venv/setup.stamp

check: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

data: setup
	$(BIN)/python data/download_fineweb.py

gpu-check: setup
	$(BIN)/elt bench gpu

reproduce: setup
	@test -n "$$RECORD" || { echo "error: name a record: make reproduce RECORD=records/demo" >&2; exit 2; }
	$(BIN)/elt reproduce "$$RECORD"

.venv/run.stamp: pyproject.toml constraints.txt
	@echo "Installing torch and four small packages in .venv"
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/setup.stamp: .venv/run.stamp
	@echo "Installing the kit's packages and the test tools in .venv"
	$(INSTALL) --editable '.[dev]'
	touch $@
