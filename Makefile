PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=
# Where torch comes from, if not from pip's usual index. https://download.pytorch.org/whl/cpu has it without CUDA.
TORCH_INDEX ?=
BIN := .venv/bin
PACKAGES := server engine sampling ops

.PHONY: install serve test test-all lint

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(if $(TORCH_INDEX),$(BIN)/pip install --no-deps --index-url $(TORCH_INDEX) -c constraints.txt torch)
	$(BIN)/pip install -c constraints.txt -e '.[dev]'
# Tests read trl's chat templates, and none of its code.
	$(BIN)/pip install --no-deps -c constraints.txt trl
# mypy cannot follow setuptools' package-dir, so it gets the installed layout as links.
	mkdir -p .venv/typed/trueodds
	for package in $(PACKAGES); do ln -sfn ../../../$$package .venv/typed/trueodds/$$package; done
	touch $@

serve: install
	$(BIN)/trueodds serve $(MODEL) $(ARGS)

PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadgroup

test: install
	$(PYTEST) -m 'not slow' $(ARGS)

# Reordered by their number of tests, the slow compilations would come last and leave a core idle.
test-all: install
	$(PYTEST) --no-loadscope-reorder $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	MYPYPATH=.venv/typed $(BIN)/mypy $(PACKAGES:%=-p trueodds.%) -p benchmarks -p examples
	$(BIN)/lint-imports

include $(wildcard benchmarks/*.mk tests/*/*.mk docker/*.mk)
