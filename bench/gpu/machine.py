"""Report the card and the software to the parent process."""

import platform
from importlib import metadata

from bench.gpu.child import emit
from ruda_np.backend import BackendError
from ruda_np_cuda.findings import card_name, versions
from ruda_np_cuda.requirements import working_cupy

_PACKAGES = ("numpy", "torch", "triton", "transformers", "fla-core", "causal-conv1d")
_LIBRARIES = (
    "nvidia-cublas",
    "nvidia-cuda-nvrtc",
    "nvidia-cudnn-cu13",
    "nvidia-cudnn-frontend",
    "nvidia-nccl-cu13",
)


def main() -> None:
    try:
        cupy = working_cupy()
    except BackendError as error:
        emit(error=str(error))
        return
    packages = {"python": platform.python_version()}
    for name in (*_PACKAGES, *_LIBRARIES):
        if found := next(iter(metadata.distributions(name=name)), None):
            packages[name] = found.version
    emit(card=card_name(cupy), software=versions(cupy), packages=packages)


if __name__ == "__main__":
    main()
