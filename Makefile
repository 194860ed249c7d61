VENV ?= .venv
PYTHON ?= python3
BIN = $(VENV)/bin
ARGS ?=
PYTEST = OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist worksteal
# ARGS may select tests of one pass alone. pytest exits with 5 if it has none to run.
MAY_BE_EMPTY = $(if $(ARGS),|| [ $$? = 5 ])
# Python compiles the few modules that are imported, once. pip would take minutes to compile them all.
unexport PYTHONDONTWRITEBYTECODE

.DEFAULT_GOAL := help
.PHONY: help run test lint wheel-test

help: ## List the targets
	@grep -hE '^[a-z-]+:.*## ' $(MAKEFILE_LIST) | awk -F ':.*## ' '{printf "  make %-12s %s\n", $$1, $$2}'

run: $(VENV)/.installed-recipes ## Train the vgg_frcnn recipe (ARGS=guard=none shows the failure)
	$(BIN)/python train.py +recipe=vgg_frcnn $(ARGS)

test: $(VENV)/.installed-dev ## Run the tests on the CPU, then on the simulated accelerator (ARGS goes to pytest)
	$(PYTEST) $(ARGS) $(MAY_BE_EMPTY)
	$(PYTEST) --simulated $(ARGS) $(MAY_BE_EMPTY)

lint: $(VENV)/.installed-dev ## Check style and types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

wheel-test: $(VENV)/.installed-dev ## Install the wheel, and the last commit by its git URL, and run both from elsewhere
	bash .ci/test-installed $(BIN)/python

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra, so that `make run` does not wait for the test tools.
$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --no-compile --editable ".[$*]"
	touch $@

.PHONY: screenshot notebooks

screenshot: $(VENV)/.installed-screenshot ## Retake the pictures of the dashboard in docs/images (needs Chromium)
	$(BIN)/python docs/screenshot.py

notebooks: $(VENV)/.installed-notebooks ## Run the notebooks, and keep their outputs in them
	$(BIN)/python -m nbconvert --to notebook --execute --inplace --ExecutePreprocessor.record_timing=False notebooks/*.ipynb
