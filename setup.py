"""Finds the packages, and builds the extensions through CMake. The rest is in pyproject.toml."""

import ctypes
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pybind11
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext


def has_supported_compiler() -> bool:
    """The CPU kernels use GCC's and Clang's vector extensions, which MSVC lacks."""
    compilers = os.environ.get("CXX", "").split()[:1] or ["c++", "g++", "clang++"]
    return sys.platform != "win32" and any(map(shutil.which, compilers))


def can_compile(nvcc: str) -> bool:
    """Before 13.2, for one, nvcc's headers contradict those of glibc 2.42."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "trial.cu").write_text("#include <cmath>\n__global__ void trial() {}\n")
        trial = subprocess.run([nvcc, "-c", "trial.cu"], cwd=folder, capture_output=True, text=True)
    if trial.returncode:
        print(f"Passing over {nvcc}, which fails here: {trial.stderr:.400}", file=sys.stderr)
    return trial.returncode == 0


def find_nvcc() -> str | None:
    """The machine's own if it works, or else that of NVIDIA's wheels in the build environment."""
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    on_path = shutil.which(os.environ.get("CUDACXX", "nvcc"))
    in_toolkit = shutil.which("nvcc", path=toolkit)
    own = (in_toolkit or on_path) if "CUDA_HOME" in os.environ else (on_path or in_toolkit)
    wheels = os.pathsep.join(str(Path(x, "nvidia", "cu13", "bin")) for x in sys.path)
    found = filter(None, (own, shutil.which("nvcc", path=wheels)))
    return next(filter(can_compile, map(os.path.abspath, found)), None)


def driver_runs_cuda_13() -> bool:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    version = ctypes.c_int()
    return driver.cuDriverGetVersion(ctypes.byref(version)) == 0 and version.value >= 13000


CUDA_CHOICE = os.environ.get("DSTL_OPS_CUDA") if has_supported_compiler() else "0"
NVCC = None if CUDA_CHOICE == "0" else find_nvcc()
FETCHES_NVCC = CUDA_CHOICE != "0" and not NVCC and (CUDA_CHOICE == "1" or driver_runs_cuda_13())
# One release of all, since ptxas refuses the PTX of a newer nvvm. Every driver for CUDA 13 runs
# its machine code.
NVCC_WHEELS = [
    f"nvidia-{part}==13.2.*"
    for part in ("cuda-nvcc", "cuda-runtime", "cuda-cccl", "cuda-crt", "nvvm")
]
MODULES = (["_cpu", "_cuda"] if NVCC else ["_cpu"]) if has_supported_compiler() else []


class CMakeBuild(build_ext):  # type: ignore[misc]
    def build_extensions(self) -> None:
        if CUDA_CHOICE == "1" and not NVCC:
            sys.exit(f"DSTL_OPS_CUDA=1 needs nvcc. Install {' '.join(NVCC_WHEELS)}")
        package = Path(self.get_ext_fullpath("dstl_ops.backends._cpu")).resolve().parent
        # An earlier build in this tree may have left a module that this one leaves out.
        for stale in package.glob("_c*" + sysconfig.get_config_var("EXT_SUFFIX")):
            stale.unlink()
        if NVCC:  # which looks in lib64, while NVIDIA's wheels have lib
            folders = os.environ.get("LIBRARY_PATH"), str(Path(NVCC).parents[1] / "lib")
            os.environ["LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
        # CMake's cache would remember the tools of pip's last, deleted, build environment.
        with tempfile.TemporaryDirectory() as build:
            options = [
                f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={package}",
                f"-DPython_EXECUTABLE={sys.executable}",
                f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
                *([f"-DCMAKE_CUDA_COMPILER={NVCC}"] if NVCC else []),
            ]
            for step in (["-G", "Ninja", "-S", ".", "-B", build, *options], ["--build", build]):
                if subprocess.run(["cmake", *step]).returncode:
                    way_out = f" To build without {NVCC}, set DSTL_OPS_CUDA=0." if NVCC else ""
                    sys.exit(f"The extensions did not build: see above.{way_out}")


setup(
    packages=[
        *find_packages(include=["dstl_ops*"]),
        "dstl_models",
        *(f"dstl_models.{name}" for name in find_packages("models")),
    ],
    ext_modules=[Extension(f"dstl_ops.backends.{name}", sources=[]) for name in MODULES],
    # Pip installs these, and then runs this file again.
    setup_requires=NVCC_WHEELS if FETCHES_NVCC else [],
    cmdclass={"build_ext": CMakeBuild},
)
