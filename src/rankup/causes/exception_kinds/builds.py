"""Packages that do not fit each other or the machine, and kernels that do not compile."""

KINDS = (
    (
        r"numpy\.\w+ size changed|multiarray failed to import|_ARRAY_API|Numpy is not available",
        "A package was built for NumPy 1. Upgrade it, or install 'numpy<2'.",
    ),
    (
        "module compiled against API version",
        "A package was built for a newer NumPy. Upgrade NumPy, or build the package again against this one.",
    ),
    (
        r"version.{0,12}\d\.\d.{0,80}(?:does not|doesn't) match .{0,60}version(?!.*accepting)",
        "Two packages must be of one release. Pin both to the same version, on every node.",
    ),
    (
        r"operand type\(s\) for \|: '(?:type|\w*\.?_?GenericAlias)'|'type' object is not subscriptable",
        "The code was written for a newer Python. Upgrade Python, or take an older release of that package.",
    ),
    (
        "No module named '(?:pkg_resources|distutils)'",
        "Install setuptools, which brings that module; for pkg_resources, 'setuptools<81'.",
    ),
    (
        r"infer_schema\(func\)",
        "The package was written for a newer PyTorch. Upgrade torch, or take an older release of the "
        "package.",
    ),
    (
        "CUDA Setup failed|libbitsandbytes",
        "bitsandbytes has no library for this CUDA. Upgrade it, and put CUDA's lib directory in "
        "LD_LIBRARY_PATH.",
    ),
    (
        "operator torchvision::|torchvision' has no attribute|_OpNamespace|Tried to instantiate class"
        r"|No module named '[\w.]+\._C'|No such operator|is not compiled with GPU support"
        "|load any common_ops",
        "A package's compiled operators did not load. Install its build for this torch and GPU, or build it "
        "again, and do not start the job inside its source tree.",
    ),
    (
        "out of resource: shared memory",
        "The Triton kernel was tuned for a GPU with more shared memory. Lower its num_stages or block sizes, "
        "or choose another backend for it.",
    ),
    (
        "miopenStatus(?:Internal|Unknown)|MIOpen.*(?:database|sqlite)",
        "MIOpen's cache fails on a shared or read-only disk. Put MIOPEN_USER_DB_PATH and "
        "MIOPEN_CUSTOM_CACHE_DIR on each node's own.",
    ),
    (
        "Unknown CUDA arch|invalid value for --gpu-architecture",
        "This PyTorch, or the NVRTC that it loads, does not know that GPU. Install a newer PyTorch, built "
        "for a newer CUDA, or take the architecture out of TORCH_CUDA_ARCH_LIST.",
    ),
    (
        "Unsupported gpu architecture",
        "This CUDA toolkit does not know that GPU. Point CUDA_HOME at a newer one, or take the architecture "
        "out of TORCH_CUDA_ARCH_LIST.",
    ),
    (
        "No supported CUDA architectures",
        "FlashInfer has that kernel for none of its target architectures. Choose another backend for it, or "
        "correct FLASHINFER_CUDA_ARCH_LIST, with a toolkit that knows this GPU.",
    ),
    (
        "ptxas.? (?:fatal|failed|error)|PTX codegen",
        "Triton's own ptxas may be older than this GPU. Set TRITON_PTXAS_PATH and "
        "TRITON_PTXAS_BLACKWELL_PATH to that of a current CUDA toolkit, or upgrade Triton.",
    ),
    (
        "exec format error",
        "The image or the program is for another kind of processor, such as x86-64 on Arm: take the build "
        "for this one. A script needs a #! line.",
    ),
    (
        "load the async_io op",
        "DeepSpeed's offload to NVMe needs libaio. Install libaio-dev, or conda's libaio, on every node.",
    ),
    (
        r"Error building extension|ds_opt_adam|[Nn]inja|\bnvcc\b|CUDA_HOME|Python\.h|find C compiler"
        r"|'\S*/g(?:cc|\+\+)'",
        "Kernels are compiled as the job starts, and that failed. Give every node a compiler, Python's "
        "headers and a toolkit of torch.version.cuda in CUDA_HOME, with its libraries in LIBRARY_PATH, and "
        "clear the cache of the failed build. Or install them built: flashinfer-jit-cache, or DeepSpeed with "
        "DS_BUILD_OPS=1.",
    ),
    (
        r"version .(GLIBCXX|CXXABI)_",
        "The libstdc++ that loads is older than the package needs. Install a newer one, or put the "
        "environment's lib directory first in LD_LIBRARY_PATH.",
    ),
    (
        r"GLIBC_.*triton.cache",
        "A machine with a newer glibc compiled this. Delete Triton's cache, and keep one for each system in "
        "TRITON_CACHE_DIR.",
    ),
    (
        "version .GLIBC_",
        "The package was built for a newer glibc than this system's. Build it here, or take an older "
        "release of it or a newer image.",
    ),
    (
        r"libcuda\.so cannot found|cannot find -lcuda\b",
        "Triton cannot find the driver's library. Run ldconfig, or give TRITON_LIBCUDA_PATH a directory that "
        "has libcuda.so and libcuda.so.1.",
    ),
    (
        r"\b(lib[\w+.-]{1,60}?)\.so[.\d]*: cannot open shared|cannot find -l(\w+)",
        r"Install the system library \1\2 on every node, or into the container, and put its directory in "
        "LD_LIBRARY_PATH (conda's is $CONDA_PREFIX/lib), and for a compiler in LIBRARY_PATH.",
    ),
    (
        "undefined symbol",
        "The library that should have this function is missing, or is too old. Install it on every node.",
    ),
    (
        "static TLS block",
        "Load that library first: put it in LD_PRELOAD, or import its package before the rest.",
    ),
    (
        "MKL_THREADING_LAYER|already initialized.{0,200}OpenMP|OMP: Error #15|Multiple libcudart",
        "Two copies of one runtime have loaded. Keep only one in the environment and in LD_LIBRARY_PATH. For "
        "MKL, set MKL_THREADING_LAYER=GNU.",
    ),
    (
        r"_distributed_c10d'|module 'torch\.distributed' has no attribute 'is_init",
        "This build of PyTorch has no torch.distributed. Install one that was built with it.",
    ),
    (
        "fused_weight_gradient_mlp_cuda",
        "Build Apex with its CUDA extensions, or pass --no-gradient-accumulation-fusion.",
    ),
    (
        "unable to find an engine to execute|CUDNN_STATUS_NOT_SUPPORTED|No (?:valid )?execution plans",
        "cuDNN has no kernel for this. Take any other cuDNN out of LD_LIBRARY_PATH, make the input "
        "contiguous or smaller, and see that the GPU has free memory. Or turn cuDNN off for that call.",
    ),
    (
        "No dot product attention backend",
        "Transformer Engine has no kernel for these inputs. Let it choose among all (--attention-backend "
        "auto, no NVTE_*_ATTN=0), and install a flash-attn and a cuDNN that it supports.",
    ),
    (
        "already used by a Transformers config|Descriptors cannot (?:not )?be created|'GetPrototype",
        "Two packages do not fit each other. Pin transformers or protobuf to the release that the project "
        "asks for, or upgrade the package that uses it.",
    ),
    (
        "_cpu_?\" not implemented for '(?:Half|BFloat16)",
        "That call ran on the CPU. Move the model and its inputs to the GPU, or use fp32.",
    ),
    (
        "only supports? fp16 and bf16",
        "Load the model in bf16 or fp16, or run it under autocast.",
    ),
    (
        "(?:Bfloat16|bf16).{0,40}(?:only supported|not supported)|(?:not|n't) support (?:bfloat16|bf16)"
        "|not implemented for 'BFloat16",
        "This GPU or kernel has no bf16. Use fp16, as with --dtype half, or fp32.",
    ),
    (
        "PassManager::run failed",
        "Triton could not compile a kernel for this GPU. Install the Triton that came with this torch, or "
        "else a newer one.",
    ),
    (
        "load libtorchcodec",
        "Install FFmpeg's libraries on every node, and the torchcodec that was built for this torch.",
    ),
    (
        "No available kernel",
        "No fused attention kernel fits this GPU, dtype or mask. Allow the math backend in sdpa_kernel.",
    ),
)
