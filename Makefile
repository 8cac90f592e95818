PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint docs notebooks wheel bench bench-tiny porting

demo: .venv-demo/installed
	.venv-demo/bin/python -m jaxopt_pd.demo $(ARGS)

test: $(VENV)/installed-test
	$(BIN)/python -m pytest -q -n auto --dist worksteal $(ARGS)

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

porting: .venv-bench/installed
	.venv-bench/bin/python -m benchmarks.porting

$(VENV)/installed-%: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e '.[$*]'
	touch $@ $(VENV)/installed-test

.venv-demo/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q -e .
	touch $@

.venv-bench/installed: pyproject.toml benchmarks/requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q -e . -r benchmarks/requirements.txt \
		$(if $(shell command -v nvidia-smi),'jax[cuda13]')
	$(@D)/bin/pip install -q --no-deps fbgemm-gpu-cpu==1.8.0 torchrec==1.8.0
	touch $@
