# Sets up the simulated GPU machine in .cache/gpu: 9 GB, most of it two CUDA builds of torch.
# It needs x86-64 Linux, g++ 12 and a conda client, which CONDA names.
CONDA ?= micromamba
GPU := .cache/gpu
SIMULATOR := tests/gpu/simulator
NATIVE := $(SIMULATOR)/native
# The last release with ProcessGroupNCCL, and the newest, which has nccl2 alone.
TORCH_RELEASES ?= 2.14.1 2.16.0
# Like the one in the first incident, this release dies on a taken port. Later ones move off it.
ACCELERATE := accelerate==1.5.2

NEWEST := $(GPU)/torch-$(lastword $(TORCH_RELEASES))
NVIDIA := $(NEWEST)/packages/nvidia
HEADERS := $(NEWEST)/.installed
LIBRARY := $(CXX) -std=c++20 -O2 -Wall -shared -fPIC -isystem $(NVIDIA)/cu13/include
HARDWARE := $(filter-out %/newer_nccl.cpp %/torch_kernels.cpp,$(wildcard $(NATIVE)/*.cpp))

.PHONY: simulator test-newest
simulator: $(GPU)/lib/libnewer_nccl.so $(TORCH_RELEASES:%=$(GPU)/torch-%/packages/simulated_kernels.so)
simulator: $(TORCH_RELEASES:%=$(GPU)/torch-%/.quick)
$(TORCH_RELEASES:%=$(GPU)/torch-%/.quick): %/.quick: | %/.installed

# What goes another way on the newest torch, on CPUs.
test-newest: $(NEWEST)/.installed
	$(NEWEST)/bin/pytest $(or $(ARGS),tests/launchers tests/run/test_patches.py \
		$(addprefix tests/backend/test_,group.py like_gloo.py order.py torch_suite.py))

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

# Unlike later builds, this one links the CUDA runtime dynamically, so ours can take its place.
$(GPU)/nccl/lib/libnccl.so.2:
	$(CONDA) create --quiet --yes --no-deps --prefix $(abspath $(GPU)/nccl) --channel conda-forge nccl=2.14.3.1=h0800d71_0

# One library is the driver, the runtime and NVML.
$(GPU)/lib/libcuda.so.1: $(HARDWARE) $(wildcard $(NATIVE)/*.h) $(NATIVE)/versions.map | $(HEADERS)
	mkdir -p $(@D)
	$(LIBRARY) $(HARDWARE) -Wl,-soname,libcuda.so.1,--version-script=$(NATIVE)/versions.map -o $@
	for name in libcuda.so libcudart.so.11.0 libnvidia-ml.so.1; do ln -sf libcuda.so.1 $(@D)/$$name; done

$(GPU)/lib/libnewer_nccl.so: $(NATIVE)/newer_nccl.cpp $(GPU)/lib/libcuda.so.1 | $(GPU)/nccl/lib/libnccl.so.2
	ln -sf ../nccl/lib/libnccl.so.2 $(@D)
	$(LIBRARY) -isystem $(NVIDIA)/nccl/include $^ $(@D)/libnccl.so.2 -o $@

# torch loads it through the entry point that it offers to makers of hardware.
$(GPU)/torch-%/packages/simulated_kernels.so: $(NATIVE)/torch_kernels.cpp $(SIMULATOR)/torch_plugin.py \
		| $(GPU)/torch-%/.installed $(HEADERS)
	cp $(SIMULATOR)/torch_plugin.py $(@D)/simulated_torch_plugin.py
	mkdir -p $(@D)/simulated_kernels-0.dist-info
	printf 'Metadata-Version: 2.1\nName: simulated-kernels\nVersion: 0\n' > $(@D)/simulated_kernels-0.dist-info/METADATA
	printf '[torch.backends]\nsimulated = simulated_torch_plugin:load\n' > $(@D)/simulated_kernels-0.dist-info/entry_points.txt
	$(LIBRARY) -O1 -isystem $(@D)/torch/include $< -L$(@D)/torch/lib -ltorch_cpu -lc10 -o $@
