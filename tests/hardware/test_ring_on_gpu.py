"""Ring attention on one real NVIDIA GPU: an NCCL group of one rank, and two gloo ranks that share the device."""

import pytest

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")

import torch.distributed as dist  # noqa: E402
from ranks import Ranks  # noqa: E402
from ring_cases import check_ring, everything  # noqa: E402

import attncc  # noqa: E402
from attncc.distributed import ring_attention  # noqa: E402
from attncc.distributed.ring import RankRing  # noqa: E402

ON_GPU = {"device": "cuda", "dtype": torch.bfloat16, "dim": 128, "causal": True}


def rank_uses_nccl():
    x = torch.randn(2, 2, 100, 64, device="cuda", dtype=torch.bfloat16).transpose(0, 1)
    arrived = RankRing(None, x).send_recv([x, -x], 1, 100)()  # to itself
    assert torch.equal(arrived[0], x) and torch.equal(arrived[1], -x)
    with pytest.raises(attncc.Error, match="q is on cpu; the group takes tensors on cuda"):
        ring_attention(*[x.cpu()] * 3)
    check_ring("zigzag", 2400, **ON_GPU)
    return dist.get_backend()


def test_one_nccl_rank(tmp_path):
    with Ranks(1, tmp_path, "nccl") as ranks:
        assert ranks.run(rank_uses_nccl) == ["nccl"]


@pytest.mark.parametrize("case", [{"queries": 2400}, {"queries": 400, "extras": everything}], ids=["plain", "mods"])
def test_two_gloo_ranks(tmp_path, case):
    with Ranks(2, tmp_path) as ranks:
        ranks.run(check_ring, "zigzag", **ON_GPU, **case)
