PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/installed

# Without cached bytecode, every kernel worker would compile torch from source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: check test test-quick lint lint-ci install clean

check: install
	$(BIN)/sparsecheck check --budget 10 $(ARGS)

test: install
	$(BIN)/pytest -n auto $(ARGS)

test-quick: install
	$(BIN)/pytest -m quick -o sparsecheck_profile= $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p sparsecheck
	$(BIN)/lint-imports

# actionlint and shellcheck are taken from the PATH, or else from conda-forge.
lint-ci: export PATH := $(PATH):$(CURDIR)/$(VENV)/tools/bin
lint-ci:
	command -v actionlint && command -v shellcheck || \
		micromamba create --quiet --yes --prefix $(CURDIR)/$(VENV)/tools -c conda-forge \
			actionlint shellcheck
	actionlint .github/workflows/*.yml && shellcheck ci/gpu-job ci/watch-release .ci/run

install: $(INSTALLED)

$(VENV)/pinned: requirements.lock
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile -r requirements.lock
	touch $@

$(INSTALLED): $(VENV)/pinned pyproject.toml
	$(BIN)/pip install --quiet --no-deps --no-build-isolation -e .
	touch $@

clean:
	rm -rf $(VENV)
