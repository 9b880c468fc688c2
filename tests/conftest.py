import functools
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from mxtensor.quant_kernels.runtime.plans.cache import forget_plans

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

pytest.register_assert_rewrite(
    "tests.compat.checks", "tests.support.helpers", "tests.support.strict_scaled_mm"
)

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

_NEEDS = {"gpu": (8, 9), "blackwell": (10, 0)}


def pytest_collection_modifyitems(items):
    has_nvidia = torch.cuda.is_available() and not torch.version.hip
    capability = torch.cuda.get_device_capability() if has_nvidia else (0, 0)
    for item in items:
        for marker, needed in _NEEDS.items():
            if item.get_closest_marker(marker) and capability < needed:
                item.add_marker(
                    pytest.mark.skip(reason=f"needs an NVIDIA GPU of {needed} or later")
                )


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    torch._dynamo.reset()
    # An earlier test may have pretended to run on another card.
    forget_plans()


@pytest.fixture
def pretend(monkeypatch):
    """Make every device look like an NVIDIA card, whose scaled matmuls are the strict double."""
    from tests.support.strict_scaled_mm import install_card

    return functools.partial(install_card, monkeypatch.setattr)


@pytest.fixture
def stubbed_gpu(monkeypatch):
    """Make CPU tensors take a Hopper card's host path, whose launches are noted and not run."""
    pytest.importorskip("triton")
    from tests.support.stubbed_gpu import StubbedGpu

    card = StubbedGpu(monkeypatch.setattr)
    yield card
    card.close()
