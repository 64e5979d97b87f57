import pytest
import torch


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        action="append",
        help="run the device tests on this device alone; by default on the CPU and on any GPU",
    )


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
