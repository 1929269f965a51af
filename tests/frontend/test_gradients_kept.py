"""No public call cuts PyTorch's autograd: each gives its gradients, or raises."""

import math

import numpy as np
import pytest

import attncc

torch = pytest.importorskip("torch")

from torch.utils.checkpoint import checkpoint  # noqa: E402
from torch_cases import assert_same, draw, with_gradients, written_out  # noqa: E402

from attncc.flash_attn import flash_attn_func, flash_attn_with_kvcache  # noqa: E402
from attncc.torch import scaled_dot_product_attention as sdpa  # noqa: E402

SHAPE = (2, 2, 8, 8)


@pytest.mark.parametrize("learned", range(3))
@pytest.mark.sampled(1)
def test_attention_gives_an_input_its_gradient(learned):
    inputs = draw(*[SHAPE] * 3, grad=False)
    leaves = [inputs[learned].requires_grad_()]
    found = with_gradients(attncc.attention(*inputs, return_lse=True)[: 2 - learned // 2], leaves)
    assert_same(found, with_gradients(written_out(*inputs)[: 2 - learned // 2], leaves))


@pytest.mark.parametrize("name", ["bias", "sinks", "score_mod"])
@pytest.mark.sampled(1)
def test_attention_gives_an_option_its_gradient(name):
    inputs, (x,) = draw(*[SHAPE] * 3, grad=False), draw((8, 8) if name == "bias" else (2,), seed=3)
    options = {name: (lambda s, b, h, i, j: s * (x + 1)[h]) if name == "score_mod" else x}
    found = with_gradients(attncc.attention(*inputs, **options), [x])
    assert_same(found, with_gradients(written_out(*inputs, **options)[0], [x]))


def test_a_result_has_one_type_under_autocast_whether_or_not_it_has_a_gradient():
    (q,) = draw(SHAPE, dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        assert {attncc.attention(x, x, x).dtype for x in (q, q.detach())} == {torch.float32}


def test_attention_is_part_of_a_compiled_or_transformed_function():
    q, k, v = inputs = draw(*[SHAPE] * 3)
    expected = with_gradients(written_out(*inputs)[0], inputs)
    compiled = torch.compile(lambda *x: attncc.attention(*x), fullgraph=True, backend="aot_eager")
    assert_same(with_gradients(compiled(*inputs), inputs), expected)
    found = torch.func.grad(lambda q: attncc.attention(q, k, v).sum())(q)
    assert_same(found, *torch.autograd.grad(written_out(*inputs)[0].sum(), q))


def test_attention_refuses_what_it_cannot_differentiate():
    (q, scale), forward_ad = draw(SHAPE, ()), torch.autograd.forward_ad
    x = q.detach()
    with pytest.raises(attncc.Error, match="scale requires a gradient"):
        attncc.attention(x, x, x, scale=scale)
    with pytest.raises(attncc.Error, match="q is of type ndarray"):
        attncc.attention(x.numpy(), q, q)
    with forward_ad.dual_level(), pytest.raises(attncc.Error, match="no forward-mode derivative"):
        attncc.attention(x, forward_ad.make_dual(x, x), x)


def test_merge_gives_the_gradients_of_attention_over_all_the_keys():
    q, k, v = inputs = draw(*[SHAPE] * 3)
    parts = [attncc.attention(q, k[:, :, x], v[:, :, x], return_lse=True) for x in (slice(3), slice(0), slice(3, 8))]
    found = with_gradients(attncc.merge(*zip(*parts, strict=True)), inputs)
    assert_same(found, with_gradients(written_out(*inputs), inputs))


def test_merge_takes_flash_attns_mark_of_a_part_with_no_key():
    q, k, v = draw((2, 1, 2, 8), (2, 8, 2, 8), (2, 8, 2, 8), grad=False)
    parts = [
        flash_attn_with_kvcache(q, k, v, cache_seqlens=torch.tensor(lengths), return_softmax_lse=True)
        for lengths in ([0, 0], [8, 0])
    ]
    outs, lses = [out.transpose(1, 2) for out, _ in parts], [lse for _, lse in parts]
    assert lses[0].isposinf().all()
    for convert in (torch.asarray, np.asarray):
        out, lse = map(torch.asarray, attncc.merge([*map(convert, outs)], [*map(convert, lses)]))
        assert_same([out, lse[0]], [outs[1], lses[1][0]])
        assert (lse[1] == -math.inf).all()


def test_the_backward_takes_flash_attns_mark_of_a_row_with_no_key():
    q, k, d_out = draw(SHAPE, (2, 2, 5, 8), SHAPE, grad=False)
    options = {"causal": True, "align": "bottom_right"}
    out, lse = attncc.attention(q, k, k, return_lse=True, **options)
    ours, marked = (
        attncc.attention_backward(d_out, q, k, k, out, x, **options) for x in (lse, lse.nan_to_num(neginf=math.inf))
    )
    assert lse.isneginf().any()
    assert_same([marked.dq, marked.dk, marked.dv], [ours.dq, ours.dk, ours.dv])


def test_flash_attns_slopes_get_their_gradient():
    q, k, v, slopes = draw(*[SHAPE] * 3, (2,))
    out = flash_attn_func(*(x.transpose(1, 2) for x in (q, k, v)), alibi_slopes=slopes).transpose(1, 2)
    expected = written_out(q, k, v, lambda s, b, h, i, j: s - slopes[h] * (i - j).abs())[0]
    assert_same(with_gradients(out, [slopes]), with_gradients(expected, [slopes]))


def kernel_of(score_mod=None):
    graph = attncc.Graph(io_dtype="f64")
    graph.output(graph.sdpa(*(graph.tensor(name, SHAPE) for name in "qkv"), score_mod=score_mod).o, "o")
    return attncc.compile(graph, lazy=True)


def from_the_backward(x, learned):
    out, lse = attncc.attention(x, x, x, return_lse=True)
    return attncc.attention_backward(learned, x, x, x, out, lse).dq


def from_a_capture(x, learned):
    return kernel_of(lambda s, b, h, i, j: s + learned[b, h, i, j])(q=x, k=x, v=x)["o"]


WITHOUT_DERIVATIVE = {
    "a Kernel's input": lambda x, learned: kernel_of()(q=x, k=x, v=learned)["o"],
    "a Kernel's capture": from_a_capture,
    "attention_backward": from_the_backward,
    "a cache's query": lambda x, learned: flash_attn_with_kvcache(learned, x, x),
    "a cache's new keys": lambda x, learned: flash_attn_with_kvcache(
        x, *x.repeat(2, 1, 1, 1, 1), learned, x, cache_seqlens=0
    ),
}


@pytest.mark.parametrize("name", WITHOUT_DERIVATIVE)
def test_a_backward_through_a_call_with_no_derivative_raises(name):
    (x,), (learned,) = draw(SHAPE, grad=False), draw(SHAPE, seed=1)
    out = WITHOUT_DERIVATIVE[name](x, learned)
    with pytest.raises(attncc.Error, match=r"no derivative|first derivatives only"):
        (learned + out).sum().backward()
    with torch.no_grad():
        assert_same(WITHOUT_DERIVATIVE[name](x, learned), out.detach())
    assert not x.requires_grad


@pytest.mark.parametrize("name", ["q", "o"])
def test_execute_refuses_a_tensor_that_needs_a_gradient(name):
    tensors = dict(zip("qkvo", draw(*[SHAPE] * 4, grad=False), strict=True))
    tensors[name].requires_grad_()
    with pytest.raises(attncc.Error, match=f"{name} requires a gradient, but execute has no derivative"):
        kernel_of().execute(tensors)


@pytest.mark.parametrize("written", ["output", "view", "workspace"])
def test_autograd_notices_that_execute_wrote_a_saved_tensor(written):
    (x, out), (weight,), workspace = draw(SHAPE, SHAPE, grad=False), draw(()), torch.zeros(2**20, dtype=torch.uint8)
    untouched, loss = (weight * x).sum(), (weight * (workspace if written == "workspace" else out)).sum()
    kernel_of().execute({"q": x, "k": x, "v": x, "o": out.detach()[:] if written == "view" else out}, workspace)
    untouched.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_execute_writes_into_an_inference_tensor():
    with torch.inference_mode():
        x, out = (x.clone() for x in draw(SHAPE, SHAPE, grad=False))
        kernel_of().execute({"q": x, "k": x, "v": x, "o": out})
        assert_same(out, written_out(x, x, x)[0])


def assert_the_backward_drops_the_same_weights(run):
    """With an identity for v, each result is the weights that were kept."""
    (q, k), v = draw(SHAPE, SHAPE), torch.eye(8, dtype=torch.float64).repeat(2, 2, 1, 1).requires_grad_()
    first, second = run(q, k, v)
    (first + second).sum().backward()
    assert_same(v.grad, (first + second).detach().mT @ torch.ones_like(v))
    assert not torch.equal(first, second)


class TwoLayers(torch.nn.Module):
    def forward(self, q, k, v):
        return [sdpa(q * 2, k * 2, v * 2, dropout_p=0.5) / 2 for _ in range(2)]


@pytest.mark.parametrize(
    ("budget", "form", "backend"),
    [(0.5, "plain", "aot_eager"), (0, "exported", "aot_eager"), (0.5, "plain", "inductor"), (0, "plain", "inductor")]
    + [(budget, "checkpoint", backend) for budget in (0, 1) for backend in ("aot_eager", "inductor")],
)
@pytest.mark.sampled(1)
def test_dropout_keeps_its_mask_when_the_compiler_recomputes(budget, form, backend):
    torch._dynamo.reset()
    model = TwoLayers()
    if form == "exported":
        model = torch.export.export(model, tuple(draw(*[SHAPE] * 3))).module()
    run = (lambda *x: checkpoint(model, *x, use_reentrant=False)) if form == "checkpoint" else model
    with torch._functorch.config.patch(activation_memory_budget=budget):
        assert_the_backward_drops_the_same_weights(torch.compile(run, fullgraph=True, backend=backend))


def test_dropout_keeps_its_mask_in_a_region_that_saves_nothing():
    def run(*x):
        with torch.autograd.graph.region_activation_memory_budget(0.0):
            return TwoLayers()(*x)

    assert_the_backward_drops_the_same_weights(torch.compile(run, fullgraph=True, backend="aot_eager"))


def test_compiled_dropout_needs_no_gradient_of_its_own():
    (x,), (weight,) = draw(SHAPE, grad=False), draw(())
    out = torch.compile(lambda: sdpa(x, x, x, dropout_p=0.5) * weight, fullgraph=True, backend="aot_eager")()
    assert_same(*torch.autograd.grad(out.sum(), weight), (out.sum() / weight).detach())


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_attention_keeps_its_dropout_under_a_checkpoint(use_reentrant):
    def layers(*x):
        return tuple(attncc.attention(*x, dropout=0.5) for _ in range(2))

    assert_the_backward_drops_the_same_weights(lambda *x: checkpoint(layers, *x, use_reentrant=use_reentrant))
