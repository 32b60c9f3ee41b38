PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip --quiet --disable-pip-version-check
READY := .venv/.ready
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

# PyPI's Linux torch is a CUDA build of several GB. With no GPU, take the CPU build of the same version:
# from pip's own sources if they have it, else from TORCH_INDEX.
TORCH_INDEX ?= https://download.pytorch.org/whl/cpu
CPU_TORCH := --no-deps $(shell grep '^torch==' constraints.txt)+cpu
cpu_torch = [ "$$(uname -s)" != Linux ] || nvidia-smi >/dev/null 2>&1 \
	|| $(1) $(CPU_TORCH) 2>/dev/null || $(1) $(CPU_TORCH) --index-url $(TORCH_INDEX) \
	|| echo "The CPU build of torch is out of reach, so this takes PyPI's larger one." >&2

.PHONY: install dev wheels demo demo-sites demo-devices docs quick test lint soak
install: $(READY)
dev: .venv/.with-dev

$(BIN)/pip:
	$(PYTHON) -m venv .venv

$(READY): pyproject.toml constraints.txt | $(BIN)/pip
	@$(call cpu_torch,$(PIP) install)
	$(PIP) install -c constraints.txt -e .
	touch $@

.venv/.with-%: $(READY)
	$(PIP) install -c constraints.txt -e ".[$*]"
	touch $@

# All that `pip install --no-index --find-links wheels sottovoce` needs. EXTRAS=pretrained,text adds theirs.
wheels: | $(BIN)/pip
	@$(call cpu_torch,$(PIP) download --dest wheels)
	$(PIP) wheel -c constraints.txt --find-links wheels --wheel-dir wheels ".$(if $(EXTRAS),[$(EXTRAS)])"

demo: install
	$(BIN)/sottovoce simulate --aggregation secure

# KEEP=1 leaves the status page up to look at.
demo-sites: install
	$(BIN)/python -m examples.sites $(if $(KEEP),--keep)

# KEEP=1 leaves a populated hub running to look at.
demo-devices: install
	$(BIN)/python -m examples.devices $(if $(KEEP),--keep)

docs: .venv/.with-docs
	$(BIN)/mkdocs build

quick: dev
	$(PYTEST) -m "not slow and not soak"

test: dev
	$(PYTEST)

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: dev
	$(BIN)/python -m pytest -m soak
