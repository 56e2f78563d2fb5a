# The commands for users and contributors. CMake does the building.

PREFIX ?= /usr/local
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
PYTHON ?= python3
VENV := build/venv
C_FILES = $(shell find src tests bench -name '*.[ch]')
CUDA_FILES = $(shell find src tests bench -name '*.cu' -o -name '*.cuh' -o -name '*.cpp')
ARM_FILES = $(wildcard src/backend/cpu/neon*.c)
X86_FILES = $(wildcard src/backend/cpu/avx*.c src/backend/cpu/amx.c)
ON_ARM := $(filter arm64 aarch64,$(shell uname -m))
HOST_FILES = $(filter-out $(if $(ON_ARM),$(X86_FILES),$(ARM_FILES)) $(GPU_ONLY_FILES),\
	$(filter %.c,$(C_FILES)))
GPU_ONLY_FILES = bench/cuda/speed.c tests/unit/backend/test_cuda.c tests/cuda/old_driver.c \
	bench/mlx.c tests/unit/backend/test_mlx.c

# A plain `make` includes CUDA where there is a GPU to use it, and compiles for that GPU alone.
# WSL keeps nvidia-smi in a folder that sudo drops from the PATH.
export PATH := $(PATH):/usr/local/cuda/bin:/usr/lib/wsl/lib
GPUS := $(sort $(subst 90,90a,$(subst .,,$(filter 8.% 9.% 10.% 11.% 12.%,\
	$(shell PATH="$(PATH)" nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2> /dev/null)))))
HAS_NVCC := $(shell PATH="$(PATH)" scripts/install-packages cuda 2> /dev/null && echo yes)
HAD_CUDA = $(shell grep -s '^QWARM_CUDA:BOOL=ON' build/CMakeCache.txt)
NATIVE_CUDA = $(if $(and $(GPUS),$(HAS_NVCC)),-DQWARM_CUDA=ON -DQWARM_CUDA_ARCHS="$(GPUS)",-DQWARM_CUDA=OFF)

# It includes MLX on Apple Silicon. MLX comes from Apple's wheel, so that its version is the one
# that the tests ran on. $(MLX_WHEEL) is a file that says where that was installed.
ON_MAC := $(findstring Darwin arm64,$(shell uname -sm))
MLX_WHEEL := build/mlx/root
WITH_MLX = $(NATIVE_CUDA) -DQWARM_MLX=$(if $(ON_MAC),ON,BESIDE) -DMLX_ROOT="$$(cat $(MLX_WHEEL))"
NATIVE = $(if $(ON_MAC),$(WITH_MLX),$(NATIVE_CUDA) -DQWARM_MLX=OFF)

# $(call compile,FOLDER,CMAKE FLAGS,TARGET)
define compile
	@cmake -S . -B $(1) $(2) $(CMAKE_FLAGS) --log-level=WARNING > /dev/null
	@MAKEFLAGS=--no-print-directory cmake --build $(1) --parallel $(JOBS) --target $(3)
endef

.PHONY: all cuda test-cuda test-emulated test-emulated-all gpu-check mlx mlx-tools test-mlx mac-check \
	mac-cross run demo test test-quick test-unit test-e2e test-arm test-sanitizers test-agents fuzz lint format \
	bench-tools test-tools sanitizer-tools sanitized-server sanitized-unit test-threads test-slow \
	test-install install package clean

all: $(if $(ON_MAC),$(MLX_WHEEL))
	@scripts/install-packages build
	$(if $(GPUS),$(if $(HAS_NVCC),,@echo "Building without CUDA: 'make cuda' says what it needs."))
	$(if $(GPUS),,$(if $(HAD_CUDA),@echo "Building without CUDA this time: nvidia-smi finds no GPU."))
	$(call compile,build,$(NATIVE),qwarm)

# For every GPU, with or without one here.
cuda:
	@scripts/install-packages build cuda
	$(call compile,build/cuda,-DQWARM_CUDA=ON,qwarm)

# Without a GPU this compiles and links everything, and checks that the server still starts.
test-cuda: $(VENV)/ready
	@scripts/install-packages build test cuda
	$(call compile,build/cuda,-DQWARM_CUDA=ON -DQWARM_TESTS=ON,$(GPU_PROGRAMS))
	cd build/cuda && ctest --output-on-failure -L cuda
	QWARM_BINARY=$(CURDIR)/build/cuda/qwarm $(VENV)/bin/pytest tests/cuda
GPU_PROGRAMS := qwarm test_backend test_cuda dump_guesses bench_cuda

# Runs the CUDA kernels on the CPU. test-emulated has a few tests of the code for an H100;
# test-emulated-all has all that an emulator can finish, for ARCH=90 or 86.
ARCH ?= 90
EMULATED = $(NATIVE) -DQWARM_TESTS=ON -DQWARM_EMULATE_GPU=ON
test-emulated: $(VENV)/ready
	@scripts/install-packages build test
	$(call compile,build,$(EMULATED),sm90_test_cuda sm90_qwarm)
	echo '*mixed*' 'drafts*' 'guesses*' 'host*' 'scoring*' | xargs -n 1 -P $(JOBS) build/sm90/test_cuda
	QWARM_BINARY=$(CURDIR)/build/sm90/qwarm $(VENV)/bin/pytest tests/cuda/test_decoding.py -m 'not heavy'

test-emulated-all: $(VENV)/ready
	@scripts/install-packages build test
	$(call compile,build,$(EMULATED),$(addprefix sm$(ARCH)_,qwarm test_backend test_cuda dump_guesses))
	build/sm$(ARCH)/test_backend cuda
	build/sm$(ARCH)/test_cuda '*' 'long_*'
	QWARM_BINARY=$(CURDIR)/build/sm$(ARCH)/qwarm $(VENV)/bin/pytest tests/cuda/test_decoding.py

# On a GPU host: builds, checks and times it all.
gpu-check: test-cuda
	scripts/gpu-check build/cuda

# build/mlx/qwarm, with or without a Mac.
mlx: $(MLX_WHEEL)
	@scripts/install-packages build
	$(call compile,build,$(WITH_MLX),mlx_qwarm)

mlx-tools: $(MLX_WHEEL) $(VENV)/ready
	@scripts/install-packages build test
	$(call compile,build,$(WITH_MLX) -DQWARM_TESTS=ON,mlx_programs)

# On MLX's CPU device, and then on its GPU if there is one; exit status 77 means that there is none.
test-mlx: mlx-tools
	build/mlx/test_backend mlx
	build/mlx/test_mlx
	build/mlx/test_backend mlx-gpu || [ $$? = 77 ]
	QWARM_BINARY=$(CURDIR)/build/mlx/qwarm $(VENV)/bin/pytest tests/mlx

# On a Mac: checks the GPU's numbers, and prints its speeds beside mlx-lm's and qMLX's.
mac-check: test-mlx
	build/mlx/venv/bin/pip install --quiet mlx-lm==0.32.2
	PYTHONPATH=tests QWARM_BINARY=$(CURDIR)/build/mlx/qwarm $(VENV)/bin/python bench/mac_check.py \
		$(if $(MODEL),"$(MODEL)") $(ARGS)

# On Debian: compiles and links everything for Apple Silicon. The first run downloads zig and MLX.
mac-cross: $(VENV)/ready
	@scripts/install-packages build test
	JOBS=$(JOBS) scripts/mac-cross

$(MLX_WHEEL): tests/requirements.txt
	@scripts/install-packages python
	$(PYTHON) -m venv --clear build/mlx/venv
	build/mlx/venv/bin/pip install --quiet "$$(grep '^mlx\[' $<)"
	@root=$$(build/mlx/venv/bin/python -m mlx --cmake-dir) && echo "$$root" > $@

run: all
	build/qwarm serve $(if $(MODEL),"$(MODEL)") $(ARGS)

demo: all
	@scripts/install-packages python
	@PYTHONPATH=tests $(PYTHON) scripts/demo.py

# A contributor's loop: the quick unit tests, and one pass over the server from outside.
# TESTS=tests/e2e/FOLDER runs other end-to-end tests instead.
TESTS ?= tests/e2e/cli tests/e2e/runtime tests/e2e/chat tests/e2e/reply
test-quick: test-tools $(VENV)/ready
	cd build && QWARM_TEST_SEEDS=2 ctest --parallel $(JOBS) --output-on-failure -E 'kernels|backend|cuda'
	QWARM_BACKEND=cpu $(VENV)/bin/pytest -x -m 'not heavy' $(TESTS)

test: test-unit test-e2e $(if $(ON_MAC),test-mlx)

test-tools: $(if $(ON_MAC),$(MLX_WHEEL))
	@scripts/install-packages build python test
	$(call compile,build,$(NATIVE) -DQWARM_TESTS=ON,all)

bench-tools: test-tools $(VENV)/ready

test-unit: test-tools
	cd build && ctest --parallel $(JOBS) --output-on-failure $(CTEST_FLAGS)

# These expect the CPU's rounding; test-cuda and test-mlx are for GPUs.
test-e2e: test-tools $(VENV)/ready
	@scripts/install-packages e2e
	QWARM_BACKEND=cpu $(VENV)/bin/pytest

# On x86 Linux: the NEON kernels, on three emulated processors. An Arm machine has `make test`.
test-arm:
	@scripts/install-packages build arm
	$(call compile,build/arm,-DCMAKE_TOOLCHAIN_FILE=cmake/aarch64-linux.cmake -DQWARM_CORE_ONLY=ON \
		-DQWARM_TESTS=ON,test_kernels test_backend)
	cd build/arm && ctest --parallel $(JOBS) --output-on-failure -L arm

# The real Claude Code and Codex, from their makers' packages: a download of 330 MB.
test-agents: all $(VENV)/ready
	$(VENV)/bin/pip install --quiet -r tests/agents/requirements.txt
	$(VENV)/bin/pytest tests/agents

sanitizer-tools:
	@scripts/install-packages build test
	$(call compile,build/asan,-DQWARM_TESTS=ON -DQWARM_SANITIZE=address$(COMMA)undefined,all)

test-sanitizers: sanitized-unit sanitized-server test-threads

sanitized-server: sanitizer-tools $(VENV)/ready
	@scripts/install-packages e2e
	LSAN_OPTIONS=suppressions=$(CURDIR)/tests/data/lsan.supp:print_suppressions=0 \
		QWARM_BINARY=$(CURDIR)/build/asan/qwarm $(VENV)/bin/pytest -m 'not heavy'

sanitized-unit: sanitizer-tools
	cd build/asan && ctest --parallel $(JOBS) --output-on-failure

test-threads: $(VENV)/ready
	@scripts/install-packages build test
	$(call compile,build/tsan,-DQWARM_TESTS=ON -DQWARM_SANITIZE=thread,\
		qwarm test_model test_peers test_resume test_eviction test_crowd)
	cd build/tsan && QWARM_TEST_SEEDS=2 ctest --parallel $(JOBS) --output-on-failure \
		-R 'model|peers|resume|eviction|crowd'
	QWARM_BINARY=$(CURDIR)/build/tsan/qwarm $(VENV)/bin/pytest -m threads
COMMA := ,

# What .ci/run leaves out, on x86 Linux. Run it after a change to threads or kernels.
test-slow: test-threads test-arm test-emulated test-cuda

# libFuzzer on each of our parsers, for SECONDS each; TARGETS names some.
fuzz: $(VENV)/ready
	@scripts/install-packages build test fuzz
	$(call compile,build/fuzzing,-DCMAKE_C_COMPILER=clang -DQWARM_TESTS=ON \
		-DQWARM_SANITIZE=address$(COMMA)undefined$(COMMA)fuzzer-no-link,fuzz)
	PYTHONPATH=tests:tests/e2e $(VENV)/bin/python tests/fuzz/seeds.py build/fuzzing/work
	scripts/fuzz $(or $(SECONDS),60) $(TARGETS)

# STEPS limits the static analyzer's work per function, which is most of lint's time.
STEPS ?= 225000
# One file a process: given several, the analyzer can take other functions for va_start.
TIDY = xargs -I FILE -P $(JOBS) clang-tidy --quiet \
	$(addprefix --extra-arg=,-Xclang -analyzer-config -Xclang max-nodes=$(STEPS)) FILE
lint: $(VENV)/ready
	@scripts/install-packages build test lint
	$(call compile,build/lint,-DQWARM_TESTS=ON,qwarm)
	@clang-format --dry-run --Werror $(C_FILES) $(CUDA_FILES)
	@printf '%s\n' $(HOST_FILES) | $(TIDY) -p build/lint 2> /dev/null
	printf '%s\n' $(GPU_ONLY_FILES) | $(TIDY) -- -std=c11 -Isrc -Itests -D_GNU_SOURCE \
		$$(pkg-config --cflags json-c) 2> /dev/null
ifeq ($(shell uname -sm),Linux x86_64)
	@scripts/install-packages arm
	printf '%s\n' $(ARM_FILES) src/backend/cpu/kernels.c | $(TIDY) -- --target=aarch64-linux-gnu \
		-march=armv8.2-a+dotprod+i8mm -std=c11 -Isrc -D_GNU_SOURCE -DQW_HAS_I8MM 2> /dev/null
endif
	scripts/check-layers
	scripts/check-calls build/lint
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy

format: $(VENV)/ready
	@scripts/install-packages lint
	@clang-format -i $(C_FILES) $(CUDA_FILES)
	$(VENV)/bin/ruff format

$(VENV)/ready: tests/requirements.txt
	@scripts/install-packages python
	test -x $(VENV)/bin/python || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet -r $<
	@touch $@

# An existing build keeps its back ends. Choosing them again under sudo, whose PATH may lack nvcc or
# nvidia-smi, would drop CUDA.
install: $(if $(wildcard build/qwarm),,all)
	$(call compile,build,,qwarm)
	@rm -f build/install_manifest.txt # After `sudo make install` it is root's.
	DESTDIR="$(DESTDIR)" cmake --install build --prefix "$(PREFIX)"

package: all
	@scripts/install-packages package
	@scripts/package

# On Debian and its derivatives.
test-install: package $(VENV)/ready
	@scripts/install-packages e2e
	$(VENV)/bin/pytest tests/install

clean:
	rm -rf build
