PYTHON ?= python3
BIN := .venv/bin
KERNEL := $(wildcard src/dubito/network/kernel/*.[ch])
# The folder with uci/; docs/benchmarks.md says where its files come from.
DATA ?= data

.PHONY: install demo test lint bench clean

install: .venv/installed

.venv/pinned: requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements.txt
	touch $@

.venv/installed: .venv/pinned pyproject.toml setup.py $(KERNEL)
	rm -f src/dubito/network/kernel/*.so
	$(BIN)/pip install --quiet --no-build-isolation --no-deps --editable .
	touch $@

demo: install
	mkdir -p build/demo
	$(BIN)/python examples/penguins.py build/demo
	$(BIN)/dubito fit build/demo/penguins.csv --target body_mass_g
	$(BIN)/dubito predict build/demo/penguins.dubito build/demo/new.csv --out build/demo/predictions.csv
	head -n 4 build/demo/predictions.csv
	$(BIN)/dubito evaluate build/demo/penguins.dubito build/demo/new.csv

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv-peers/pinned: benchmarks/peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --requirement benchmarks/peers.txt
	touch $@

bench: install .venv-peers/pinned
	$(BIN)/python benchmarks/speed.py $(DATA) --peer-python .venv-peers/bin/python
	$(BIN)/python benchmarks/command.py $(DATA)
	$(BIN)/python benchmarks/uci.py $(DATA)

clean:
	rm -rf .venv .venv-peers build src/*.egg-info src/dubito/network/kernel/*.so
