PYTHON ?= python3
VENV ?= .venv
TARGET ?= HuggingFaceTB/SmolLM2-1.7B-Instruct
DRAFTER ?= HuggingFaceTB/SmolLM2-135M-Instruct

BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: demo test lint test-gpu

demo: $(READY)
	$(BIN)/python tools/demo.py --target $(TARGET) --drafter $(DRAFTER)

test: $(READY)
	$(BIN)/python -m pytest -q -n 2 --dist worksteal

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Offline, with the Python that is there. The 32B shape needs 80 GB of GPU memory.
test-gpu:
	$(PYTHON) tools/gpu_check.py

# torch goes first and alone, so that pip does not weigh other builds of it.
$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -c constraints.txt torch==2.13.0
	$(BIN)/python -m pip install -q -c constraints.txt -e ".[dev]"
	touch $@
