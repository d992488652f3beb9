import logging
import os
import zlib
from contextlib import nullcontext

import pytest
import torch
from hypothesis import HealthCheck, settings

import torch_tile
from torch_tile import _testing

# The fixtures only choose where kernels run, so examples may share them.
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# PyTorch prints every graph for this logger as soon as it has a handler, and pytest would give it one.
logging.getLogger("torch.__trace").addHandler = lambda _: None

SIMULATED = ["sm_90a", "sm_80", "gfx942"]
# These differ little from gfx942, so each gets one test in so many.
SAMPLED = ["gfx90a", "gfx950"]
NVIDIA_ONLY = [] if torch.version.hip else ["cuda-as-sm_80"]
GPUS = ["cuda", *NVIDIA_ONLY] if torch.cuda.is_available() else []


def pytest_addoption(parser):
    parser.addoption("--one-in", type=int, default=12, help=f"the share of tests that runs on {' and '.join(SAMPLED)}")


def pytest_collection_modifyitems(config, items):
    def is_kept(item):
        chip = item.callspec.params.get("device") if hasattr(item, "callspec") else None
        return chip not in SAMPLED or zlib.crc32(item.name.encode()) % config.getoption("one_in") == 0

    items[:] = filter(is_kept, items)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["TORCH_TILE_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", *SIMULATED, *SAMPLED, *GPUS])
def device(request):
    """Runs the test once on each target, and gives the device for its tensors."""
    if request.param in SIMULATED + SAMPLED:
        context = torch_tile.simulate(request.param)
    elif request.param == "cuda-as-sm_80":
        context = _testing.force_lowering("sm_80")
    else:
        context = nullcontext()
    with context:
        yield torch.device("cuda" if request.param in GPUS else "cpu")


@pytest.fixture(params=["cpu", *GPUS[:1]])
def real_device(request):
    """For behaviour that does not depend on how kernels are lowered."""
    return torch.device(request.param)


@pytest.fixture(params=["sm_90a", *GPUS[:1]])
def hopper(request):
    """For what only that chip's lowering does."""
    if request.param == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    with torch_tile.simulate("sm_90a") if request.param == "sm_90a" else nullcontext():
        yield torch.device("cpu" if request.param == "sm_90a" else "cuda")


@pytest.fixture
def fresh_dynamo():
    """Keeps earlier tests' graphs from counting toward the limit on recompiles."""
    torch._dynamo.reset()
