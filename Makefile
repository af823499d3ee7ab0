# Each target makes the environment that it needs in .venv. Pass arguments with ARGS="...".
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --quiet --disable-pip-version-check
# Under PYTHONDONTWRITEBYTECODE, every process would compile the edited sources again.
COMPILE := $(BIN)/python -m compileall -q nnpackage_run runtime
# Each worker has one core, on which a second BLAS thread would only spin.
PYTEST := OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal
SAMPLE := samples/eight_ops

.PHONY: run test test-opencl lint format arm arm-machine fuzz nnapi export bench wheel samples clean

run: $(VENV)/.installed
	$(BIN)/nnpackage_run $(or $(ARGS),$(SAMPLE) -w 3 -r 100 --load $(SAMPLE)/metadata/tc/input.h5 --expect $(SAMPLE)/metadata/tc/expected.h5)

test: lint
	$(COMPILE)
	$(PYTEST) $(ARGS)

# The corpus and the random operators on the default OpenCL device: `test` runs only a sample there.
test-opencl: $(VENV)/.installed-dev
	$(COMPILE)
	CORPUS_BACKENDS=opencl RANDOM_BACKENDS=opencl \
		$(PYTEST) -k opencl tests/test_corpus.py tests/ops/test_random_models.py $(ARGS)

# Generated code and its threads on emulated Arm cores, against the same oracles as on this machine.
ARM_CORES ?= cortex-a53 cortex-a55 cortex-a76 neoverse-v2
ARM_TESTS ?= tests/test_corpus.py tests/test_zoo.py tests/ops tests/backend/cpu/codegen tests/backend/cpu/passes
arm: arm-machine
	$(COMPILE)
	for core in $(ARM_CORES); do \
		CORPUS_BACKENDS=cpu RANDOM_BACKENDS=cpu $(PYTEST) --arm=$$core -k "not opencl" $(ARM_TESTS) $(ARGS) || exit; \
	done

arm-machine: $(VENV)/.installed-dev
	$(BIN)/python -c "from benchmarks.arm.machine import build; build()"

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.installed-dev
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

fuzz: $(VENV)/.installed-dev
	FUZZ_CASES=20000 $(PYTEST) -k fuzz $(ARGS)

nnapi: $(VENV)/.installed-dev
	NNAPI_CASES=all $(PYTEST) -rP tests/frontend/nnapi/test_conformance.py $(ARGS)

# The whole corpus, exported for the host and for three Arm cores, and every operator on 32-bit Arm.
export: $(VENV)/.installed-dev
	$(COMPILE)
	EXPORT_CASES=all $(PYTEST) tests/export $(ARGS)

bench: $(VENV)/.installed-bench .venv-onert
	$(COMPILE)
	$(BIN)/python -m benchmarks $(ARGS)

wheel: $(VENV)/.installed-dev
	$(BIN)/python -m build

samples: $(VENV)/.installed-dev
	$(BIN)/python samples/make_eight_ops.py

clean:
	rm -rf $(VENV) .venv-onert build dist .*_cache

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(PIP) install --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(PIP) install --editable ".[dev]"
	touch $@

# OpenVINO works without its telemetry, which would report each benchmark over the network.
$(VENV)/.installed-bench: pyproject.toml | $(BIN)/python
	$(PIP) install --editable ".[bench]"
	$(PIP) uninstall --yes openvino-telemetry
	touch $@

# onert has wheels for few platforms; without it the benchmark leaves its column out.
.venv-onert:
	$(PYTHON) -m venv $@
	-$@/bin/python -m pip --quiet install onert==0.2.0.dev250922
