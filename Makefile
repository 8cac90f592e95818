PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PYTEST = $(BIN)/python -m pytest -q -n auto --dist worksteal
INSTALL ?= $(@D)/bin/pip install -q
GPU_VENV ?= .venv-gpu
CHIPS ?= h100 v5e
COMMA = ,
IS_TINY = $(filter 1,$(TINY))
CUDA = $(if $(shell command -v nvidia-smi),'jax[cuda13]')
# With it, each process would compile every module that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-plain test-newest lint docs notebooks wheel bench bench-tiny porting chips gpu colab

demo: .venv-demo/installed
	.venv-demo/bin/python -m jaxopt_pd.demo $(ARGS)

test: $(VENV)/installed-test
	$(PYTEST) -m 'not slow' $(ARGS)

# Several devices or processes, repeated kills, and whole training runs.
test-slow: $(VENV)/installed-test
	$(PYTEST) -m slow $(ARGS)

# Without the CPU kernels: Paddle's numbers, and that a step costs the batch.
test-plain: $(VENV)/installed-test
	JAXOPT_PD_KERNELS=0 $(PYTEST) tests/rules/test_reference.py tests/ctr/test_reference.py \
		tests/conformance/test_laws.py::test_temporary_memory_does_not_grow_with_the_table

# What depends on how JAX traces, with its coming form of jax.checkpoint. Give it a new PYTHON.
test-newest: .venv-chips/installed-for-h100
	JAX_REMAT3=1 .venv-chips/bin/python -m pytest -q -m 'not slow' tests/test_borrowed.py \
		tests/autodiff/test_manual.py tests/conformance/test_wrappers.py tests/kernels/test_choice.py

lint: $(VENV)/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/pyright --pythonpath $(BIN)/python

docs: $(VENV)/installed-dev
	$(BIN)/mkdocs build --strict

notebooks: $(VENV)/installed-dev
	PATH="$(abspath $(BIN)):$$PATH" jupyter execute $(or $(ARGS),notebooks/*.ipynb)

# Runs the demo from the wheel, away from the checkout, without any extra.
wheel:
	place=$$(mktemp -d) && trap 'rm -r "$$place"' EXIT && \
	$(PYTHON) -m venv "$$place" && \
	"$$place/bin/pip" wheel -q --no-deps -w dist . && \
	"$$place/bin/pip" install -q --no-compile dist/jaxopt_pd-*.whl && \
	cd "$$place" && bin/python -m jaxopt_pd.demo --epochs 1

bench: .venv-bench/installed
	.venv-bench/bin/python -m benchmarks $(ARGS)

bench-tiny: $(VENV)/installed-test
	$(BIN)/python -m benchmarks tiny --rounds 1

porting: .venv-bench/installed .venv-paddle/installed
	.venv-bench/bin/python -m benchmarks.porting
	.venv-bench/bin/python -m benchmarks.porting_tables .venv-paddle/bin/python

# Compiles each kind of step for chips that this machine need not have. FEW=1 takes some.
chips: $(CHIPS:%=.venv-chips/installed-for-%)
	JAXOPT_PD_CHIPS="$(CHIPS)" JAXOPT_PD_OPTIMIZED=1 scripts/compile_only \
		.venv-chips/bin/python -m pytest -q tests/accelerators/compile_steps.py \
		$(if $(FEW),-k 'routed or sparse_adam or one_device and (bags or ctr or lazy)',-n 2) $(ARGS)

# Checks the steps on a card, and times them. With TINY=1 a CPU will do.
gpu: $(GPU_VENV)/installed-with-torch
	$(if $(IS_TINY),,JAX_PLATFORMS=cuda$(COMMA)cpu JAXOPT_PD_OPTIMIZED=1) \
		$(GPU_VENV)/bin/python -m pytest -q \
		tests/accelerators/test_agreement.py $(if $(IS_TINY),-k sparse_adam)
	$(GPU_VENV)/bin/python -m benchmarks $(if $(IS_TINY),tiny-gpu --rounds 1,gpu)

# Runs a notebook from its first cell, among Colab's versions. PYTHON must be 3.13.
colab:
	place=$$(mktemp -d) && trap 'rm -r "$$place"' EXIT && \
	$(PYTHON) -m venv "$$place" && \
	"$$place/bin/pip" install -q --no-compile -r tests/colab/requirements.txt && \
	PATH="$$place/bin:$$PATH" JAXOPT_PD_QUICK=1 python tests/colab/run.py \
		$(or $(ARGS),notebooks/1_sparse_in_two_lines.ipynb)

$(GPU_VENV)/installed-with-torch: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q -e '.[privacy]' flax hypothesis pytest torch==2.13.0 $(CUDA)
	touch $@

.venv-chips/installed-for-h100: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(INSTALL) -e '.[cpu,privacy]' 'jax[cuda12-local]' nvidia-cuda-nvcc-cu12 \
		equinox hypothesis pytest pytest-xdist
	touch $@

# With jax held, pip fails at once where it cannot get the libtpu that goes with it.
.venv-chips/installed-for-v5e: .venv-chips/installed-for-h100
	$(@D)/bin/pip install -q "$$($(@D)/bin/pip freeze | sed -n 's/^jax==/jax[tpu]==/p')"
	touch $@

$(VENV)/installed-%: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) -e '.[$*]'
	touch $@ $(VENV)/installed-test

.venv-demo/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q -e '.[cpu]'
	touch $@

.venv-bench/installed: pyproject.toml benchmarks/requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q -e '.[cpu,store,streaming]' -r benchmarks/requirements.txt $(CUDA)
	$(@D)/bin/pip install -q --no-deps fbgemm-gpu-cpu==1.8.0 torchrec==1.8.0
	touch $@

# Later wheels lack the parameter server. This one needs Python 3.12 or older.
.venv-paddle/installed:
	$(PYTHON) -m venv $(@D)
	$(INSTALL) paddlepaddle==2.6.2 'numpy<2' setuptools
	touch $@
