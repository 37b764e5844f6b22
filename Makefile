PYTHON ?= python3
BIN := .venv/bin
KERNEL := $(wildcard src/dubito/network/kernel/*.[ch])
# The folder with the data; docs/benchmarks.md says where its files come from.
DATA ?= data

.PHONY: install demo test lint docs installs bench experiments clean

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
	$(BIN)/dubito fit build/demo/penguins.csv --target body_mass_g --report build/demo/report.html
	$(BIN)/dubito predict build/demo/penguins.dubito build/demo/new.csv --out build/demo/predictions.csv
	head -n 4 build/demo/predictions.csv
	$(BIN)/dubito evaluate build/demo/penguins.dubito build/demo/new.csv

test: install
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs build/manual

installs: install
	.ci/installs

.venv-jax/pinned: benchmarks/peers.txt
	$(PYTHON) -m venv .venv-jax
	.venv-jax/bin/pip install --quiet --requirement benchmarks/peers.txt
	touch $@

.venv-torch/pinned: requirements.txt benchmarks/torch_peers.txt
	$(PYTHON) -m venv .venv-torch
	.venv-torch/bin/pip install --quiet --requirement requirements.txt
	.venv-torch/bin/pip install --quiet --no-deps --requirement benchmarks/torch_peers.txt
	touch $@

.venv-boosting/pinned: benchmarks/boosting_peers.txt
	$(PYTHON) -m venv .venv-boosting
	.venv-boosting/bin/pip install --quiet --requirement benchmarks/boosting_peers.txt
	touch $@

# These rewrite the figures in the manual. ONLY="uci speed" picks some of the scripts.
bench: install .venv-jax/pinned .venv-torch/pinned .venv-boosting/pinned
	$(BIN)/python benchmarks/refresh.py docs/benchmarks.md $(DATA) $(ONLY)

experiments: install
	$(BIN)/python benchmarks/refresh.py docs/experiments.md $(DATA) $(ONLY)

clean:
	rm -rf .venv .venv-* build src/*.egg-info src/dubito/network/kernel/*.so
