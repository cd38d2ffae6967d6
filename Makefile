PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# The install links each source file, so it is redone when one is added or removed.
SOURCES := $(sort $(shell find spec oracle impls properties harness -name '*.py' -o -name '*.toml' -o -name '*.html'))
INSTALLED := $(VENV)/installed-$(firstword $(shell echo $(SOURCES) | cksum))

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

$(INSTALLED): $(VENV)/pinned pyproject.toml $(if $(wildcard build/__editable__*),,relink)
	$(BIN)/pip install --quiet --no-deps --no-build-isolation -e . \
		--config-settings editable_mode=strict
	rm -f $(VENV)/installed-*
	touch $@

.PHONY: relink
relink:

clean:
	rm -rf $(VENV) build *.egg-info
