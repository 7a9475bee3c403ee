# Every target makes the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
FOLDERS := e2e predictor profiler zoo

.PHONY: demo test lint accuracy

demo: $(VENV)/.installed
	$(BIN)/cdmpp estimate zoo:resnet50 --device a100

test: $(VENV)/.dev
	$(BIN)/pytest -q

# mypy cannot follow setuptools' package-dir, so it checks a tree of links laid out as the installed package.
lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/types && mkdir -p build/types/cdmpp
	for path in cdmpp/* $(FOLDERS); do ln -s "../../../$$path" build/types/cdmpp/; done
	ln -s ../../benchmarks build/types/
	cd build/types && $(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache cdmpp benchmarks

accuracy: $(VENV)/.installed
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
