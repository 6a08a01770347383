PYTHON ?= python3
BIN := .venv/bin
# One thread a process: the tests run in parallel, on models too small to gain from more.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest
# Compiling every installed module takes minutes. The few that are imported get compiled then, and kept.
INSTALL := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt
WAIVES ?= tests/accuracy/waives.txt
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup test lint pytest accuracy slow servers agreement nightly

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) torch
	$(INSTALL) --editable '.[dev]'
	$(BIN)/python -c 'import moeval.gate.checking, moeval.engines.stack.session'
	touch $@

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# Side by side, or a core would idle while mypy runs.
test: setup
	$(MAKE) --no-print-directory --jobs 2 lint pytest

pytest: setup
	$(PYTEST) -n 2 --dist worksteal -m 'not nightly and not slow' --ignore tests/servers

accuracy: setup
	$(PYTEST) -n 2 --dist worksteal -rfE -m 'not slow' -k 'not items_alone' tests/accuracy/test_canary.py

slow: setup
	$(PYTEST) -n 2 --dist worksteal -m slow --ignore tests/servers

servers: setup
	test -d build/llama || micromamba create -y -p build/llama -c conda-forge 'llama.cpp=9222=cpu_mkl*'
	$(BIN)/pip install --quiet fastapi uvicorn openai python-multipart
	LLAMA_SERVER=build/llama/bin/llama-server $(BIN)/pytest -s tests/servers

agreement: setup
	$(BIN)/pytest -s tests/agreement

nightly: setup
	$(BIN)/pytest tests/accuracy --moeval-out=results --moeval-strict --moeval-waives=$(WAIVES); status=$$?; \
	$(BIN)/moeval report results && exit $$status
