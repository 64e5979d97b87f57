"""Running out of memory, in a process with a limit."""

import subprocess
import sys

FAILING_ALLOCATIONS = """
import resource, torch, linattn
torch.set_num_threads(2)
x = torch.ones(1, 2, 16, 1024, dtype=torch.float64)
small = x[..., :512]
expected = linattn.linear_attention(small, small, small)
resource.setrlimit(resource.RLIMIT_DATA, (1 << 20, resource.RLIM_INFINITY))
for inputs in (x[:, :, :1].expand(1, 2, 1 << 30, 1024), x):  # the output; each worker's state
    try:
        linattn.linear_attention(inputs, inputs, inputs)
    except (MemoryError, RuntimeError) as error:
        print(repr(error))
resource.setrlimit(resource.RLIMIT_DATA, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
assert torch.equal(linattn.linear_attention(small, small, small), expected)
"""


def test_a_failed_allocation_raises():
    run = subprocess.run(
        [sys.executable, "-c", FAILING_ALLOCATIONS], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    output, states = run.stdout.splitlines()
    assert "can't allocate memory" in output
    assert "bad_alloc" in states
