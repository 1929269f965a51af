"""Autograd, the custom ops and torch.compile, on CPU kernels. Nearly every case uses the mods of `learned_mods`."""

import io
from contextlib import nullcontext

import pytest

import attncc
from attncc.frontend.attention import _kernel_for

torch = pytest.importorskip("torch")

from torch._dynamo.testing import CompileCounterWithBackend  # noqa: E402
from torch.nn.attention import flex_attention as flex  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402
from torch_cases import assert_same, causal, draw, well_known, with_gradients, written_out  # noqa: E402

from attncc.torch import attention, create_block_mask, flex_attention, launching  # noqa: E402
from attncc.torch import scaled_dot_product_attention as sdpa  # noqa: E402


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


def learned_mods(table, window):
    """PyTorch itself evaluates table[2, 0] and table * 2. The last rows of a narrow window see no key."""

    def score_mod(s, b, h, i, j):
        return s * table[2, 0] + (table * 2)[h, j] * table[h, i]

    return score_mod, lambda b, h, i, j: (j > i) & (j - i <= window)


def ours(q, k, v, table, window=3):
    score_mod, mask_mod = learned_mods(table, window)
    mask = create_block_mask(mask_mod, None, None, q.shape[2], k.shape[2])
    return flex_attention(q, k, v, score_mod, mask, enable_gqa=True, return_lse=True)


def expected(q, k, v, table, window=3):
    return with_gradients(written_out(q, k, v, *learned_mods(table, window)), [q, k, v, table])


def inputs_of(length=6, batch=2, seed=0):
    return draw((batch, 4, length, 8), (batch, 2, length, 8), (batch, 2, length, 8), (4, length + 1), seed=seed)


def test_new_values_sizes_and_closures_are_right_and_compile_nothing():
    for n, (length, batch, window) in enumerate([(6, 2, 3), (6, 2, 1), (11, 3, 0), (40, 2, 500)]):
        inputs = inputs_of(length, batch, seed=n)
        assert_same(with_gradients(ours(*inputs, window), inputs), expected(*inputs, window))
        kernels = _kernel_for.cache_info().misses if n == 0 else kernels  # noqa: F821
        assert _kernel_for.cache_info().misses == kernels


def test_gradcheck():
    def finite(*inputs):
        out, lse = ours(*inputs)
        return out.sum(-1) + lse.nan_to_num(neginf=0)

    assert torch.autograd.gradcheck(finite, inputs_of(3, 1))


def test_the_backward_uses_the_mods_as_they_were():
    q, k, v, table = inputs = inputs_of()
    window, wanted = 3, expected(*inputs)

    def score_mod(s, b, h, i, j):
        return s * table[2, 0] + (table * 2)[h, j] * table[h, i]

    results = attention(
        q, k, v, score_mod=score_mod, mask_mod=lambda b, h, i, j: (j > i) & (j - i <= window), return_lse=True
    )
    window, table = 1, None
    assert_same(with_gradients(results, inputs), wanted)


def test_a_capture_that_changes_before_the_backward_is_noticed():
    out, _ = ours(*(inputs := inputs_of()))
    with torch.no_grad():
        inputs[3] += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_checkpointing():
    inputs = inputs_of()
    assert_same(with_gradients(checkpoint(ours, *inputs, use_reentrant=False), inputs), expected(*inputs))


@pytest.mark.parametrize("deterministic", [False, True])
def test_only_the_gradients_that_are_needed_are_asked_for(monkeypatch, deterministic):
    def gradients(*arguments):
        asked.append((arguments[8], arguments[7].get("deterministic")))
        raise StopIteration

    monkeypatch.setattr(launching, "gradients", gradients)
    asked, (q, k, v, table) = [], inputs_of()
    out, _ = ours(q.detach(), k, v, table.detach())
    torch.use_deterministic_algorithms(deterministic)
    try:
        with pytest.raises(StopIteration):
            out.sum().backward()
    finally:
        torch.use_deterministic_algorithms(False)
    assert asked == [({"dk", "dv"}, deterministic)]


def test_bias_sinks_and_lse_alone():
    *inputs, _ = inputs_of()
    q, k, v, bias, sinks = inputs = [*inputs, *draw((4, 1, 6), (4,))]
    _, lse = attention(q, k, v, bias=bias, sinks=sinks, window=(2, 0), seq_len_kv=[6, 4], return_lse=True)
    i, j = torch.arange(6)[:, None], torch.arange(6)
    keep = (j <= i) & (i - j <= 2) & (j < torch.tensor([6, 4]).view(2, 1, 1, 1))
    out, wanted = written_out(q, k, v, keep=keep, bias=bias, sinks=sinks)
    assert_same(with_gradients(lse, inputs), with_gradients(wanted + 0 * out.sum(), inputs))


def test_auxiliary_outputs_and_shared_keys():
    q, k, v = draw((2, 2, 5, 8), (1, 2, 7, 8), (1, 2, 7, 8))
    out, aux = flex_attention(q, k, v, scale=0.5, return_aux=flex.AuxRequest(lse=True, max_scores=True))
    assert_same([out, aux.lse, aux.max_scores], [*written_out(q, k, v, scale=0.5), (q @ k.mT).amax(-1) / 2])
    assert aux.lse.requires_grad and not aux.max_scores.requires_grad
    assert flex_attention(q, k, v, scale=0.5, return_aux=flex.AuxRequest(max_scores=True))[1].lse is None


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", well_known(24))
def test_well_known_mods_with_pytorchs_block_mask(name):
    score_mod, mask_mod, learned = well_known(24)[name]
    inputs = draw(*[(2, 4, 24, 8)] * 3)
    mask = mask_mod and flex.create_block_mask(mask_mod, 2, None, 24, 24, "cpu", 8)
    found = with_gradients(flex_attention(*inputs, score_mod, mask, return_lse=True), inputs + learned)
    assert_same(found, with_gradients(written_out(*inputs, score_mod, mask_mod), inputs + learned))


class Watcher(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        self.calls.append((op, arguments))
        return op(*arguments, **(keywords or {}))


def test_opcheck_and_that_pytorchs_attention_is_never_called():
    inputs = inputs_of()
    inputs[0] = inputs[0].transpose(1, 2).contiguous().transpose(1, 2)
    with Watcher() as watcher:
        found = with_gradients(ours(*inputs), inputs)
    assert_same(found, expected(*inputs))
    calls = [(op, x) for op, x in watcher.calls if any(word in str(op) for word in ("attention", "softmax", "mm"))]
    assert [str(op) for op, _ in calls] == ["attncc.attention.default", "attncc.attention_backward.default"]
    for (op, arguments), grad in zip(calls, (True, False), strict=True):
        leaves = torch.utils._pytree.tree_map_only(
            torch.Tensor, lambda x, grad=grad: x.detach().clone().requires_grad_(grad), arguments
        )
        assert set(torch.library.opcheck(op, leaves).values()) == {"SUCCESS"}


def test_compiled_with_dynamic_shapes_and_closures():
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend=counter)
    for n, (length, window) in enumerate([(6, 3), (11, 2), (19, 7)]):
        inputs = inputs_of(length, 3, seed=n)
        assert_same(with_gradients(compiled(*inputs, window), inputs), expected(*inputs, window))
    assert counter.frame_count == 1


def test_inductor_with_checkpointing():
    def model(*inputs):
        return checkpoint(ours, *inputs, use_reentrant=False)

    inputs = inputs_of()
    assert_same(with_gradients(torch.compile(model, fullgraph=True)(*inputs), inputs), expected(*inputs))


@pytest.mark.parametrize("keywords", [{"is_causal": True}, {"dropout_p": 0.25}], ids=str)
@pytest.mark.parametrize("leading", [(2, 3), (3,)], ids=str)
@pytest.mark.sampled(2)
def test_compiled_sdpa(leading, keywords):
    inputs, found = draw(*[(*leading, 5, 8)] * 3), []
    for function in (sdpa, torch.compile(sdpa, fullgraph=True, dynamic=True, backend="aot_eager")):
        torch.manual_seed(0)
        found.append(with_gradients(function(*inputs, **keywords), inputs))
    assert_same(*found)


def test_an_exported_program_holds_its_mods():
    class Model(torch.nn.Module):
        def forward(self, q, k, v, table):
            return ours(q, k, v, table)

    torch.export.save(torch.export.export(Model(), tuple(inputs_of())), file := io.BytesIO())
    inputs = inputs_of(seed=1)
    assert_same(list(torch.export.load(file).module()(*inputs)), expected(*inputs)[:2])


def test_gradients_for_each_sample_by_torch_func():
    def loss(q, table):
        out, lse = ours(q, k, v, table)
        return out.square().sum() + lse[..., 0].sum()

    _, k, v, table = inputs_of()
    (samples,) = draw((3, 2, 4, 6, 8))
    found = torch.vmap(torch.func.grad(loss, (0, 1)), (0, None))(samples, table)
    one_by_one = [torch.autograd.grad(loss(q, table), (q, table)) for q in samples]
    assert_same(found, [torch.stack(parts) for parts in zip(*one_by_one, strict=True)])


def test_an_empty_vmap_is_refused():
    q, k, v, table = inputs_of()
    with pytest.raises(attncc.Error, match="vmap's axis has size 0"):
        torch.vmap(lambda q: ours(q, k, v, table)[0])(q.new_zeros(0, *q.shape))


def test_a_second_derivative_by_torch_func_is_refused():
    q, k, v, table = inputs_of()

    def loss(q, table):
        return ours(q, k, v, table)[0].sum()

    with pytest.raises(attncc.Error, match="differentiated twice"):
        torch.func.grad(lambda q: torch.func.grad(loss, (0, 1))(q, table)[0].sum())(q)


def test_shapes_on_the_meta_device():
    q, k, v = (torch.empty(9, 4, size, device="meta", dtype=torch.bfloat16) for size in (8, 8, 3))
    starts = torch.empty(3, device="meta", dtype=torch.int32)
    out, lse = attention(q, k, v, cu_seq_len_q=starts, cu_seq_len_kv=starts, out_dtype=torch.float16, return_lse=True)
    assert (out.shape, out.dtype, lse.shape, lse.dtype) == ((9, 4, 3), torch.float16, (4, 9), torch.float32)


@pytest.mark.parametrize("mode", [nullcontext, Watcher])
@pytest.mark.parametrize("weigh", [torch.square, torch.clone])
def test_a_second_derivative_is_refused_and_not_taken_for_zero(mode, weigh):
    inputs = inputs_of()
    with mode():
        out, lse = ours(*inputs)
    (dq, *_) = torch.autograd.grad(weigh(out).sum() + lse[..., 0].sum(), inputs, create_graph=True)
    with pytest.raises(attncc.Error, match="differentiated twice"):
        torch.autograd.grad(dq.square().sum() + inputs[3].sum(), inputs[3])


def with_a_tangent():
    with torch.autograd.forward_ad.dual_level():
        return sdpa(torch.autograd.forward_ad.make_dual(Q.detach(), Q.detach()), Q.detach(), Q.detach())


Q, GAINS = draw((2, 2, 5, 8), (2,))
REFUSED = {
    "kernel_options was {'BLOCK_M'": lambda: flex_attention(Q, Q, Q, kernel_options={"BLOCK_M": 64}),
    "return_lse and return_aux": lambda: flex_attention(Q, Q, Q, return_lse=True, return_aux=flex.AuxRequest()),
    "return_aux was True": lambda: flex_attention(Q, Q, Q, return_aux=True),
    "set enable_gqa": lambda: flex_attention(Q, Q[:, :1], Q[:, :1]),
    r"value has shape \(2, 5, 8\)": lambda: flex_attention(Q, Q, Q[0]),
    "score_mod was int": lambda: flex_attention(Q, Q, Q, 3),
    "score_mod must take": lambda: flex_attention(Q, Q, Q, causal),
    "branches on a traced value": lambda: flex_attention(Q, Q, Q, lambda s, b, h, i, j: s if i > j else 0),
    "block_mask was function": lambda: flex_attention(Q, Q, Q, block_mask=causal),
    "KV_LEN = 6, but KV_LEN is 5": lambda: flex_attention(Q, Q, Q, block_mask=create_block_mask(causal, 1, 1, 5, 6)),
    "H = 3, but H is 2": lambda: flex_attention(Q, Q, Q, block_mask=flex.create_block_mask(causal, 1, 3, 5, 5, "cpu")),
    "mask_mod was NoneType": lambda: create_block_mask(None, 1, 1, 5, 5),
    "mask_mod must take": lambda: flex_attention(Q, Q, Q, block_mask=create_block_mask(lambda i, j: i > j, 1, 1, 5, 5)),
    "Q_LEN was 5.0": lambda: create_block_mask(causal, 1, 1, 5.0, 5),
    "BLOCK_SIZE was 0": lambda: create_block_mask(causal, 1, 1, 5, 5, BLOCK_SIZE=(4, 0)),
    "alibi requires a gradient": lambda: attention(Q, Q, Q, alibi=GAINS),
    "scale requires a gradient": lambda: attention(Q, Q, Q, scale=GAINS[0]),
    "no option 'casual'": lambda: attention(Q, Q, Q, casual=True),
    "dropout was 2": lambda: attention(Q, Q, Q, dropout=2),
    "q was of type ndarray": lambda: attention(Q.detach().numpy(), Q, Q),
    "no forward-mode derivative": with_a_tangent,
    "has a tangent": lambda: torch.func.jvp(lambda q: sdpa(q, q, q), (Q,), (Q,)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message):
    with pytest.raises(attncc.Error, match=message):
        REFUSED[message]()
