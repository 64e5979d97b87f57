"""The calls that flash-linear-attention's layers make. Importing it takes a process of its own."""

import os
import re
import subprocess
import sys
from pathlib import Path

import fla_source

from linattn import compat

MANUAL = (Path(__file__).parents[3] / "docs" / "compat.md").read_text()


def test_its_layers_run_on_our_functions():
    paths = [str(fla_source.package().parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    settings = {"PYTHONPATH": os.pathsep.join(paths), "TRITON_INTERPRET": "1"}
    settings |= {"CUDA_VISIBLE_DEVICES": "", "TORCHDYNAMO_DISABLE": "1"}
    file = Path(__file__).with_name("fla_layers.py")
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", file],
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_manual_counts_the_calls_and_names_each_recurrence():
    calls = fla_source.layer_calls()
    running = set(compat.fla.__all__) - {"fused_chunk_gla"}
    accepted = sum(count for (_, name), count in calls.items() if name in running)
    assert f"{accepted} of the {calls.total()} calls" in MANUAL
    covered, refused = MANUAL.split("## What is refused")
    for name in {name for _, name in calls} | set(compat.fla.__all__):
        stem = re.sub(r"^(fused_)?(mul_)?(chunk|recurrent|parallel)_", "", name)
        assert f"`{stem}`" in (covered if name in compat.fla.__all__ else refused), name
