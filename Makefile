PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
DEMO_MODEL := sentence-transformers/all-MiniLM-L6-v2
TEXT ?= Intarsia gives each piece of a model to the runtime that is fastest at it.
# Through the environment, so that the shell never parses the text.
export TEXT

.PHONY: demo test lint gpu-check

demo: .venv/demo-installed
	$(BIN)/intarsia optimize $(DEMO_MODEL) -o minilm.intarsia
	$(BIN)/intarsia run minilm.intarsia -- "$$TEXT"

test: .venv/dev-installed
	@# The processes share the cores, so their idle threads must not spin. Many tests wait, which the others fill.
	@# Both runs share the kernels that they compile.
	export OMP_WAIT_POLICY=passive INTARSIA_TESTS_SHARED="$$(mktemp -d)"; trap 'rm -r "$$INTARSIA_TESTS_SHARED"' EXIT; \
	$(BIN)/python -m pytest --accelerator > .venv/accelerator.log 2>&1 & accelerator=$$!; \
	$(BIN)/python -m pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder; status=$$?; \
	wait $$accelerator || status=1; cat .venv/accelerator.log; exit $$status

# It installs nothing, so that it also runs where there is no network.
gpu-check:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) benchmarks/gpu_check.py $(PARTS)

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo-installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into .venv, which takes a minute or two"
	$(INSTALL) ".[openvino]"
	@touch $@

.venv/dev-installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into .venv, which takes a minute or two"
	$(INSTALL) ".[all,dev]"
	@# Apart from the rest, since PyPI's torchvision doesn't import beside a torch for the CPU alone.
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --no-deps --upgrade --target .venv/timm timm torchvision
	@touch $@ .venv/demo-installed
