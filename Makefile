PYTHON ?= python3
TORCH := 2.13.0
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet

export BENTOML_DO_NOT_TRACK := true

.PHONY: install install-vllm serve test test-quick test-slow test-vllm test-clients test-browser \
	test-shipping test-replicas test-image test-triton test-arm gpu-check lint bench soak demo

install: .venv/.installed

# On Linux the usual torch wheel brings 3 GB of CUDA libraries. With no GPU, look for the CPU
# build where pip already looks, then (through uv) at PyTorch's own site, and only then take the usual one.
.venv/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) 'pip>=25.1' uv
	if [ "$$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1; then \
	  $(PIP) --no-deps 'torch==$(TORCH)+cpu' 2>/dev/null \
	  || $(BIN)/uv pip install --python .venv --no-deps --torch-backend cpu 'torch==$(TORCH)' \
	  || echo "No CPU build of PyTorch was found; taking the usual one."; \
	fi
	@echo "Installing tokenline and its dependencies into .venv"
	$(PIP) 'torch==$(TORCH)' --editable . --group dev
	$(PIP) --no-deps --group templates
	touch $@

install-vllm: install
	scripts/install-vllm.sh

serve: install
	$(BIN)/bentoml serve . --host 127.0.0.1 --port 3000

demo: install
	test -f examples/adapters/butler/adapter_config.json -a -f examples/adapters/pirate/adapter_config.json \
	  || $(BIN)/python examples/train_adapters.py
	TOKENLINE_ADAPTER_DIR=examples/adapters $(MAKE) serve

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadgroup

test-quick: install
	$(BIN)/pytest -m quick

test-slow: install
	$(BIN)/pytest -m "slow and not vllm and not heavy"

test-vllm: install-vllm
	.venv-vllm/bin/pytest -m "vllm and not heavy"

test-clients: install
	$(BIN)/pytest -m "heavy and not vllm"

test-browser: install
	$(BIN)/pytest tests/playground -m browser

test-triton: install
	$(PIP) --no-deps --group triton
	TRITON_INTERPRET=1 $(BIN)/pytest tests/runners/pytorch/backends/cuda -m triton

test-arm: install
	$(BIN)/pytest tests/runners/pytorch/backends/cpu -m arm

# It installs nothing, so that it runs on a rented machine with no network.
gpu-check:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -m tests.gpu $(ARGS)

test-replicas: install-vllm
	$(BIN)/pytest tests/shipping -m replicas
	.venv-vllm/bin/pytest tests/runners/vllm/test_nodes.py -m replicas

test-shipping test-image: test-%: install
	$(BIN)/pytest tests/shipping -m $*

bench: install
	$(BIN)/python -m benchmarks $(ARGS)

soak: install
	$(BIN)/python -m tests.service.soak $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
