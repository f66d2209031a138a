"""The tests of torch.distributed that PyTorch ships, with their profiler checks."""

import os
import unittest
import warnings

import pytest
from ranks import ranks
from torch.testing._internal import common_distributed

BACKEND, SIZES = "tutti", (3, 8)  # the second is for tests that ask for more
TOO_FEW = common_distributed.TEST_SKIPS["small_worldsize"].message

for feature in ("plugin", "ddp", "subgroup", "gpu", "cuda"):
    common_distributed.DistTestCases.backend_feature[feature].add(BACKEND)
with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
    warnings.simplefilter("ignore")
    patch.setenv("BACKEND", BACKEND)
    patch.setenv("WORLD_SIZE", str(SIZES[0]))
    from torch.testing._internal.distributed import distributed_test as upstream
upstream.PROFILING_SUPPORTED_BACKENDS.append(BACKEND)
upstream.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.append(BACKEND)


class Upstream(upstream.TestDistBackend, upstream.DistributedTest._DistTestBase):
    __test__ = False


def applies(test):
    """PyTorch keeps some for other backends, by name, and some for several GPUs."""
    return not getattr(test, "__unittest_skip__", False) and getattr(test, "_skipped_reason", None) in (None, TOO_FEW)


NAMES = [name for name in unittest.defaultTestLoader.getTestCaseNames(Upstream) if applies(getattr(Upstream, name))]


def run(rank, name, size, folder):
    os.environ.update(BACKEND=BACKEND, WORLD_SIZE=str(size), TEMP_DIR=str(folder), INIT_METHOD=f"file://{folder}/init")
    case = Upstream(name)
    case.rank, case.file_name = rank, str(folder / "store")
    if name == "test_ddp_logging_data_cpu":  # DDP's log has this name for every backend that is not PyTorch's own
        upstream.dist.get_backend = lambda _: "custom"
    case._barrier()
    try:
        getattr(case, name)()
    except SystemExit as end:
        (reason,) = [skip.message for skip in common_distributed.TEST_SKIPS.values() if skip.exit_code == end.code]
        (folder / "skipped").write_text(reason)
    except unittest.SkipTest as skip:
        (folder / "skipped").write_text(str(skip))
    case._barrier()


@pytest.mark.parametrize("name", NAMES)
def test_upstream(name, tmp_path):
    for size in SIZES:
        folder = tmp_path / str(size)
        for needed in ("barrier", "test_dir", "init_dir"):
            (folder / needed).mkdir(parents=True)
        ranks(size, BACKEND)(run)(name=name, size=size, folder=folder)
        if not (folder / "skipped").exists():
            return
        if (reason := (folder / "skipped").read_text()) != TOO_FEW:
            break
    pytest.skip(reason)
