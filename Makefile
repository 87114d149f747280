# `make run` and `make test` each do all their own set-up. CONTRIBUTING.md lists the other targets.

PYTHON ?= python3
RANKS ?= 2
WHEEL_PYTHONS ?= $(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])')
# Older ones also search the system headers, which takes four times as long.
CLANG_TIDY ?= clang-tidy-22
# With OFF clang-tidy takes each file alone, and so also finds missing includes and unused names.
UNITY ?= ON
VENV := .venv
UV_INSTALL := $(VENV)/bin/uv pip install --quiet --python $(VENV)
MPIRUN := mpirun --allow-run-as-root --oversubscribe --bind-to none
# One more worker than cores, since many tests wait for a deadline. Each takes a few GB.
WORKERS ?= $(shell echo $$(( $$(nproc) < 4 ? $$(nproc) + 1 : 4 )))
PYTEST = $(VENV)/bin/pytest --numprocesses $(WORKERS) --dist loadgroup
CPP_SOURCES = $(shell git ls-files '*.cpp' '*.cu' '*.h')
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)
# ccache, where it is installed. The settings let it cache files that use a precompiled header.
export CMAKE_CXX_COMPILER_LAUNCHER ?= $(shell command -v ccache)
export CCACHE_SLOPPINESS ?= pch_defines,time_macros,include_file_mtime,include_file_ctime

.NOTPARALLEL:
.PHONY: run build test test-cpp test-cuda-build test-python test-full soak gpu-bundle gpu-check bench lint format wheel clean

run: build
	$(MPIRUN) -np $(RANKS) $(VENV)/bin/ringfuse cnn $(if $(DATA),--data "$(DATA)") --timeline timeline.json

build: $(VENV)/has-build
	@echo "Building Ringfuse; the first time takes a few minutes."
	$(UV_INSTALL) --no-build-isolation --compile-bytecode --reinstall-package ringfuse --config-setting build-dir=build/python .

test: test-python test-cpp-thread
# Further layouts of two slow C++ tests, which `make test-cpp` runs.
test: LEFT_OUT := $(addprefix *ShuffledPrograms*_,6 7 9 64) *InASubsetComesFromItsFirstRank*_5

test-cpp: test-cpp-thread test-cpp-address

# The C++ tests under one sanitizer. `.ci/run` also builds some in the background, hence the lock.
build-cpp-%: $(VENV)/has-test
	mkdir -p build
	flock build/$*.lock $(VENV)/bin/cmake -S . -B build/$* -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=None \
	  -DCMAKE_CXX_FLAGS="-O1 -g1 -D_GLIBCXX_ASSERTIONS" -DRINGFUSE_BUILD_TESTS=ON \
	  -DRINGFUSE_WITH_MPI=OFF -DRINGFUSE_WITH_ONEDNN=OFF -DRINGFUSE_WITH_CUDA=OFF \
	  -DRINGFUSE_SANITIZE=$(subst address,address$(comma)undefined,$*)
	flock build/$*.lock $(VENV)/bin/cmake --build build/$* --target ringfuse_tests

# Address-space randomisation is off, because older sanitizer runtimes cannot start under the amount
# that newer kernels apply.
test-cpp-%: build-cpp-%
	$(call run_cpp_tests_except,$(LEFT_OUT)) & \
	RINGFUSE_TEST_GPU_DOUBLE=1 $(call run_cpp_tests_except,$(NOT_ON_GPU_DOUBLE) $(LEFT_OUT)); \
	on_double=$$?; wait $$! && exit $$on_double
run_cpp_tests_except = timeout 1200 $(shell setarch -R true 2>/dev/null && echo setarch -R) \
  build/$*/tests/cpp/ringfuse_tests --gtest_brief=1 --gtest_filter='-$(subst $() ,:,$(strip $1))'
# The second run, beside the first, puts the tensors on the GPU double. It leaves out the numerics that
# only the CPU promises, the CPU's own algorithms and faults in them, and the tests that use the double anyway.
NOT_ON_GPU_DOUBLE := *DoNotRoundAtEachHop* *ABucketAlwaysDoes* SharedMemory.* \
  *InTheMiddleOfATransfer* *InAFrozenTransfer* MessagesOfARankThatFailed.* Kernel* Tcp* Gpu* Streams.* \
  AdasumInChunks.* *Codec* *Quantized* Pacing.* *WithDigest* Agreement.* Autotune.* CostModel.* HalvingDoubling.* HandBack.* Heap.* SingleCopy.* ZeroCopy.*
comma := ,

# The kernels compile for each architecture with no spills, and our declarations of NCCL agree with
# its header. That needs the CUDA toolkit and NCCL, but no GPU. The Python tests load the double.
test-cuda-build: $(VENV)/has-test
	$(VENV)/bin/cmake -S . -B build/cuda -G Ninja --log-level=WARNING -DRINGFUSE_BUILD_TESTS=ON \
	  -DRINGFUSE_WERROR=ON -DRINGFUSE_WITH_MPI=OFF -DRINGFUSE_WITH_ONEDNN=OFF
	$(VENV)/bin/cmake --build build/cuda --target ringfuse_cuda_checks ringfuse_cuda_double

gpu-bundle:
	PYTHON="$(PYTHON)" tools/gpu-bundle $(GPU_PYTHON)

# Unlike the other targets, it downloads nothing.
gpu-check:
	PYTHON="$(PYTHON)" tools/gpu-check

test-python: build test-cuda-build $(VENV)/has-test build/seaweedfs
	PYTHONPATH="$(CURDIR)/tests/python/startup" XLA_FLAGS="$(QUICK_XLA)" $(PYTEST) -m 'not full'
# Only LLVM does less. XLA's own passes, which may merge, drop or reorder our calls, all run.
QUICK_XLA := --xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true

test-full: test-python test-cpp $(VENV)/has-stacks
	$(MAKE) lint UNITY=OFF
	tools/system-packages browser
	tools/system-packages ssh
	tools/system-packages slurm
	$(PYTEST) -m 'full and not alone'
	$(VENV)/bin/pytest -m alone

soak: build $(VENV)/has-test
	PYTHONPATH=tests/python/scripts $(VENV)/bin/python tests/python/support/soak.py $(SOAK)

bench: build $(VENV)/has-stacks build/seaweedfs
	tools/system-packages browser
	$(UV_INSTALL) --group bench
	$(VENV)/bin/python benchmarks/table.py $(BENCH)

lint: $(VENV)/has-lint
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	PYTHONPATH=python $(VENV)/bin/lint-imports --no-cache
	$(VENV)/bin/python tools/check-layers
	clang-format --dry-run --Werror $(CPP_SOURCES)
	$(VENV)/bin/cmake -S . -B build/lint -G Ninja --log-level=WARNING -DRINGFUSE_BUILD_TESTS=ON \
	  -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON -DRINGFUSE_UNITY=$(UNITY) \
	  -DRINGFUSE_BUILD_PYTHON=ON -DPython_EXECUTABLE="$(CURDIR)/$(VENV)/bin/python" \
	  -Dpybind11_DIR="$$($(VENV)/bin/pybind11-config --cmakedir)"
	run-$(CLANG_TIDY) -quiet -hide-progress -j "$$(nproc)" -p build/lint '\.c(pp|xx)$$' \
	  -extra-arg=-idirafter"$$(c++ -print-file-name=include)"  # For omp.h.

format: $(VENV)/has-lint
	$(VENV)/bin/ruff format
	$(VENV)/bin/ruff check --fix
	clang-format -i $(CPP_SOURCES)

wheel: $(VENV)/has-build
	$(UV_INSTALL) --group wheel
	tools/wheel $(WHEEL_PYTHONS)

clean:
	rm -rf build dist $(VENV)

$(VENV)/has-build: pyproject.toml tools/system-packages
	tools/system-packages build
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet "uv>=0.7"
	$(UV_INSTALL) --group build --requirement pyproject.toml
	touch $@

$(VENV)/has-test: $(VENV)/has-build
	tools/system-packages test
	$(UV_INSTALL) --group test --requirement pyproject.toml --all-extras --compile-bytecode
	touch $@

$(VENV)/has-stacks: $(VENV)/has-test
	$(UV_INSTALL) --group stacks
	touch $@

# The tests' S3 server. Without micromamba they use moto's.
build/seaweedfs:
	if command -v micromamba; then micromamba create --quiet --yes --prefix "$(CURDIR)/$@" --channel conda-forge seaweedfs; fi

$(VENV)/has-lint: $(VENV)/has-test
	tools/system-packages lint
	$(UV_INSTALL) --group lint
	touch $@
