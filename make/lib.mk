# The C libraries, and the packages that hold them. scripts/dist runs these rules with its own BUILD, CC and GOARCH.

.PHONY: lib core backends wheel dist
CFLAGS ?= -O2 -g
PYTHON ?= python3
LINK_LIBRARY = $(CC) -std=c11 -Wall -Wextra $(CFLAGS) -fPIC -shared -pthread -Wl,-z,defs,-z,nodelete,-Bsymbolic-functions \
	-Wl,-soname,$(@F) -Ibindings/c -o $@ $(filter %.c,$^)

STAND_INS = libcudart.so.12 libcudart.so.13 libcuda.so.1 libnvidia-ml.so.1 libcublas.so.13 libcublasLt.so.13 libcudnn.so.9

lib: core $(BUILD)/lib/libtutti.so $(BUILD)/lib/libnccl.so.2 $(STAND_INS:%=$(BUILD)/lib/remote/%)
	@mkdir -p $(BUILD)/include $(BUILD)/lib/pkgconfig
	cp bindings/c/tutti*.h $(BUILD)/include
	cp bindings/c/tutti.pc $(BUILD)/lib/pkgconfig

core:
	CGO_ENABLED=1 $(GO_BUILD) -buildmode=c-shared -ldflags='$(GO_LDFLAGS) -w' -o $(BUILD)/lib/libtutti-core.so ./bindings/c/core
	@rm -f $(BUILD)/lib/libtutti-core.h

$(BUILD)/lib/libtutti.so: $(wildcard bindings/c/*.[ch])
	@mkdir -p $(@D)
	$(LINK_LIBRARY) -ldl

$(BUILD)/lib/libnccl.so.2: $(wildcard bindings/nccl/*.[ch]) $(BUILD)/lib/libtutti.so
	$(LINK_LIBRARY) -L$(@D) -ltutti -ldl '-Wl,-rpath,$$ORIGIN'
	ln -sf $(@F) $(@D)/libnccl.so

# Each symbol gets the library's name as its version, as NVIDIA's have.
$(BUILD)/lib/remote/libcudart.so.%: $(wildcard bindings/cudart/*) $(BUILD)/lib/libtutti.so
	@mkdir -p $(@D)
	$(LINK_LIBRARY) -DCUDA_MAJOR=$* -Wl,--default-symver -L$(@D)/.. -ltutti -ldl '-Wl,-rpath,$$ORIGIN/..'

# Those of the driver and NVML have no version, and the others are versioned likewise.
$(BUILD)/lib/remote/libcublas% $(BUILD)/lib/remote/libcudnn%: VERSIONED = -Wl,--default-symver
.SECONDEXPANSION:
$(addprefix $(BUILD)/lib/remote/,$(filter-out libcudart%,$(STAND_INS))): $(BUILD)/lib/remote/lib%: \
		bindings/cudalibs/$$(basename $$(basename $$*)).c bindings/cudalibs/forward.c $(wildcard bindings/cudalibs/*.def bindings/cudalibs/*.h) $(BUILD)/lib/libtutti.so
	@mkdir -p $(@D)
	$(LINK_LIBRARY) $(VERSIONED) -L$(@D)/.. -ltutti '-Wl,-rpath,$$ORIGIN/..'

# The PyTorch backend, for the versions in TORCH. For any other, the package compiles it on first use.
TORCH ?=
ALL_TORCH := $(shell grep -o 'headers:torch==[0-9.]*[0-9]' scripts/conda.txt | cut -d= -f3)

$(BUILD)/torch/backend-%.so: $(wildcard bindings/torch/*pp) bindings/c/tutti.h bindings/c/backend.h bindings/python/tutti/_torch/build.py
	CXX='$(CXX)' $(PYTHON) bindings/python/tutti/_torch/build.py $@ "$$(scripts/install headers)/torch-$*/include" bindings/torch bindings/c

backends:
	@printf '%s\n' $(TORCH) | xargs -r -P "$$(nproc)" -I {} $(MAKE) -s $(BUILD)/torch/backend-{}.so

wheel: all lib backends
	rm -f $(BUILD)/tutti-*.whl
	$(PYTHON) bindings/python/pack.py $(BUILD) --torch $(TORCH)

dist:
	@scripts/dist $(VERSION) $(BUILD)/dist '$(or $(TORCH),$(ALL_TORCH))'
