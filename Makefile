# Each target sets up .venv itself. To choose the interpreter: make test PYTHON=python3.13
PYTHON ?= python3
BIN := .venv/bin
RUN := PATH="$$PWD/$(BIN):$$PATH" $(BIN)/python

# $(INSTALLED)/NAME marks the extra NAME as installed from this checkout, with these requirements.
INSTALLED := .venv/installed/$(shell (pwd; cat pyproject.toml setup.py constraints*.txt kernel/*) | cksum | tr ' ' -)
# The peers need another torch than the tests do, so the benchmarks have an environment of their own.
BENCH_INSTALLED := $(INSTALLED:.venv/%=.venv-bench/%)

# A real S3 server for the tests, from conda-forge. One that is on the PATH already will do.
WEED := $(or $(shell command -v weed),.venv/seaweedfs/bin/weed)
CONDA ?= $(shell command -v micromamba || command -v mamba || command -v conda)

# Many tests start a Python, which would otherwise compile featcache each time.
unexport PYTHONDONTWRITEBYTECODE
# One more process than two cores, since tests also wait for the disk and for each other's processes.
PYTEST := -m pytest -n 3 --durations=10

.PHONY: test test-all test-gpu test-oldest wheels docs demo bench
.NOTPARALLEL:

# Naming the kernel keeps a failed build of the optional C extension from passing unseen.
test: $(INSTALLED)/dev docs
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy -p featcache
	FEATCACHE_KERNEL=compiled $(RUN) $(PYTEST) -m "not full"

# The Python packages that these tests need belong in the dev-full extra of pyproject.toml.
test-all: java $(INSTALLED)/dev-full | $(WEED)
	FEATCACHE_KERNEL=compiled $(RUN) -m pytest -n 2 --durations=10 -m full
	FEATCACHE_KERNEL=numpy $(RUN) $(PYTEST) -m "not full" tests/readers/snapshot tests/readers/tensors tests/releases

# Without a device every one of these tests is skipped, which must not look like success.
test-gpu: $(INSTALLED)/dev
	@$(RUN) -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "torch sees no CUDA device.")'
	FEATCACHE_KERNEL=compiled $(RUN) -m pytest -m cuda

# The core tests at the lower bounds of pyproject.toml. Those of other programs and their readers are left out.
NOT_CORE := project api/test_public_api.py api/test_ray.py format/parquet/test_engines.py readers/torch/test_trainers.py
test-oldest: $(INSTALLED:.venv/%=.venv-oldest/%)
	PATH="$$PWD/.venv-oldest/bin:$$PATH" LD_LIBRARY_PATH="$$PWD/.venv-oldest/lib" \
		.venv-oldest/bin/python $(PYTEST) -m "not full" --core $(addprefix --ignore=tests/,$(NOT_CORE))

# An sdist and a manylinux wheel for this machine, in dist/. .github/workflows/release.yml builds the other wheels.
wheels: $(INSTALLED)/dev-wheels
	@rm -rf dist
	PATH="$$PWD/$(BIN):$$PATH" .ci/wheels dist

# The manual as a site with search, in build/site. A broken link fails it.
CONFORMANCE := tests/conformance/README.md tests/format/manifests/test_conformance.py
docs: $(INSTALLED)/dev
	@rm -rf build/manual && mkdir -p build/manual
	@tar cf - README.md CHANGELOG.md SPEC.md docs examples $(CONFORMANCE) | tar xf - -C build/manual
	$(RUN) -m mkdocs build --strict

# On your own text: make demo INPUT=file.csv
demo: $(INSTALLED)/demo
	$(RUN) examples/demo.py $(if $(value INPUT),'$(subst ','\'',$(value INPUT))')

# Some sections: make bench ONLY="warm cold". Other options of benchmarks/run.py: OPTIONS="--size 0.1".
bench: $(BENCH_INSTALLED) | $(if $(filter object_storage quantized,$(or $(ONLY),object_storage)),$(WEED))
	.venv-bench/bin/python benchmarks/run.py $(if $(ONLY),--only $(ONLY)) $(OPTIONS)

$(BENCH_INSTALLED): .venv-bench/peers
	@rm -rf $(@D)
	.venv-bench/bin/python -m pip install --no-deps -e .
	@mkdir -p $(@D) && touch $@

.venv-bench/peers: benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/python -m pip install --no-deps -r $<
	@touch $@

$(INSTALLED:.venv/%=.venv-oldest/%): | .venv-oldest/bin/pip
	@rm -rf $(@D)
	.venv-oldest/bin/python -m pip install -c constraints-oldest.txt -e '.[dev-core]'
	@mkdir -p $(@D) && touch $@

# conda-forge has a small CPU build of the oldest torch.
.venv-oldest/bin/pip:
	@test -n "$(CONDA)" || { echo "To install the oldest torch, micromamba, mamba or conda is needed."; exit 1; }
	$(CONDA) create -q -y -p "$$PWD/.venv-oldest" --override-channels -c conda-forge python=3.11 pip \
		"pytorch=$$(sed -n s/^torch==//p constraints-oldest.txt)=cpu_generic*" "$$(grep ^numpy constraints-oldest.txt)"

$(INSTALLED)/%: | $(BIN)/pip
	@test -d $(INSTALLED) || rm -rf .venv/installed
	$(BIN)/python -m pip install -c constraints.txt -e '.[$*]'
	@mkdir -p $(@D) && touch $@

.venv/seaweedfs/bin/weed: | $(BIN)/pip
	@test -n "$(CONDA)" || { echo "To install SeaweedFS, micromamba, mamba or conda is needed."; exit 1; }
	$(CONDA) create -q -y -p "$$PWD/.venv/seaweedfs" --override-channels -c conda-forge 'seaweedfs>=4.18'

.PHONY: java
java:
	@"$${JAVA_HOME:+$$JAVA_HOME/bin/}java" -version 2>/dev/null || \
		{ echo "The Spark tests need Java 17 or newer. Put java on the PATH, or set JAVA_HOME."; exit 1; }

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: set PYTHON.")'
	$(PYTHON) -m venv .venv
