"""accelerate where transformers has no hook. That is settled on import, so each has a process."""

import subprocess
import sys
from pathlib import Path

import pytest

OLDER = Path(sys.prefix, "older")
MAMBA1 = "(mamba or jamba or zamba) and not (mamba2 or zamba2)"


def run_tests(setup, chosen, *files):
    program = f"""
import sys
{setup}
import pytest, transformers
assert not transformers.utils.is_kernels_available()
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", *sys.argv[1:]]))
"""
    paths = [Path(__file__).with_name(name) for name in files]
    result = subprocess.run(
        [sys.executable, "-c", program, *paths, "-k", chosen], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_without_the_kernels_package():
    tests = "(copies or our_kernels or offloaded or slow_path)"
    chosen = f"our_graph or {tests} and (mamba2 or qwen3_5_text or kimi_linear or {MAMBA1})"
    run_tests('sys.modules["kernels"] = None', chosen, "test_transformers.py")


@pytest.mark.skipif(not OLDER.exists(), reason="make test installs transformers 5.24")
def test_with_an_older_transformers():
    tests = "older_layers or logits_and_gradients or greedy_generation_matches"
    files = ("older_transformers.py", "test_transformers.py", "test_transformers_cache.py")
    families = f"mamba2 or qwen3_5_text or {MAMBA1} or rwkv or recurrent_gemma or minimax"
    run_tests(f"sys.path.insert(0, {str(OLDER)!r})", f"({tests}) and ({families})", *files)
