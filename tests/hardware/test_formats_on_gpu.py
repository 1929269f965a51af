"""The Hopper kernels that earlier releases saved, as they are and rebuilt from their graphs."""

import pytest
from released_files import assert_as_released, each
from xetla_cases import require

import attncc
from attncc.core.dtypes import FROM_NUMPY, NUMPY
from attncc.runtime import saved


@pytest.fixture(autouse=True)
def stored_code(monkeypatch):
    monkeypatch.setattr(saved, "_BUGGY_RELEASES", ())


@pytest.mark.parametrize("rebuilt", [False, True])
@each("*.sm_90a.attn")
def test_a_released_kernel_runs(path, rebuilt, monkeypatch):
    require("cuda:sm_90a")
    if rebuilt:
        monkeypatch.setattr(saved, "IREE_VERSION", "99.0.0")
    assert_as_released(path, attncc.load(path))


@each("backward.sm_90a.attn")
def test_a_released_kernel_runs_on_device_arrays(path):
    require("cuda:sm_90a")
    torch = pytest.importorskip("torch")
    types = {"bf16": torch.bfloat16, "f32": torch.float32}

    def run(**inputs):
        given = {
            name: torch.from_numpy(x.astype(NUMPY["f32"])).to("cuda", types[FROM_NUMPY[x.dtype]])
            for name, x in inputs.items()
        }
        return {name: x.float().cpu().numpy() for name, x in attncc.load(path)(**given).items()}

    assert_as_released(path, run)
