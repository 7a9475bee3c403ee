# Every target makes the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
JOBS ?= auto
BIN := $(abspath $(VENV))/bin
FOLDERS := e2e predictor profiler zoo

.PHONY: demo test lint lint-scripts accuracy

demo: $(VENV)/.installed
	$(BIN)/cdmpp estimate zoo:resnet50 --device a100

# A file stays in one process, so that its costly fixtures are made once. With one thread each, PyTorch and BLAS
# do not spin on the other processes' cores.
test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n $(JOBS) --maxprocesses 8 --dist loadfile

# mypy cannot follow setuptools' package-dir, so it checks a tree of links laid out as the installed package.
lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/types && mkdir -p build/types/cdmpp
	for path in cdmpp/* $(FOLDERS); do ln -s "../../../$$path" build/types/cdmpp/; done
	ln -s ../../benchmarks build/types/
	cd build/types && $(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache cdmpp benchmarks

# This one needs actionlint and shellcheck on PATH. actionlint does not look into the scripts of action.yml.
lint-scripts:
	shellcheck .ci/* .github/action/*.sh
	actionlint

accuracy: $(VENV)/.dev
	$(BIN)/python benchmarks/accuracy.py

$(VENV)/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "cdmpp needs Python 3.11 or newer. Try: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(VENV)/pyvenv.cfg
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.dev: pyproject.toml | $(VENV)/pyvenv.cfg
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@ $(VENV)/.installed
