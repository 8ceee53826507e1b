# Sets up the simulated GPU machine in .cache/gpu: 9 GB, most of it two CUDA builds of torch.
# It needs x86-64 Linux, g++ 12, gdb and the headers of libibverbs.
GPU := .cache/gpu
SIMULATOR := tests/gpu/simulator
NATIVE := $(SIMULATOR)/native
# The last release with ProcessGroupNCCL, and the newest, which has nccl2 alone.
TORCH_RELEASES ?= 2.14.1 2.16.0
# For two incidents: one hangs after an RDMA error, and one gives up on a GPU that NVML does not show.
NCCL_RELEASES := 2.27.7 2.21.5
# For `make test-releases`, besides those and the ones that torch brings.
MORE_NCCL_RELEASES := 2.23.4 2.26.2 2.28.9
# Like the one in the first incident, this release dies on a taken port. Later ones move off it.
ACCELERATE := accelerate==1.5.2

NEWEST := $(GPU)/torch-$(lastword $(TORCH_RELEASES))
NVIDIA := $(NEWEST)/packages/nvidia
HEADERS := $(NEWEST)/.installed
COMPILE := $(CXX) -std=c++20 -O2 -Wall -Wno-deprecated-declarations -fPIC -isystem $(NVIDIA)/cu13/include
objects = $(patsubst $(NATIVE)/%.cpp,$(GPU)/objects/%.o,$(filter-out %/torch_kernels.cpp,$(wildcard $1/*.cpp)))

.PHONY: simulator test-newest test-releases
simulator: $(GPU)/lib/libibverbs.so $(TORCH_RELEASES:%=$(GPU)/torch-%/packages/simulated_kernels.so)
simulator: $(GPU)/lib/libabsent_calls.so $(TORCH_RELEASES:%=$(GPU)/lib/.torch-%) $(NCCL_RELEASES:%=$(GPU)/lib/.nccl-%)
simulator: $(TORCH_RELEASES:%=$(GPU)/torch-%/.quick)
$(TORCH_RELEASES:%=$(GPU)/torch-%/.quick): %/.quick: | %/.installed

# What goes another way on the newest torch, on CPUs.
test-newest: $(NEWEST)/.installed
	$(NEWEST)/bin/pytest $(or $(ARGS),tests/launchers tests/run/test_patches.py \
		$(addprefix tests/backend/test_,group.py like_gloo.py order.py torch_suite.py))

# Healthy jobs on every release of NCCL.
test-releases: simulator $(MORE_NCCL_RELEASES:%=$(GPU)/lib/.nccl-%) $(VENV)/.dev
	EVERY_CASE=1 $(BIN)/pytest tests/gpu/test_releases.py $(ARGS)

# uv shares the files of equal wheels between environments.
$(BIN)/uv: | $(VENV)/.pip
	$(PIP) uv

.PRECIOUS: $(GPU)/torch-%/.installed
$(GPU)/torch-%/.installed: pyproject.toml | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(@D) --editable . torch==$* \
		$(ACCELERATE) nvidia-cuda-cccl nvidia-cuda-crt expecttest hypothesis pytest pytest-timeout
	cd $(@D) && ln -sfn lib/python3*/site-packages packages
	touch $@

.PRECIOUS: $(GPU)/nccl-%/.installed
$(GPU)/nccl-%/.installed: | $(BIN)/uv
	$(BIN)/uv pip install --quiet --no-deps --python $(BIN)/python --target $(@D) nvidia-nccl-cu12==$*
	touch $@

# Each libnccl's layout goes beside the simulator's libraries.
layout = mkdir -p $(@D) && cd $(@D) && gdb -q -batch -nx -x $(abspath $<) $(abspath $1)/nvidia/nccl/lib/libnccl.so.2
$(GPU)/lib/.nccl-%: $(SIMULATOR)/nccl_layout.py | $(GPU)/nccl-%/.installed
	$(call layout,$(GPU)/nccl-$*)
	touch $@
$(GPU)/lib/.torch-%: $(SIMULATOR)/nccl_layout.py | $(GPU)/torch-%/.installed
	$(call layout,$(GPU)/torch-$*/packages)
	touch $@

$(GPU)/objects/%.o: $(NATIVE)/%.cpp $(wildcard $(NATIVE)/*.h $(NATIVE)/verbs/*.h) | $(HEADERS)
	mkdir -p $(@D)
	$(COMPILE) -c $< -o $@

# One library is the driver, the runtime and NVML.
$(GPU)/lib/libcuda.so.1: $(call objects,$(NATIVE))
	mkdir -p $(@D)
	$(CXX) -shared $^ -Wl,-soname,libcuda.so.1 -o $@
	for name in libcuda.so libcudart.so.12 libnvidia-ml.so.1; do ln -sf libcuda.so.1 $(@D)/$$name; done

# NCCL tries these names first. Programs that are linked to the real libibverbs.so.1 keep that.
$(GPU)/lib/libibverbs.so: $(call objects,$(NATIVE)/verbs) $(GPU)/lib/libcuda.so.1
	$(CXX) -shared $^ -Wl,--version-script=$(NATIVE)/verbs/versions.map -o $@
	ln -sf libibverbs.so $(@D)/libmlx5.so

# torch does not load unless each call of NCCL's that it names exists. Those that 2.21.5 lacks end the process.
calls = nm -D --defined-only -j $1/nvidia/nccl/lib/libnccl.so.2
$(GPU)/lib/libabsent_calls.so: | $(HEADERS) $(GPU)/nccl-2.21.5/.installed $(GPU)/lib/libcuda.so.1
	$(call calls,$(GPU)/nccl-2.21.5) > $(GPU)/objects/old-calls
	$(call calls,$(NEWEST)/packages) | grep '^nccl' | grep -vxFf $(GPU)/objects/old-calls | \
		sed 's/.*/extern "C" void &() { sim::lacks("& in NCCL 2.21.5"); }/' | \
		$(COMPILE) -shared -include $(NATIVE)/runtime.h -x c++ - -o $@

# torch loads it through the entry point that it offers to makers of hardware.
$(GPU)/torch-%/packages/simulated_kernels.so: $(NATIVE)/torch_kernels.cpp $(SIMULATOR)/torch_plugin.py \
		| $(GPU)/torch-%/.installed $(HEADERS)
	cp $(SIMULATOR)/torch_plugin.py $(@D)/simulated_torch_plugin.py
	mkdir -p $(@D)/simulated_kernels-0.dist-info
	printf 'Metadata-Version: 2.1\nName: simulated-kernels\nVersion: 0\n' > $(@D)/simulated_kernels-0.dist-info/METADATA
	printf '[torch.backends]\nsimulated = simulated_torch_plugin:load\n' > $(@D)/simulated_kernels-0.dist-info/entry_points.txt
	$(COMPILE) -shared -O1 -isystem $(@D)/torch/include $< -L$(@D)/torch/lib -ltorch_cpu -lc10 -o $@
