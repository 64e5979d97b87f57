import ctypes
import os
import sys
from pathlib import Path

import pytest
import torch

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from malloc.h

# pytest puts this folder on the path, where kernels/ and onnx/ would pass for installed packages.
sys.path[:] = [entry for entry in sys.path if Path(entry) != Path(__file__).parent]


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        action="append",
        help="run only the tests that take a device, on this one; by default the CPU and any GPU",
    )
    parser.addoption(
        "--emulator", help="the library that runs CPU tensors on the emulated CUDA kernels"
    )


def pytest_configure(config):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    # Or Inductor, in every process, tries each vector instruction set in a new Python with torch.
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
    # The references' temporaries reuse the heap, since fresh pages cost more than the arithmetic.
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(M_MMAP_THRESHOLD, 32 << 20)
    mallopt(M_TRIM_THRESHOLD, 1 << 30)
    if library := config.getoption("emulator"):
        import linattn  # noqa: F401  (defines the operators that the library takes over)

        torch.set_num_threads(1)
        torch.ops.load_library(library)
        kernels = torch._C._dispatch_dump("linattn::_backward").splitlines()
        assert any(x.startswith("CPU: ") and "torch_backend.cpp" in x for x in kernels)


def pytest_collection_modifyitems(config, items):
    if config.getoption("device"):
        items[:] = [item for item in items if "device" in item.fixturenames]
    items[:] = [item for item in items if not repeats_another(item)]


def repeats_another(item):
    """The CUDA kernels, real or emulated, do not depend on torch's thread count."""
    return item.get_closest_marker("cpu_kernels_only") and (
        item.config.getoption("emulator") or item.callspec.params["device"] != "cpu"
    )


def pytest_runtest_setup(item):
    if item.config.getoption("emulator") and item.get_closest_marker("beyond_emulation"):
        pytest.skip("left out of the emulator's run")


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        available = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
        metafunc.parametrize("device", metafunc.config.getoption("device") or available)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def gpu(device):
    if device != "cuda":
        pytest.skip("needs a GPU")
    return device


@pytest.fixture
def fresh_memory_holds_nan(device):
    """Makes torch.empty fill its tensors on the CPU, so that an unwritten result shows."""
    torch.use_deterministic_algorithms(device == "cpu")
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def threads(pytestconfig):
    """Set torch's thread count for one test. More threads than heads split a sequence."""
    before = torch.get_num_threads()
    # Under the emulator, more threads would only make the references wait for each other.
    yield (lambda _: None) if pytestconfig.getoption("emulator") else torch.set_num_threads
    torch.set_num_threads(before)
