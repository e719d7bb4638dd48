# Needs only Python 3.11 or later. To choose one: make test PYTHON=python3.13
PYTHON ?= python3
VENV ?= .venv
# More than two cores' worth, since the tests of real processes mostly wait.
PYTEST_ARGS ?= -n 4 --dist worksteal

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
# An editable install compiles nothing, and where Python may not write bytecode every process would do it again.
COMPILE := $(BIN)/python -m compileall -q iceflow apps testbed
# mypy and import-linter cannot follow the `package-dir` of pyproject.toml. They run in this tree of links, in which
# apps/ and testbed/ are inside iceflow/, as they are once installed.
TREE := $(VENV)/tree

.PHONY: demo test lint clean

demo: $(VENV)/installed
	@$(BIN)/iceflow run word-count -p input=apps/demo.txt --workers 2

test: $(VENV)/installed-dev
	$(BIN)/python -m pytest $(PYTEST_ARGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	@rm -rf $(TREE) && mkdir -p $(TREE)/iceflow
	@ln -s "$(CURDIR)"/iceflow/* "$(CURDIR)/apps" "$(CURDIR)/testbed" $(TREE)/iceflow
	@ln -s "$(CURDIR)/benchmarks" "$(CURDIR)/pyproject.toml" $(TREE)
	cd $(TREE) && ../bin/mypy --cache-dir "$(CURDIR)/.mypy_cache/tree"
	cd $(TREE) && ../bin/lint-imports --no-cache

clean:
	rm -rf $(VENV) build dist *.egg-info .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
	  echo "IceFlow needs Python 3.11 or later, and $(PYTHON) is $$($(PYTHON) -V 2>/dev/null | grep . || echo missing or too old)." >&2; \
	  echo "Name another, as in: make $(MAKECMDGOALS) PYTHON=python3.11" >&2; exit 1; }
	@echo "Making $(VENV)" >&2
	@$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing IceFlow in $(VENV)" >&2
	@$(INSTALL) --editable . >&2
	@$(COMPILE)
	@touch $@

$(VENV)/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing IceFlow and its development tools in $(VENV)" >&2
	@$(INSTALL) --editable '.[dev]' >&2
	@$(COMPILE)
	@touch $(VENV)/installed $@
