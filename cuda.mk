# The plug-ins that hold all NVIDIA code. cuda.so is built where nvcc is found; cudnn.so and nccl.so where their
# headers are too. `make NVCC=` leaves them all out.
NVCC ?= $(firstword $(shell command -v nvcc) $(wildcard /usr/local/cuda/bin/nvcc))
# cuDNN's frontend is a set of headers that NVIDIA ships in a Python package. This may name a copy, or be empty.
CUDNN_FRONTEND ?= build/cudnn-frontend/include

CUDA_SOURCES := $(wildcard $(foreach folder,cuda cuda/*,lib/compute/$(folder)/*.cu lib/compute/$(folder)/*.cpp))
COMPILE_CXX  := -std=c++17 -Ilib -fPIC -fvisibility=hidden -Wall -Wextra $(WERROR)
PLUGIN_DIR   := $(BUILD)/lib/gradpipe
PLUGINS      :=

ifneq ($(NVCC),)
ifneq ($(shell $(NVCC) --version | grep -E 'release ([0-9]|1[01])\.'),)
$(warning $(NVCC) is older than CUDA 12, so this build is for the CPU alone)
override NVCC :=
endif
endif

ifneq ($(NVCC),)
CUDA_HOME ?= $(abspath $(dir $(realpath $(shell command -v $(NVCC))))..)
# Code for sm_86 also serves sm_89. CUDA knows the last two from 12.8 on.
ifndef CUDA_ARCHS
CUDA_ARCHS := $(filter $(patsubst sm_%,%,$(shell $(NVCC) --list-gpu-code)),75 80 86 90 100 120)
endif
# Where cuDNN and NCCL are looked for, as folders with include/ and lib/ or lib64/. The plug-ins remember them.
NVIDIA_ROOTS ?= $(CUDA_HOME)
NVIDIA_INCLUDES := $(addprefix -isystem ,$(filter-out /usr/include,$(NVIDIA_ROOTS:%=%/include)))
NVIDIA_LINK := -shared -Wl,--enable-new-dtags \
               $(foreach folder,$(wildcard $(NVIDIA_ROOTS:%=%/lib64) $(NVIDIA_ROOTS:%=%/lib)),-L$(folder) -Wl,-rpath,$(abspath $(folder)))
has_header = $(shell $(CXX) $(NVIDIA_INCLUDES) -include $(1) -E -x c++ /dev/null >/dev/null 2>&1 && echo yes)
PLUGINS := $(PLUGIN_DIR)/cuda.so $(if $(and $(CUDNN_FRONTEND),$(call has_header,cudnn_version.h)),$(PLUGIN_DIR)/cudnn.so) \
           $(if $(call has_header,nccl.h),$(PLUGIN_DIR)/nccl.so)
endif

# Turing has a PTX of its own, which no later GPU may run. For the others the kernels use nothing newer than the first of
# them, so one PTX gives the machine code for each, and is kept for later ones.
TURING      := $(filter 75,$(CUDA_ARCHS))
LATER_ARCHS := $(filter-out 75,$(CUDA_ARCHS))
PTX_ARCH    := compute_$(firstword $(LATER_ARCHS))
COMMA       := ,
TURING_CODE := -gencode arch=compute_75,code=sm_75
LATER_CODE  := -gencode 'arch=$(PTX_ARCH),code=[$(subst $() ,$(COMMA),$(LATER_ARCHS:%=sm_%) $(PTX_ARCH))]'
GENCODE     := $(if $(TURING),$(TURING_CODE)) $(if $(LATER_ARCHS),$(LATER_CODE))
OLDEST_ARCH := -DOLDEST_CAPABILITY=$(firstword $(TURING) $(LATER_ARCHS))
# ptxas reports any use of local memory, which is where spilled registers go; STRICT=1 makes that an error.
NVCC_FLAGS := -std=c++17 -Ilib -O2 $(GENCODE) $(OLDEST_ARCH) -lineinfo -Xcompiler -fPIC,-fvisibility=hidden \
              -Xptxas -warn-spills,-warn-lmem-usage $(if $(STRICT),-Werror all-warnings -Xptxas -Werror)

$(BUILD)/obj/%.cu.o: %.cu cuda.mk
	@mkdir -p $(@D)
	$(NVCC) $(NVCC_FLAGS) -MMD -MP -MF $(@:.o=.d) -c $< -o $@

$(BUILD)/obj/%.cpp.o: %.cpp cuda.mk
	@mkdir -p $(@D)
	$(CXX) $(COMPILE_CXX) $(NVIDIA_INCLUDES) $(OLDEST_ARCH) -O2 $(EXTRA_CXX) -MMD -MP -c $< -o $@

$(PLUGIN_DIR)/cuda.so: $(CUDA_SOURCES:%=$(BUILD)/obj/%.o)
	@mkdir -p $(@D)
	$(CXX) $^ $(NVIDIA_LINK) -lcublasLt -lcudart -o $@

$(PLUGIN_DIR)/nccl.so: $(BUILD)/obj/lib/parallel/nccl/library.cpp.o
	@mkdir -p $(@D)
	$(CXX) $^ $(NVIDIA_LINK) -lnccl -o $@

build/cudnn-frontend/include/cudnn_frontend.h: lib/compute/cudnn/frontend.txt
	scripts/fetch-cudnn-frontend $< build/cudnn-frontend
	@touch $@

# It only describes graphs, and takes three times as long to compile with optimisation.
$(BUILD)/obj/lib/compute/cudnn/attention.cpp.o: EXTRA_CXX := -O0 -ffunction-sections -isystem $(CUDNN_FRONTEND) -DCUDNN_FRONTEND_SKIP_JSON_LIB
$(BUILD)/obj/lib/compute/cudnn/attention.cpp.o: $(CUDNN_FRONTEND)/cudnn_frontend.h
$(PLUGIN_DIR)/cudnn.so: $(BUILD)/obj/lib/compute/cudnn/attention.cpp.o $(BUILD)/obj/lib/compute/cudnn/convolution.cpp.o
	@mkdir -p $(@D)
	$(CXX) $^ $(NVIDIA_LINK) -Wl,--gc-sections,-z,defs,--as-needed $(addprefix -L,$(wildcard $(CUDA_HOME)/lib*/stubs)) \
	    -lcudnn -lcudart -lnvrtc -lcuda -o $@
