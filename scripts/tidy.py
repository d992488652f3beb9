"""Runs clang-tidy on the given source files, skipping those that passed before and have not changed since.

A pass is remembered as an empty file, named for a hash of the tool's version, its configuration, the compiler's flags
and the text of the source and of every header that the last build read for it. Clones share these files.
"""

import hashlib
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

TIDY = "clang-tidy-22"
BUILD = Path("build")
PASSES = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "torch_tile_tidy")


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


@cache
def digest(file: str) -> str:
    path = BUILD / file
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.exists() else "deleted"


def files_read() -> dict[str, list[str]]:
    """For each object file, what the compiler read. Ninja prints a paragraph on each."""
    paragraphs = [text.splitlines() for text in output_of("ninja", "-C", BUILD, "-t", "deps").split("\n\n") if text]
    return {title.partition(":")[0]: [file.strip() for file in files] for title, *files in paragraphs}


def pass_records() -> dict[Path, Path]:
    """For each source that has been built, the file whose presence says that it passed."""
    tool = [output_of(TIDY, "--version"), Path(".clang-tidy").read_text()]
    inputs = files_read()
    records = {}
    for entry in json.loads((BUILD / "compile_commands.json").read_text()):
        words = shlex.split(entry["command"])
        if files := inputs.get(words[words.index("-o") + 1]):
            flags = [word for word in words if "/" not in word]  # paths differ between clones
            key = json.dumps([tool, flags, sorted({digest(file) for file in files})])
            records[Path(entry["file"]).resolve()] = PASSES / hashlib.sha256(key.encode()).hexdigest()
    return records


def check(source: str, record: Path | None) -> bool:
    command = [TIDY, "-p", BUILD, "--quiet", f"--extra-arg=--config={BUILD.resolve() / 'tidy.cfg'}", source]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        print(result.stdout + result.stderr, end="", flush=True)
    elif record is not None:
        record.touch()
    return result.returncode == 0


def main(sources: list[str]) -> int:
    PASSES.mkdir(parents=True, exist_ok=True)
    records = pass_records()
    wanted = {source: records.get(Path(source).resolve()) for source in sources}
    changed = {source: record for source, record in wanted.items() if record is None or not record.exists()}
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        faulty = list(pool.map(check, changed, changed.values())).count(False)
    print(f"clang-tidy: {len(changed)} files checked, {faulty} with findings; {len(wanted) - len(changed)} unchanged")
    return 1 if faulty else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
