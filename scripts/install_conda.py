"""Installs packages from conda-forge into a folder, for what the system's own packages lack."""

import argparse
import asyncio
import shutil
from pathlib import Path

from rattler import VirtualPackage, install, solve


async def install_into(folder: Path, packages: list[str], alone: bool) -> None:
    records = await solve(["conda-forge"], packages, virtual_packages=VirtualPackage.detect())
    names = {package.split()[0] for package in packages}
    try:
        await install([record for record in records if not alone or record.name.normalized in names], folder)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)  # its presence means that it is complete
        raise


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("packages", nargs="+")
    parser.add_argument("--alone", action="store_true", help="without what they depend on")
    arguments = parser.parse_args()
    asyncio.run(install_into(arguments.folder.resolve(), arguments.packages, arguments.alone))
