"""The environment variables through which distrl tunes and quiets its libraries. They read them as they load."""

import os

from distrl.system.machine import cpu_has

# On a CPU, XLA runs only small networks. Their products are done before another thread could wake, and are fastest in
# XLA's own vector code. Its summing by trees is not vectorised. Tiles of 6 rows by 2 vectors fit AVX2's registers.
# A tile must not be wider, on any CPU: with 3 vectors or more, XLA computes some columns twice, and overruns rows.
XLA_FLAGS = (
    "--xla_cpu_multi_thread_eigen=false --xla_disable_hlo_passes=tree_reduction_rewriter "
    "--xla_backend_extra_options=xla_force_enable_experimental_llvm_ir_gemm,xla_llvm_ir_gemm_tile_size=6:1:2*vectwidth"
)

_DEFAULTS = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    # It doubles the speed of convolutions, and TensorFlow turns it on only for CPUs with AVX-512 or AMX.
    "TF_ENABLE_ONEDNN_OPTS": "1",
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # Or an env on JAX would take most of a GPU that other roles use too.
    "CUDA_CACHE_MAXSIZE": str(2**32),  # The most that the driver takes. Its default can be too small for TensorFlow.
    "WRAPT_DISABLE_EXTENSIONS": "1",  # With them, TensorFlow cannot save beside the typing-extensions that torch needs.
    "GRPC_VERBOSITY": "NONE",
    "PYGAME_HIDE_SUPPORT_PROMPT": "1",
    "SDL_AUDIODRIVER": "dummy",
    # Roles share a machine's cores, and NumPy's matrices here are too small to gain from threads.
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",  # Conda's NumPy uses MKL, whose waiting threads would halve a collector's speed.
}


def set_library_defaults() -> None:
    """Sets those of the variables that the user has not."""
    for variable, value in _DEFAULTS.items():
        os.environ.setdefault(variable, value)
    # On a CPU that is newer than it, such as Emerald Rapids, OpenBLAS runs code for a Pentium 4, five times as slow.
    if cpu_has("avx512bw"):
        os.environ.setdefault("OPENBLAS_CORETYPE", "SkylakeX")
    if XLA_FLAGS not in (given := os.environ.get("XLA_FLAGS", "")):
        os.environ["XLA_FLAGS"] = f"{XLA_FLAGS} {given}".strip()  # Of a flag that is given twice, the last counts.
