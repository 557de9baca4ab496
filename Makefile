PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
COMMA := ,

# cu12 or cu13, by the newest CUDA that the driver supports; empty if there is no GPU.
CUDA ?= $(shell nvidia-smi 2>/dev/null | sed -nE 's/.*CUDA[A-Za-z ]* Version: *(12|13).*/cu\1/p' | head -n 1)
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

# It comes with the CUDA toolkit.
SANITIZER ?= compute-sanitizer
# CuPy's own scans warn of races, and cuda-bindings finds the driver's functions by trial and error.
SANITIZE = $(if $(CUDA),,$(error make sanitize needs a GPU)) \
	$(SANITIZER) --error-exitcode 1 --target-processes application-only \
	--kernel-name kns=gpuflow_ --report-api-errors no
# CuPy's pool rounds sizes up and keeps freed memory, which would hide overruns.
UNPOOLED_PYTEST := $(BIN)/python -c 'import cupy, pytest; cupy.cuda.set_allocator(None); exit(pytest.main())'
# The tests of the kernels that share memory, or that compute their own addresses.
SANITIZED := $(addprefix array/test_,cumsum dimensions factorizations joins tall updates) \
	csgraph/test_algorithms $(addprefix linalg/test_,amg ilu) \
	$(addprefix sparse/test_,frontiers matrix_algebra semirings sparse_products values) \
	workers/language/test_walks $(addprefix workers/sparse/test_,binned diagonal formats products)
# The last of these counts the bytes of live matrices, and finds more under the sanitizer.
SANITIZED_CASES := -q -m gpu \
	-k "not (nccl or comms or cusparse or every_run or new_values_share_the_structure)"

.PHONY: run test docs sanitize benchmarks

run: $(VENV)/.run-$(CUDA)
	$(BIN)/gpuflow solve gallery:poisson2d:512

test: docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -m "not alone" --numprocesses 2 --dist worksteal
	$(BIN)/pytest -m alone

# A broken link is a warning, and so fails it.
docs: $(VENV)/.test-$(CUDA)
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning docs build/site

# With -j, the files run side by side.
sanitize: $(SANITIZED:%=memcheck/%) $(SANITIZED:%=racecheck/%)

memcheck/%: $(VENV)/.test-$(CUDA)
	$(SANITIZE) --tool memcheck $(UNPOOLED_PYTEST) $(SANITIZED_CASES) tests/$*.py

racecheck/%: $(VENV)/.test-$(CUDA)
	$(SANITIZE) --tool racecheck $(UNPOOLED_PYTEST) $(SANITIZED_CASES) tests/$*.py

# Such as: make benchmarks OPTIONS="--quick --device cuda"
benchmarks: $(VENV)/.benchmarks-$(CUDA)
	$(BIN)/python examples/benchmarks/all.py $(OPTIONS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.run-$(CUDA): pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".$(if $(CUDA),[$(CUDA)])"
	$(BIN)/python -m compileall -q -j 0 gpuflow workers  # which pip skips in an editable install
	touch $@

$(VENV)/.test-$(CUDA): pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[test,$(or $(CUDA),nvrtc)]"
	touch $@

$(VENV)/.benchmarks-$(CUDA): pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[benchmarks$(if $(CUDA),$(COMMA)$(CUDA))]" $(CUDA:cu%="jax[cuda%]")
	touch $@
