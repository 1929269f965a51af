"""`attncc.torch` on a real NVIDIA GPU: streams, the allocator, CUDA graphs, autocast and torch.compile."""

from contextlib import contextmanager

import pytest

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")

from torch.nn.attention import flex_attention as flex  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402
from torch_cases import assert_accurate, draw, well_known, with_gradients, written_out  # noqa: E402

import attncc  # noqa: E402
from attncc.torch import create_block_mask, flex_attention  # noqa: E402
from attncc.torch import scaled_dot_product_attention as sdpa  # noqa: E402

LENGTH = 600


def qkv(dtype=torch.bfloat16, seed=0, length=LENGTH):
    """As a model makes them: [B, S, H, D] in memory."""
    stored = draw(*[(2, length, 4, 64)] * 3, dtype=dtype, device="cuda", grad=False, seed=seed)
    return [x.transpose(1, 2).requires_grad_() for x in stored]


def widened(tensors):
    return [x.detach().double().requires_grad_() for x in tensors]


def step(inputs, **keywords):
    out = sdpa(*inputs, **keywords)
    return [out.detach(), *torch.autograd.grad(out, inputs, out.detach())]


def assert_equal(found, expected):
    assert all(torch.equal(x, y) for x, y in zip(found, expected, strict=True))


@contextmanager
def no_synchronisation():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def test_autocast():
    inputs, keep = qkv(torch.float32), torch.ones(LENGTH, LENGTH, dtype=torch.bool, device="cuda").tril()
    with torch.autocast("cuda", torch.bfloat16):
        out = sdpa(*inputs, is_causal=True)
    wide = widened(rounded := [x.bfloat16() for x in inputs])
    exact, plain = (with_gradients(written_out(*x, keep=keep)[0], y) for x, y in ((wide, wide), (rounded, inputs)))
    assert_accurate(with_gradients(out, inputs), exact, plain)
    assert out.transpose(1, 2).is_contiguous()


def test_the_current_stream_orders_the_work(deterministic):
    def overwrite_and_step(values):
        torch.cuda._sleep(2_000_000_000)
        for x, value in zip(inputs, values, strict=True):
            x.detach().copy_(value.detach())
        return step(inputs, is_causal=True)

    earlier, later = qkv(seed=1), qkv(seed=2)
    expected = step(later, is_causal=True)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        inputs = qkv()
        overwrite_and_step(earlier)  # CUDA may wait while it loads a kernel or allocates for a new stream
        stream.synchronize()
        with no_synchronisation():
            found = overwrite_and_step(later)
        assert not stream.query()  # the host did not wait, by PyTorch or by the driver
    stream.synchronize()
    assert_equal(found, expected)


def test_memory_is_pytorchs_and_no_input_is_copied():
    inputs = qkv()
    with torch.no_grad():
        sdpa(*inputs, is_causal=True)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        out = sdpa(*inputs, is_causal=True)
    assert out.nbytes <= torch.cuda.max_memory_allocated() - before < 1.5 * out.nbytes
    del out
    with torch.autograd.set_multithreading_enabled(False):  # its thread lets go of the gradients a moment late
        step(inputs, is_causal=True)
    assert torch.cuda.memory_allocated() == before


def test_dropout_under_seeds_checkpointing_and_cuda_graphs(deterministic):
    def seeded(function):
        torch.manual_seed(3)
        return with_gradients(function(*inputs, None, 0.3), inputs)

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        inputs = qkv()
        assert_equal(seeded(sdpa), seeded(lambda *x: checkpoint(sdpa, *x, use_reentrant=False)))
        torch.manual_seed(3)
        with no_synchronisation():
            eager = [step(inputs, dropout_p=0.3) for _ in range(2)]
    torch.cuda.synchronize()
    assert not torch.equal(eager[0][0], eager[1][0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        captured = step(inputs, dropout_p=0.3)
    torch.manual_seed(3)
    for expected in eager:
        graph.replay()
        assert_equal(captured, expected)


def check_flex(name, create, function=flex_attention):
    (score_mod, mask_mod, learned), inputs = well_known(LENGTH, "cuda", torch.float32)[name], qkv()
    mask = mask_mod and create(mask_mod, 2, None, LENGTH, LENGTH, "cuda")
    function(*inputs, score_mod, mask, return_lse=True)
    with no_synchronisation():
        results = function(*inputs, score_mod, mask, return_lse=True)
    *wide_mods, wide_learned = well_known(LENGTH, "cuda")[name]
    exact = with_gradients(written_out(*(wide := widened(inputs)), *wide_mods), wide + wide_learned)
    plain = with_gradients(written_out(*inputs, score_mod, mask_mod), inputs + learned)
    assert_accurate(with_gradients(results, inputs + learned), exact, plain)


@pytest.mark.parametrize("name", well_known(LENGTH))
def test_flex(name):
    check_flex(name, create_block_mask)


@pytest.mark.parametrize("name", ["documents", "soft cap"])
def test_pytorchs_block_mask(name):
    check_flex(name, flex.create_block_mask)


@pytest.mark.parametrize("name", ["relative bias", "soft cap"])
def test_compiled(name):
    check_flex(name, create_block_mask, torch.compile(flex_attention, fullgraph=True))


def test_a_cuda_graph_reads_captured_tensors_at_each_replay():
    inputs, offset = [x.detach() for x in qkv()], torch.tensor(0, device="cuda")
    mask = create_block_mask(lambda b, h, i, j: i + offset >= j, None, None, LENGTH, LENGTH)
    first = flex_attention(*inputs, block_mask=mask)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = flex_attention(*inputs, block_mask=mask)
    offset += 100
    graph.replay()
    assert torch.equal(out, flex_attention(*inputs, block_mask=mask)) and not torch.equal(out, first)


def test_compiled_into_cuda_graphs():
    compiled = torch.compile(sdpa, fullgraph=True, mode="reduce-overhead")
    with torch.no_grad():
        for seed in range(4):
            inputs = qkv(seed=seed)
            torch.testing.assert_close(compiled(*inputs, is_causal=True), sdpa(*inputs, is_causal=True))


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize("budget", [0, 0.5, 1])
def test_compiled_dropout_keeps_its_mask_at_any_memory_budget(budget, mode):
    """With an identity for v, the result is the weights that were kept."""
    torch._dynamo.reset()
    q, k, _ = qkv(length=64)
    v, outs = torch.eye(64, dtype=q.dtype, device="cuda").repeat(2, 4, 1, 1).requires_grad_(), []
    with torch._functorch.config.patch(activation_memory_budget=budget):
        layer = torch.compile(lambda q, k, v: sdpa(q / 2, k / 2, v * 2, dropout_p=0.5) / 2, fullgraph=True, mode=mode)
        for _ in range(4):
            torch.compiler.cudagraph_mark_step_begin()
            out = layer(q, k, v)
            outs.append(out.detach().float())
            (dv,) = torch.autograd.grad(out.sum(), v)
            torch.testing.assert_close(dv[..., 0].float(), outs[-1].sum(2), rtol=2**-6, atol=0)  # two bf16 roundings
    assert not torch.equal(outs[-1], outs[-2])


def test_attention_and_merge_give_gradients():
    q, k, v = inputs = qkv(torch.float32)
    halves = (slice(200), slice(200, None))
    parts = [attncc.attention(q, k[:, :, x], v[:, :, x], return_lse=True) for x in halves]
    found = with_gradients(attncc.merge(*zip(*parts, strict=True))[0], inputs)
    assert_accurate(found, *(with_gradients(written_out(*x)[0], x) for x in (widened(inputs), inputs)))


def test_edits_to_a_block_masks_lists_are_seen():
    inputs, places = [x.detach() for x in qkv()], torch.arange(LENGTH, device="cuda")
    mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, LENGTH, LENGTH)
    mask.full_kv_num_blocks.zero_()
    in_partial_tile = (places[:, None] // 128 == places // 128) | (places[:, None] >= 512)  # the last rows have padding
    keep = (places[:, None] >= places) & in_partial_tile
    exact, plain = (written_out(*x, keep=keep)[:1] for x in (widened(inputs), inputs))
    assert_accurate([flex_attention(*inputs, block_mask=mask)], exact, plain)


def test_nested_keys_and_values_of_different_lengths_give_nan():
    x = torch.randn(8, 4, 64, dtype=torch.bfloat16, device="cuda")
    q, k, v = (
        torch.nested.nested_tensor_from_jagged(x, torch.tensor([0, n, 8], device="cuda")).transpose(1, 2)
        for n in (3, 3, 5)
    )
    assert sdpa(q, k, v).transpose(1, 2).values().isnan().all()
