# Knobs pass through, from the environment or the command line: `make run SEED=7`.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check --quiet --constraint constraints.txt
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal --quiet

# The null GPU needs a CUDA build of torch: TORCH picks its version, or CUDA_VENV names an environment that has one.
TORCH ?=
OWN_CUDA_VENV := .venv-cuda/$(or $(TORCH),newest)

.PHONY: run test test-slow setup check data gpu-check gpu-rehearse reproduce

run: .venv/run.stamp
	PRESET=$${PRESET:-demo} $(BIN)/python train_elt.py

test: setup
	$(PYTEST) -m "not slow"

test-slow: .venv/harnesses.stamp
	$(PYTEST) -m slow

setup: .venv/setup.stamp

check: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

data: setup
	$(BIN)/python data/download_fineweb.py

gpu-check: setup
	$(BIN)/elt bench gpu

gpu-rehearse: $(if $(CUDA_VENV),,$(OWN_CUDA_VENV)/stamp)
	"$(or $(CUDA_VENV),$(OWN_CUDA_VENV))/bin/python" -m eltkit bench rehearse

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

.venv/harnesses.stamp: .venv/setup.stamp
	@echo "Installing lm-eval and trl in .venv"
	$(INSTALL) --editable '.[harnesses]'
	touch $@

$(OWN_CUDA_VENV)/stamp:
	@echo "Installing a CUDA build of torch, about 5 GB, and four small packages in $(@D)"
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --disable-pip-version-check --quiet \
		'torch$(if $(TORCH),==$(TORCH))' numpy sentencepiece zstandard 'brotli>=1.2'
	touch $@
