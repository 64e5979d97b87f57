import pytest
import torch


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
    config.addinivalue_line("markers", "beyond_emulation: too large for the CUDA emulator")
    if library := config.getoption("emulator"):
        import linattn  # noqa: F401  (defines the operators that the library takes over)

        torch.set_num_threads(1)
        torch.ops.load_library(library)
        kernels = torch._C._dispatch_dump("linattn::_backward").splitlines()
        assert any(x.startswith("CPU: ") and "torch_backend.cpp" in x for x in kernels)


def pytest_collection_modifyitems(config, items):
    if config.getoption("device"):
        items[:] = [item for item in items if "device" in item.fixturenames]


def pytest_runtest_setup(item):
    if item.config.getoption("emulator") and item.get_closest_marker("beyond_emulation"):
        pytest.skip("tests/emulator has its own form of this test")


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        available = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
        metafunc.parametrize("device", metafunc.config.getoption("device") or available)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def threads():
    """Set torch's thread count for one test. More threads than heads split a sequence."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
