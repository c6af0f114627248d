SHELL := bash
.SHELLFLAGS := -o pipefail -c

PYTHON ?= python3
FUZZ_SECONDS ?= 600
# `make check` lints the files that differ from this commit.
SINCE ?= HEAD
BIN := .venv/bin
BUILD_PACKAGES := gcc g++ clang cmake ninja-build pkg-config liburing-dev libjansson-dev \
                  libxxhash-dev libzstd-dev libssl-dev libibverbs-dev librdmacm-dev \
                  libcurl4-openssl-dev libexpat1-dev libdeflate-dev
TEST_PACKAGES := libcmocka-dev libclang-rt-dev clang-format clang-tidy e2fsprogs util-linux shellcheck bindfs \
                 qemu-system-x86 busybox-static kmod iproute2 ibverbs-providers groff-base zsh fish openssl
SOURCES := CMakeLists.txt pyproject.toml $(shell find cmake include src python -type f -not -name '*.pyc')
C_FILES = $(shell find bench include src tests examples -name '*.[ch]' -o -name '*.cu')
NATIVE_FILES := libstillframe.so libstillframe-rdma.so libstillframe-s3.so stillframe
QUICK_TESTS := layout habits typed_options flags values checkpointer compression divergence ending restore retention \
               two_jobs command golden
CTEST := ctest --timeout $(if $(STILLFRAME_TEST_LONG),10800,900)
# How far the static analyzer follows each function's paths: clang's shallow budget, or its deep one.
TIDY_NODES := $(if $(STILLFRAME_TEST_LONG),225000,75000)
TIDY := clang-tidy --quiet $(addprefix --extra-arg=,-Xclang -analyzer-config -Xclang max-nodes=$(TIDY_NODES))
# Apart from the other packages, or Accelerate and transformers would import it in every test.
PACKAGES_deepspeed := deepspeed==0.20.4 einops hjson msgpack ninja py-cpuinfo
# The oldest frameworks that the adapters support. requirements-dev.txt has the newest.
PACKAGES_oldest := transformers==4.57.6 accelerate==1.10.1 peft==0.17.1 huggingface_hub==0.36.2 \
                   tokenizers==0.22.2 lightning==2.4.0 pytorch-lightning==2.4.0
PACKAGES_atheris := atheris
SANITIZE_asan := address,undefined
SANITIZE_tsan := thread
# Compiling all of PyTorch and its peers takes minutes, so Python keeps only what it has imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: all demo bench check check-c check-lint check-python editable test test-long test-oldest test-c test-fuzz test-python test-rdma test-spdk fuzz lint lint-then-fuzz format wheel sdist clean FORCE

all: .venv/installed

.venv/ready: requirements-dev.txt
	scripts/system-packages $(BUILD_PACKAGES)
	$(PYTHON) -c 'import ensurepip' 2>/dev/null || scripts/system-packages python3-venv
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --requirement $<
	touch $@

.venv/installed: .venv/ready $(SOURCES)
	rm -f .venv/editable
	$(BIN)/pip install --quiet --no-build-isolation --no-deps --force-reinstall .
	touch $@

.venv/atheris .venv/deepspeed .venv/oldest: .venv/ready
	$(BIN)/pip install --quiet --no-compile --no-deps --upgrade --target $@ $(PACKAGES_$(@F))
	touch $@

# A real S3 server: MinIO where conda-forge can be reached, and otherwise moto's.
.venv/object-store: .venv/ready
	rm -rf $@ .venv/moto
	command -v micromamba >/dev/null && micromamba create --yes --quiet --prefix $(abspath .venv/minio) \
		--override-channels --channel conda-forge minio-server >/dev/null || \
		$(BIN)/pip install --quiet --no-compile --target .venv/moto 'moto[s3]>=5.1' flask flask-cors
	touch $@

# The package finds its library, header and command beside itself, so links lead from there to the build.
.venv/editable: .venv/ready pyproject.toml
	rm -f .venv/installed
	$(BIN)/pip install --quiet --no-build-isolation --no-deps --force-reinstall \
		--config-settings wheel.cmake=false --editable .
	ln -sf $(addprefix ../../build/plain/,$(NATIVE_FILES)) ../../include/stillframe.h python/stillframe/
	touch $@

editable: .venv/editable .venv/object-store build/plain/build.ninja
	cmake --build build/plain --target $(NATIVE_FILES) example -- --quiet

demo: all
	$(BIN)/python examples/demo.py

bench: all .venv/deepspeed .venv/object-store
	scripts/system-packages fio iproute2
	PYTHONPATH=.venv/deepspeed $(BIN)/python -m bench

# A wheel that carries the libraries that it needs. rdma-core must match the host's drivers.
wheel: .venv/ready
	rm -rf build/bare dist/*.whl
	$(BIN)/pip wheel --quiet --no-build-isolation --no-deps --wheel-dir build/bare .
	PATH=$(abspath $(BIN)):$$PATH auditwheel repair --wheel-dir dist \
		--exclude libibverbs.so.1 --exclude librdmacm.so.1 build/bare/*.whl

sdist: .venv/ready
	$(BIN)/python -c 'from scikit_build_core.build import build_sdist; build_sdist("dist")'

build/%/build.ninja: FORCE
	scripts/system-packages $(BUILD_PACKAGES) $(TEST_PACKAGES)
	cmake -S . -B build/$* -G Ninja -DSF_TESTS=ON -DSF_WERROR=ON -DSF_SANITIZE=$(SANITIZE_$*) --log-level=WARNING

build/%/built: build/%/build.ninja FORCE
	cmake --build build/$* -- --quiet

.PRECIOUS: build/%/built build/%/build.ninja

build/fuzz/built: FORCE
	scripts/system-packages $(BUILD_PACKAGES) libclang-rt-dev
	cmake -S . -B build/fuzz -G Ninja -DSF_FUZZ=ON -DSF_WERROR=ON -DSF_SANITIZE=$(SANITIZE_asan) --log-level=WARNING \
		-DCMAKE_C_COMPILER=clang -DCMAKE_BUILD_TYPE=Fuzz -DCMAKE_C_FLAGS='-O1 -gline-tables-only'
	cmake --build build/fuzz --target fuzzers -- --quiet

check: editable build/asan/built
	$(MAKE) --no-print-directory --jobs 2 check-python check-c check-lint

check-c:
	$(CTEST) --test-dir build/asan --parallel 2 --output-on-failure --label-exclude slow | grep -v Start

check-python:
	$(BIN)/pytest --quiet --numprocesses 2 --dist worksteal $(foreach name,$(QUICK_TESTS),$(shell find tests/python -name test_$(name).py))

check-lint:
	$(call lint,$(wildcard $(shell git diff --name-only $(SINCE); git ls-files --others --exclude-standard)))

# Installing leaves a core free for compiling, and the VM leaves one for the linters and fuzzers.
test:
	scripts/system-packages $(BUILD_PACKAGES) $(TEST_PACKAGES)
	$(MAKE) --no-print-directory --jobs 2 all test-c .venv/deepspeed .venv/object-store
	$(MAKE) --no-print-directory --jobs 2 test-python
	$(MAKE) --no-print-directory --jobs 2 test-rdma lint-then-fuzz

# They have no timeouts to miss, so they give way to the VM.
lint-then-fuzz: all build/plain/built
	nice -n 19 $(MAKE) --no-print-directory --jobs 1 --old-file build/plain/built lint test-fuzz

test-long:
	STILLFRAME_TEST_LONG=1 $(MAKE) lint test-c test-python test-oldest test-rdma

# The newer huggingface_hub has a plugin for pytest, which the older one lacks.
test-oldest: all .venv/deepspeed .venv/oldest
	PYTHONPATH=$(abspath .venv/oldest) $(BIN)/pytest -p no:huggingface_hub --numprocesses 3 --dist worksteal \
		tests/python/adapters tests/python/arrays/test_script_changes.py tests/python/e2e/test_pretrained.py

test-c: build/asan/built build/tsan/built
	$(CTEST) --test-dir build/asan --parallel 3 --verbose | grep -E 'Test +#|PASSED|FAILED|SKIPPED|ERROR|LINE|tests passed|runtime error'
	$(CTEST) --test-dir build/tsan --parallel 3 --output-on-failure --label-regex threaded

# The same inputs every time. Hints from comparisons would bring addresses into them.
test-fuzz: build/fuzz/built
	rm -rf build/fuzz/brief
	tests/fuzz/run build/fuzz build/fuzz/brief -seed=1 -runs=3000 -use_cmp=0

fuzz: build/fuzz/built all .venv/atheris
	FUZZ_PYTHON=$(BIN)/python PYTHONPATH=.venv/atheris \
		tests/fuzz/run build/fuzz build/fuzz/corpus -max_total_time=$(FUZZ_SECONDS)

test-python: all .venv/deepspeed .venv/object-store wheel build/plain/built
	$(BIN)/pytest --numprocesses 3 --dist worksteal

# In a VM with Soft-RoCE and emulated NVMe drives. Beside the other tests it could miss its timeouts.
test-rdma: .venv/ready build/plain/built | $(filter test-python,$(MAKECMDGOALS))
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 tests/rigs/rdma-vm --nvme 2 --mem 2048 --timeout 1500 -- \
		$(BIN)/python -m pytest -p pytest_timeout -p no:cacheprovider tests/rdma $(PYTEST_FLAGS)

# Needs PKG_CONFIG_PATH to lead to SPDK: see docs/guides/spdk.md.
test-spdk: .venv/ready build/spdk/built
	$(TIDY) -p build/spdk src/block/spdk/*.c 2>build/tidy.log
	$(CTEST) --test-dir build/spdk --output-on-failure -R 'test_disk|test_spdk'
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 tests/rigs/rdma-vm --iommu --nvme 2 --mem 2048 --timeout 1500 -- \
		$(BIN)/python -m pytest -p pytest_timeout -p no:cacheprovider tests/spdk $(PYTEST_FLAGS)

# Takes the files to look at. Ruff and mypy are quick enough to see all of theirs.
define lint
	@echo $(filter %.c %.h %.cu,$1) | xargs -r clang-format --dry-run --Werror
	@echo $(filter-out src/block/spdk/%,$(filter %.c,$1)) | xargs -r -n 4 -P $$(nproc) nice -n 19 $(TIDY) -p build/plain 2>build/tidy.log
	shellcheck deploy/train.sbatch tests/fuzz/run
	$(BIN)/ruff format --check --quiet
	$(BIN)/ruff check --quiet
	nice -n 19 $(BIN)/mypy
endef

lint: all build/plain/built
	$(call lint,$(C_FILES))

format: .venv/ready
	@clang-format -i $(C_FILES)
	$(BIN)/ruff check --quiet --fix-only
	$(BIN)/ruff format --quiet

clean:
	rm -rf build dist
