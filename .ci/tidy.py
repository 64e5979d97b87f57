"""Runs clang-tidy once on each of the project's C++ files, with the flags of a build folder."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def main(build: Path) -> int:
    commands = json.loads((build / "compile_commands.json").read_text())
    # Some files are compiled several times, for other instruction sets or under a sanitizer.
    # CUDA sources are checked as the emulator compiles them, for the host.
    first = {c["file"]: c for c in reversed(commands) if "nvcc" not in c["command"].split()[0]}
    # A unity file stands for the sources that it includes.
    ours = {f: c for f, c in first.items() if not Path(f).is_relative_to(build / "_deps")}
    database = build / "tidy"
    database.mkdir(exist_ok=True)
    (database / "compile_commands.json").write_text(json.dumps(list(ours.values())))

    def passes(file: str) -> bool:
        command = [
            "clang-tidy",
            "--quiet",
            f"--config-file={ROOT}/.clang-tidy",
            "-p",
            str(database),
            file,
        ]
        run = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
        if run.returncode != 0:
            print(run.stdout, run.stderr, flush=True)
        return run.returncode == 0

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        failures = list(pool.map(passes, ours)).count(False)
    print(f"clang-tidy: {failures} of {len(ours)} files have findings")
    return failures


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve()) != 0)
