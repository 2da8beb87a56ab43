# Written for the make 3.81 that macOS ships.
PYTHON ?= python3
TORCH ?= auto
JOBS ?= 4
BIN := .venv/bin
INSTALLED := .venv/installed
COORDINATOR := .venv/installed-coordinator
RECIPE := pyproject.toml scripts/install.py rdzv/installation.py
# A .venv whose Python is gone, or whose folder has moved, is out of date too.
RECIPE += $(shell $(BIN)/pip --version >/dev/null 2>&1 || echo broken-venv)

.PHONY: help install etcd doctor demo quick test test-windows suite lint format gpu-check chaos bench broken-venv

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-13s %s\n", $$1, $$2 }' Makefile

install: ## Build or fix .venv, with torch; every other target installs what it needs
	@$(MAKE) --no-print-directory --always-make $(INSTALLED)

$(INSTALLED): $(RECIPE)
	$(PYTHON) scripts/install.py --torch $(TORCH)
	@touch $@ $(COORDINATOR)

$(COORDINATOR): $(RECIPE)
	$(PYTHON) scripts/install.py --coordinator
	@touch $@

etcd: $(COORDINATOR) ## Run the coordinator: etcd, the hub and TensorBoard (flags go in ARGS="...")
	@$(BIN)/rdzv serve $(ARGS)

doctor: $(COORDINATOR) ## Check this machine, the coordinator and who reaches whom (ARGS="--endpoint MAC_IP:2379")
	@$(BIN)/rdzv doctor $(ARGS)

demo: $(INSTALLED) ## Train on Fashion-MNIST with a coordinator and two nodes, all on this machine
	@$(BIN)/python scripts/demo.py $(ARGS)

quick: $(INSTALLED) ## Run lint and the tests that are not marked slow
	@$(MAKE) --no-print-directory --jobs=2 lint suite MARKS="not slow" JOBS=3

test: $(INSTALLED) ## Run lint and every test but those under Wine
	@$(MAKE) --no-print-directory --jobs=2 lint suite MARKS="not wine"

test-windows: $(INSTALLED) ## Run Windows' Python and torch under Wine (Linux)
	$(BIN)/python -m pytest -m wine $(ARGS)

suite: $(INSTALLED)
	$(BIN)/python -m pytest -m "$(MARKS)" --numprocesses $(JOBS) --dist loadgroup $(ARGS)

lint: $(INSTALLED) ## Run ruff, import-linter and mypy
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

format: $(INSTALLED) ## Format the code and sort its imports
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .

gpu-check: $(INSTALLED) ## Run every CUDA path that this machine allows, and compare it with the CPU
	$(BIN)/python -m tests.gpu_check $(ARGS)

chaos: $(INSTALLED) ## Run 200 random faults on a LAN of network namespaces (Linux, root)
	$(BIN)/python -m tests.chaos $(ARGS)

bench: $(INSTALLED) ## Measure recovery, checkpoints, etcd's load, speed and memory, each beside a peer (Linux, root)
	$(BIN)/python -m bench $(ARGS)
