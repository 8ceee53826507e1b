# Real vLLM and Ray, in an environment on top of $(VENV): 2.4 GB.
SERVING := .cache/serving
SERVING_PIP := $(SERVING)/bin/python -m pip install --quiet --no-compile --no-warn-conflicts

.PHONY: test-serving
# Needs root.
test-serving: $(SERVING)/.done $(VENV)/.quick simulator
	$(BIN)/pytest -n 2 --dist loadfile -m serving $(ARGS)

# vLLM lists what every platform needs first, and CUDA's packages from numba on.
$(SERVING)/.done: tests/serving/serving.mk | $(VENV)/.integration
	$(BIN)/python -m venv --clear --without-pip $(SERVING)
	echo "import site; site.addsitedir('$$(realpath $(VENV)/lib/python3*/site-packages)')" \
		> "$$(realpath $(SERVING)/lib/python3*/site-packages)/below.pth"
	$(SERVING_PIP) --no-deps vllm==0.36.0
	sed -n '/^Requires-Dist: numba/q; s/^Requires-Dist: //p' $(SERVING)/lib/python3*/site-packages/vllm-*/METADATA \
		> $(SERVING)/requirements.txt
	$(SERVING_PIP) --requirement $(SERVING)/requirements.txt --group torch 'ray[train,default]==2.61.0'
	touch $@
