"""Installs LLVM 22 from conda-forge into a folder, for systems whose own packages lack it."""

import asyncio
import shutil
import sys
from pathlib import Path

from rattler import VirtualPackage, install, solve

PACKAGES = ["llvmdev 22.1.*", "lld 22.1.*", "clang-tools 22.1.*"]


async def install_llvm(folder: Path) -> None:
    records = await solve(["conda-forge"], PACKAGES, virtual_packages=VirtualPackage.detect())
    try:
        await install(records, folder)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)  # its presence means that it is complete
        raise


if __name__ == "__main__":
    asyncio.run(install_llvm(Path(sys.argv[1]).resolve()))
