PYTHON ?= python3
TORCH := 2.13.0
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet

export BENTOML_DO_NOT_TRACK := true

.PHONY: install serve test lint

install: .venv/.installed

# On Linux the usual torch wheel brings 3 GB of CUDA libraries. With no GPU, look for the CPU
# build where pip already looks, then at PyTorch's own site, and only then take the usual one.
.venv/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) 'pip>=25.1'
	if [ "$$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1; then \
	  $(PIP) --no-deps 'torch==$(TORCH)+cpu' 2>/dev/null \
	  || $(PIP) --no-deps --retries 1 --index-url https://download.pytorch.org/whl/cpu 'torch==$(TORCH)+cpu' \
	  || echo "No CPU build of PyTorch was found; taking the usual one."; \
	fi
	@echo "Installing tokenline and its dependencies into .venv"
	$(PIP) 'torch==$(TORCH)' --editable . --group dev
	touch $@

serve: install
	$(BIN)/bentoml serve . --host 127.0.0.1 --port 3000

test: install
	$(BIN)/pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
