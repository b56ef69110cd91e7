PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
# The tests start hundreds of processes. Where Python saves no bytecode, each would compile mixlab.
# A third worker uses the time in which another waits for a server or a time limit.
PYTEST := $(BIN)/python -m compileall -q platform flows infra && \
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 3 --dist loadgroup --no-loadscope-reorder

.PHONY: quickstart install check format test test-long infra-up infra-down docs bench bench-gpu \
	check-gpu gpu-wheels

quickstart: $(INSTALLED)
	$(BIN)/mixlab run quickstart

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("mixlab needs Python 3.11 or later. Try: make PYTHON=python3.11")'
	@$(PYTHON) -m venv .venv
	@echo "Installing into .venv, which takes a few minutes the first time." >&2
	@$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]' >&2
	@touch $@

check: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p mixlab
	$(BIN)/mypy --scripts-are-modules alembic/env.py alembic/versions/*.py benchmarks/*.py docs/*.py infra/*.py
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff check --fix --exit-zero --quiet .
	$(BIN)/ruff format .

test: $(INSTALLED)
	$(PYTEST) -m "not long"

test-long: $(INSTALLED)
	$(PYTEST)

# Prints the settings that name them: eval "$$(make -s infra-up)"
infra-up: $(INSTALLED)
	@$(BIN)/python -m infra.local up

infra-down: $(INSTALLED)
	@$(BIN)/python -m infra.local down

bench: $(INSTALLED)
	@test -n "$(NAME)" || { echo "Say which: make bench NAME=attention, train, decode, influence, data, sweep, search or lineage" >&2; exit 2; }
	@$(BIN)/python benchmarks/$(NAME).py $(ARGS)

# These two are for a bare PyTorch image, and install only the few packages that it lacks.
ON_IMAGE = PYTHONPATH=platform:build/gpu-packages:$$PYTHONPATH $(PYTHON)

check-gpu:
	@$(ON_IMAGE) benchmarks/image_packages.py
	@$(ON_IMAGE) benchmarks/check_gpu.py $(ARGS)

bench-gpu:
	@$(ON_IMAGE) benchmarks/image_packages.py
	@$(ON_IMAGE) benchmarks/attention.py --case gpu-gist4 --case gpu-gist8 --case gpu-flex $(ARGS)
	@$(ON_IMAGE) benchmarks/train.py --case gpu-1b --case gpu-1b-gist $(ARGS)

# For an image with no network: fetches those packages into .whl, to be carried there.
IMAGE_PYTHON ?= 3.12
WHEELS ?= pydantic safetensors pyarrow pathspec

gpu-wheels:
	$(PYTHON) -m pip download --quiet --dest .whl --constraint constraints.txt --only-binary :all: \
		--python-version $(IMAGE_PYTHON) --platform manylinux_2_28_x86_64 \
		--platform manylinux2014_x86_64 $(WHEELS)

docs: $(INSTALLED)
	$(BIN)/python docs/study_file.py > docs/study-file.md
