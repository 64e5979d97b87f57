"""Drives CMake, which is the only build.

LINATTN_CUDA=ON or OFF overrides the search for nvcc. CMAKE_ARGS adds arguments to the configure
step. LINATTN_BUILD_DIR names a build folder to keep, for incremental builds.
"""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


def torch_requirement() -> str:
    """C++ autograd is outside torch's stable ABI, so a build fits one minor version."""
    try:
        major, minor = metadata.version("torch").split(".")[:2]
    except metadata.PackageNotFoundError:
        sys.exit("linattn builds against torch: install it first, or drop --no-build-isolation")
    return f"torch=={major}.{minor}.*"


class CMakeBuild(build_ext):  # type: ignore[misc]
    def run(self) -> None:
        import torch

        # CMake and Ninja from pip come before the system's, even in an inactive environment.
        os.environ["PATH"] = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
        if shutil.which("cmake") is None:
            sys.exit("linattn builds with CMake: pip install cmake ninja")
        kept = os.environ.get("LINATTN_BUILD_DIR")
        folder = kept or self.build_temp
        package = Path(self.get_ext_fullpath("linattn._C")).resolve().parent
        configure = [
            *([] if kept else ["--fresh"]),
            *(["-GNinja"] if shutil.which("ninja") else []),
            "--log-level=NOTICE",
            "-DLINATTN_PYTHON=ON",
            f"-DLINATTN_CUDA={os.environ.get('LINATTN_CUDA', 'AUTO')}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-DCMAKE_PREFIX_PATH={torch.utils.cmake_prefix_path}",
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        ]
        jobs = os.environ.get("MAX_JOBS", str(os.cpu_count()))
        for arguments in (
            ["-S", ".", "-B", folder, *configure],
            ["--build", folder, "--parallel", jobs, "--target", "_C"],
            ["--install", folder, "--prefix", str(package)],
        ):
            subprocess.run(["cmake", *arguments], check=True)


setup(
    install_requires=[torch_requirement(), "typing_extensions"],
    ext_modules=[Extension("linattn._C", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
)
