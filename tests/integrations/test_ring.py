"""`attncc.distributed` on 2 and 4 gloo processes. A function whose name starts with `rank_` runs on each of them."""

import re
from unittest import mock

import pytest

import attncc

torch = pytest.importorskip("torch")

import ring_cases  # noqa: E402
import torch.distributed as dist  # noqa: E402
from ranks import Ranks  # noqa: E402
from ring_cases import check_ring  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from attncc.distributed import blocks, ring_attention, shard, unshard  # noqa: E402
from attncc.distributed.layouts import LAYOUTS  # noqa: E402
from attncc.frontend import attention, call_cache  # noqa: E402

BANDS = {
    "causal": {"causal": True},
    "all keys": {"window": (None, None)},
    "window": {"window": (7, 2), "queries": 53},
    "more keys": {"causal": True, "align": "bottom_right", "queries": 19, "keys": 50},
    "more queries, and sinks": {"window": (9, 0), "align": "bottom_right", "keys": 21, "extras": ring_cases.with_sinks},
    "fewer tokens than ranks": {"causal": True, "queries": 3},
}


@pytest.fixture(scope="module", params=[2, 4])
def ranks(request, tmp_path_factory):
    with Ranks(request.param, tmp_path_factory.mktemp("ranks")) as ranks:
        yield ranks


def leaves(length=8):
    generator = torch.Generator().manual_seed(dist.get_rank())
    return [torch.randn(2, heads, length, 16, generator=generator).requires_grad_() for heads in (4, 2, 2)]


def is_last():
    return dist.get_rank() == dist.get_world_size() - 1


@pytest.mark.parametrize("layout", LAYOUTS)
def test_bands(ranks, layout):
    for name, case in BANDS.items():
        print(name)
        ranks.run(check_ring, layout, **case)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.sampled(1)
def test_mods_and_options_see_global_positions(ranks, layout):
    ranks.run(check_ring, layout, 40, 56, ring_cases.everything, causal=True, align="bottom_right")


@pytest.mark.sampled(1)
def test_partial_results_in_bf16_are_as_accurate_as_one_call(ranks):
    ranks.run(check_ring, "zigzag", 64, dtype=torch.bfloat16, causal=True)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.sampled(1)
def test_a_row_that_a_fill_hides_wholly_weighs_all_its_keys_alike(ranks, layout):
    ranks.run(check_ring, layout, extras=ring_cases.with_filled_rows, causal=True)


def test_uneven_and_empty_shards(ranks):
    ranks.run(check_ring, "contiguous", cuts=[5, 5, 40][: ranks.size - 1], causal=True)


def test_a_subgroup(ranks):
    ranks.run(check_ring, "zigzag", members=[0, 2, 3] if ranks.size == 4 else [1], causal=True)


def rank_checks_other_options():
    check_ring("zigzag")
    check_ring("zigzag", extras=ring_cases.with_lengths, causal=True)
    check_ring("zigzag", extras=ring_cases.with_dropout_mask)
    check_ring("zigzag", extras=ring_cases.with_block_mask, alibi=True, softcap=torch.tensor([2.0]))
    check_ring("zigzag", 600, extras=ring_cases.with_tile_bits, window=(torch.tensor(300), 100))
    check_ring("contiguous", 2400, causal=True, dtype=torch.float16)


@pytest.mark.sampled(1)
def test_other_options(ranks):
    ranks.run(rank_checks_other_options)


def rank_counts_kernels():
    def structures(length, layout):
        whole = length * dist.get_world_size()
        options = ring_cases.everything(lambda *shape: torch.randn(shape), whole, whole)[0] | {"causal": True}
        with mock.patch.object(attention, "_kernel_for", wraps=attention._kernel_for) as asked:
            out, lse = ring_attention(*leaves(length), layout=layout, return_lse=True, **options)
            (out.sum() + lse.square().sum()).backward()
        return {(x.inputs, x.code, x.wanted) for (x,), _ in asked.call_args_list}

    call_cache.clear_call_cache()
    return structures(6, "contiguous") | structures(10, "zigzag")


def test_ranks_steps_and_lengths_share_one_forward_and_one_backward(ranks):
    assert len(set.union(*ranks.run(rank_counts_kernels))) == 2


def rank_shards():
    x = torch.arange(4 * dist.get_world_size() + 1)[None]
    parts = [shard(x, layout=layout, dim=-1) for layout in LAYOUTS]
    assert all(torch.equal(unshard(part, layout=name, dim=1), x) for part, name in zip(parts, LAYOUTS, strict=True))
    return [part[0].tolist() for part in parts]


def test_layouts_never_change(ranks):
    first = {2: [[0, 1, 2, 3], [0, 1, 6, 7, 8]], 4: [[0, 1, 2, 3], [0, 1, 14, 15, 16]]}
    assert ranks.run(rank_shards)[0] == first[ranks.size]


def rank_records_events():
    events, transfer, forward, backward = (
        [],
        dist.batch_isend_irecv,
        blocks.BlockAttention.forward,
        blocks.BlockAttention.backward,
    )

    def start(operations):
        events.append("send")
        requests = transfer(operations)
        return [mock.Mock(wait=lambda: [events.append("wait"), *(x.wait() for x in requests)])]

    def computing(function):
        return lambda *arguments: (events.append("compute"), function(*arguments))[1]

    with (
        mock.patch.object(dist, "batch_isend_irecv", start),
        mock.patch.multiple(blocks.BlockAttention, forward=computing(forward), backward=computing(backward)),
    ):
        ring_attention(*leaves(), causal=True).sum().backward()
    return " ".join(events)


def test_transfers_are_under_way_while_blocks_are_computed_and_hidden_blocks_are_not(ranks):
    events, hops = ranks.run(rank_records_events), ranks.size - 1
    assert [x.count("compute") for x in events] == [2 * (rank + 1) for rank in range(ranks.size)]
    forward = "send compute wait " * hops + "compute "
    backward = "send compute send wait " + "send compute wait send wait " * (hops - 1) + "compute wait send wait"
    assert events[-1] == forward + backward


def rank_checks_other_types():
    q, k, v = leaves()
    with torch.autocast("cpu"):
        cast = ring_attention(q, k, v, causal=True)
    assert torch.equal(cast, ring_attention(*(x.bfloat16() for x in (q, k, v)), causal=True))
    narrow = {"out_dtype": "f8e4m3", "descale_k": 0.5, "scale_o": 400.0}
    for dtype, options, tolerance in ((torch.float64, {"alibi": True}, 1e-12), (torch.float8_e4m3fn, narrow, 32)):
        shards = [x.detach().to(dtype) for x in (q, k, v)]
        found = unshard(ring_attention(*shards, causal=True, **options))
        expected = attncc.attention(*map(unshard, shards), causal=True, **options)
        assert found.dtype == dtype
        torch.testing.assert_close(found.double(), expected.double(), rtol=0, atol=tolerance)  # a step of fp8 at most


@pytest.mark.sampled(1)
def test_other_types(ranks):
    ranks.run(rank_checks_other_types)


def rank_checks_narrow_caches():
    q, k, v = leaves()
    k, v = (40 * k.detach()).to(torch.int8), v.detach().to(torch.float8_e4m3fn)
    options = {"descale_k": torch.tensor([[0.02, 0.03], [0.04, 0.01]]), "descale_v": torch.tensor([0.5, 2.0])}
    whole = unshard(q.detach()).requires_grad_()
    found = ring_attention(q, k, v, causal=True, **options)
    expected = attncc.attention(whole, unshard(k), unshard(v), causal=True, **options)
    for out in (found, expected):
        out.sin().sum().backward()
    torch.testing.assert_close((found, q.grad), (shard(expected), shard(whole.grad)))


@pytest.mark.sampled(1)
def test_narrow_caches(ranks):
    ranks.run(rank_checks_narrow_caches)


def rank_recomputes():
    def gradients(run):
        return torch.autograd.grad(run(lambda *x: ring_attention(*x, causal=True).sin(), *inputs).sum(), inputs)

    inputs = leaves()
    expected = gradients(lambda function, *x: function(*x))
    assert all(map(torch.equal, gradients(lambda *x: checkpoint(*x, use_reentrant=False)), expected))
    assert all(map(torch.equal, gradients(lambda function, *x: torch.compile(function, backend="eager")(*x)), expected))


@pytest.mark.sampled(1)
def test_under_checkpointing_and_torch_compile(ranks):
    ranks.run(rank_recomputes)


def rank_differentiates_twice():
    inputs = leaves()
    dq, *_ = torch.autograd.grad(ring_attention(*inputs, causal=True).sum(), inputs, create_graph=True)
    with pytest.raises(attncc.Error, match="differentiated twice"):
        (dq.square().sum() + inputs[0].sum()).backward()


def test_a_second_derivative_is_refused(ranks):
    ranks.run(rank_differentiates_twice)


def rank_fails(everywhere, on_last, lengths=(8, 8)):
    given = dict(zip("qkv", leaves(lengths[is_last()]), strict=True)) | {"causal": True} | everywhere
    with pytest.raises(attncc.Error) as caught:
        ring_attention(**given | (on_last if is_last() else {}))
    return str(caught.value)


def without_backward(s, b, h, i, j):
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)

    return Doubled.apply(s)


DISAGREEMENTS = [
    ({"causal": False}, "causal is True on rank 0 and False on rank"),
    ({"layout": "zigzag"}, "layout is 'contiguous' on rank 0 and 'zigzag' on rank"),
    ({"window": (3, 0)}, "window is (-1, -1) on rank 0 and (3, 0) on rank"),
    ({"scale": 0.5}, "scale is None on rank 0 and 0.5 on rank"),
    ({"v": torch.zeros(2, 2, 8, 32)}, "shape of v is [2, 2, 'S', 16] on rank 0 and [2, 2, 'S', 32] on rank"),
    ({name: torch.zeros(2, n, 8, 16) for name, n in zip("qkv", (4, 2, 2), strict=True)}, "the need for gradients is"),
    ({"q": None}, "q was of type NoneType"),
    ({"v": torch.zeros(2, 2, 7, 16)}, "k has 8 tokens and v 7"),
    ({"casual": True}, "did you mean causal"),
]
REFUSALS = [
    ({"score_mod": without_backward, "alibi": True}, "needs Doubled.backward"),
    ({"dropout": 0.1}, "dropout was 0.1"),
    ({"cu_seq_len_q": [0, 3, 8]}, "cu_seq_len_q was given"),
    ({"page_table_k": torch.zeros(2, 1, dtype=torch.int32)}, "page_table_k was given"),
    ({"seq_len_kv": [3, 8], "align": "bottom_right"}, 'align was "bottom_right"'),
    ({"seq_len_kv": [3, 99]}, "seq_len_kv holds 99"),
    ({"layout": "striped"}, "layout was 'striped'"),
    ({"bias": torch.zeros(8, 8)}, "bias has shape (8, 8); it must broadcast to the whole sequence's"),
    ({"sinks": torch.zeros(3)}, "sinks has shape (3,)"),
    ({"alibi": torch.zeros(3)}, "alibi has shape (3,)"),
    ({"k": torch.zeros(2, 3, 8, 16)}, "k has 3 heads"),
]


def test_every_rank_hears_what_is_wrong_and_the_group_lives_on(ranks):
    cases = [(({}, x), message) for x, message in DISAGREEMENTS] + [((x, {}), message) for x, message in REFUSALS]
    for arguments, message in [*cases, (({"layout": "zigzag"}, {}, (4, 12)), "as attncc.distributed.shard deals")]:
        assert all(message in x for x in ranks.run(rank_fails, *arguments)), message
    ranks.run(check_ring, "zigzag", causal=True)


def rank_runs_out_of_memory(direction):
    failure = (
        {"side_effect": MemoryError("no room")} if is_last() else {"new": getattr(blocks.BlockAttention, direction)}
    )
    expected = MemoryError if is_last() else attncc.DeviceError
    with mock.patch.object(blocks.BlockAttention, direction, **failure), pytest.raises(expected, match="no room"):
        ring_attention(*leaves(), causal=True).sum().backward()


def rank_skips_the_backward():
    out = ring_attention(*leaves(), causal=True)
    with pytest.raises(attncc.Error, match=re.escape("the call is the backward of ring_attention on rank 0 and ring_")):
        ring_attention(*leaves(), causal=True) if is_last() else out.sum().backward()


def test_a_rank_that_fails_or_strays_midway_leaves_none_waiting(ranks):
    ranks.run(rank_runs_out_of_memory, "forward")
    ranks.run(rank_runs_out_of_memory, "backward")
    ranks.run(rank_skips_the_backward)


def test_there_must_be_a_group():
    with pytest.raises(attncc.Error, match="init_process_group"):
        ring_attention(*torch.zeros(3, 1, 1, 4, 16))
