PYTHON ?= python3
BIN := .venv/bin
KERNEL := $(wildcard src/dubito/network/kernel/*.[ch])
# The folder with the data; docs/benchmarks.md says where its files come from.
DATA ?= data

.PHONY: install demo test test-arm lint docs tutorials installs bench experiments clean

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

# This needs qemu-aarch64, and a compiler for ARM: ARM_CC, or else aarch64-linux-gnu-gcc.
test-arm: install
	PYTHONPATH=tests/network/kernel/arm $(BIN)/pytest -p emulated tests/network/kernel \
		-k "not building and not memory and not processors"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs build/manual

# This runs the tutorials, and rewrites their outputs and pictures. ONLY="houses" picks some.
tutorials: install
	$(BIN)/python docs/tutorials/run.py $(DATA) $(ONLY)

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

.venv-bde/pinned: benchmarks/bde_peers.txt
	$(PYTHON) -m venv .venv-bde
	.venv-bde/bin/pip install --quiet --requirement benchmarks/bde_peers.txt
	touch $@

# Dubito 0.1, from this repository's history. It runs on the packages of .venv.
.venv-previous/pinned: .venv/pinned
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --upgrade --target .venv-previous \
		"git+file://$(CURDIR)@103c439"
	touch $@

# These rewrite the figures in the manual. ONLY="uci speed" picks some of the scripts.
bench: install $(foreach peer,jax torch boosting bde previous,.venv-$(peer)/pinned)
	$(BIN)/python benchmarks/refresh.py docs/benchmarks.md $(DATA) $(ONLY)

experiments: install
	$(BIN)/python benchmarks/refresh.py docs/experiments.md $(DATA) $(ONLY)

clean:
	rm -rf .venv .venv-* build src/*.egg-info src/dubito/network/kernel/*.so
