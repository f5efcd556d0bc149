# Any Python 3. It only installs uv, which finds or downloads the version in .python-version.
PYTHON ?= python3
UV := $(or $(shell command -v uv),.uv/bin/uv)
BIN := .venv/bin

.PHONY: install constraints demo test drills lint bench gpu-check head stop-head

install: .venv/installed

# Outside the checkout, because pyenv applies .python-version to python3 too.
.uv/bin/uv:
	cd / && $(PYTHON) -m venv "$(CURDIR)/.uv"
	.uv/bin/pip install --quiet uv

# pip installs the packages, because uv ignores pip.conf.
.venv/bin/pip: .python-version | $(UV)
	@UV_HTTP_RETRIES=0 $(UV) venv --quiet --clear .venv || { \
	  echo "iclsweep needs Python $$(cat $<), which was not found and could not be downloaded." \
	    "Install it, put it on PATH, and run make again." >&2; exit 1; }
	$(BIN)/python -m ensurepip --default-pip >/dev/null

.venv/installed: .venv/bin/pip pyproject.toml constraints.txt
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# torch pins the CUDA libraries of its own build, so they are omitted.
constraints: | $(UV)
	$(UV) pip compile --quiet --universal --all-extras --no-header --no-annotate pyproject.toml \
	  -o .venv/pins.txt --upgrade
	{ head -n 1 constraints.txt; grep -vE '^(nvidia|cuda)-' .venv/pins.txt; } > .venv/constraints.txt
	mv .venv/constraints.txt constraints.txt

demo: install
	$(BIN)/iclsweep run grids/quickstart.yaml

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadgroup

drills: install
	$(BIN)/pytest -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python benchmarks/training_step.py
	$(BIN)/python benchmarks/options.py
	$(BIN)/python benchmarks/commands.py --long
	$(BIN)/python benchmarks/plan.py
	$(BIN)/python benchmarks/modules.py
	$(BIN)/python benchmarks/scoring.py
	$(BIN)/python benchmarks/report.py
	$(BIN)/python benchmarks/baselines.py
	$(BIN)/python benchmarks/analyze.py
	$(BIN)/python benchmarks/calibration.py

# With GPU_PYTHON=python3 it installs nothing, and uses that interpreter's packages.
gpu-check: $(if $(GPU_PYTHON),,.venv/gpu-check-installed)
	PYTHONPATH=".$${PYTHONPATH:+:$$PYTHONPATH}" $(or $(GPU_PYTHON),$(BIN)/python) benchmarks/gpu.py $(GPU_OPTIONS)

.venv/gpu-check-installed: .venv/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[gpu-check]'
	touch $@

head: install
	@$(BIN)/python -m orchestrator.cluster.head start $(RAY_OPTIONS)

stop-head: install
	@$(BIN)/python -m orchestrator.cluster.head stop
