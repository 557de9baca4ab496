PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# cu12 or cu13, by the newest CUDA that the driver supports; empty if there is no GPU.
CUDA ?= $(shell nvidia-smi 2>/dev/null | sed -nE 's/.*CUDA[A-Za-z ]* Version: *(12|13).*/cu\1/p' | head -n 1)
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: run test

run: $(VENV)/.run-$(CUDA)
	$(BIN)/gpuflow solve gallery:poisson2d:512

test: $(VENV)/.test-$(CUDA)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_WAIT_POLICY=passive $(BIN)/pytest -m "not alone" --numprocesses 2 --dist worksteal
	$(BIN)/pytest -m alone

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.run-$(CUDA): pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".$(if $(CUDA),[$(CUDA)])"
	touch $@

$(VENV)/.test-$(CUDA): pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[test,$(or $(CUDA),nvrtc)]"
	touch $@
