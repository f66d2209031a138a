import os

import pytest

os.environ |= {"TUTTI_IFACE": "lo", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}

pytest.register_assert_rewrite("ranks")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the tests that take a device keep their tensors")


@pytest.fixture
def device(request):
    return request.config.getoption("--device")
