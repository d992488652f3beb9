"""Builds the libraries with CMake, reusing a developer's build, and packs stripped copies."""

import os
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent


class BuildWithCMake(build_ext):
    def run(self) -> None:
        subprocess.run([ROOT / "scripts/build", "libraries"], check=True, env={**os.environ, "PYTHON": sys.executable})
        if self.editable_mode:
            return
        package = Path(self.build_lib, "torch_tile")
        package.mkdir(parents=True, exist_ok=True)
        for library in ROOT.glob("torch_tile/*.so"):
            subprocess.run(["strip", "-o", package / library.name, library], check=True)


setup(
    ext_modules=[Extension("torch_tile._C", sources=[])],
    cmdclass={"build_ext": BuildWithCMake},
    options={"build": {"build_base": "build/wheel"}},
)
