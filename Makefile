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
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m "not gpu"

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs 80 GB of GPU memory: both models share the first GPU.
test-gpu: $(READY)
	$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('error: PyTorch sees no GPU')"
	$(BIN)/python -m pytest -q -m gpu
	$(BIN)/python -m minispec.bench run --model tools/configs/Qwen3-32B \
		--draft-model tools/configs/Qwen3-0.6B --load-format dummy --synthetic-acceptance 0.8 \
		--dataset random --methods plain,hybrid,auto --concurrency 1,16 --num-prompts 16 \
		--max-num-seqs 16 --max-num-batched-tokens 1024 --max-model-len 4096 --output bench-results

# torch goes first and alone, so that pip does not weigh other builds of it.
$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -c constraints.txt torch==2.13.0
	$(BIN)/python -m pip install -q -c constraints.txt -e ".[dev]"
	touch $@
