PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist loadfile

.PHONY: docs notebooks demo test lint

demo: .venv/.installed
	$(BIN)/phasejax compare closed_trap --steps 8e5 --hidden 64 64 \
		--architectures shared multihead multipolicy coordinated --plot demo.png

# Soundness rests on rounding, so those tests compile as users' programs do.
test: .venv/.installed-dev
	$(PYTEST) tests/certify
	$(PYTEST) --ignore tests/certify --quick-compile

# Ruff, on the PATH, lays out the signatures.
docs: .venv/.installed-dev
	PATH=$(CURDIR)/$(BIN):$$PATH $(BIN)/python -m mkdocs build --strict

# With PHASEJAX_TINY=1, it only checks that each cell runs.
notebooks: .venv/.installed-dev
	mkdir -p build/notebooks
	cp notebooks/*.ipynb build/notebooks
	$(BIN)/jupyter-execute --inplace build/notebooks/*.ipynb

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	$(INSTALL) --no-deps jaxmarl==0.2.0  # Its dependencies include CUDA wheels.
	touch $@ .venv/.installed
