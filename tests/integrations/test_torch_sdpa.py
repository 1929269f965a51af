"""`attncc.torch.scaled_dot_product_attention` against PyTorch's, in float64. Most cases share a few kernels."""

import pytest

import attncc

torch = pytest.importorskip("torch")

from torch.nn.attention import SDPBackend, sdpa_kernel  # noqa: E402
from torch.nn.attention.bias import causal_lower_right, causal_upper_left  # noqa: E402
from torch_cases import assert_accurate, assert_same, draw, with_gradients, written_out  # noqa: E402

from attncc.torch import attention, flex_attention  # noqa: E402
from attncc.torch import scaled_dot_product_attention as sdpa  # noqa: E402


def pytorchs(*arguments, **keywords):
    with sdpa_kernel(SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(*arguments, **keywords)


def check(inputs, *arguments, **keywords):
    learned = [x for x in (*inputs, *arguments) if x.requires_grad]
    assert_same(*(with_gradients(f(*inputs, *arguments, **keywords), learned) for f in (sdpa, pytorchs)))


def qkv(q=(2, 2), k=None, v=None, queries=5, keys=7, **keywords):
    k = q if k is None else k
    return draw((*q, queries, 8), (*k, keys, 8), (*(k if v is None else v), keys, 8), **keywords)


LEADING = [
    [()], [(3,)], [(2, 3)], [(2, 3, 2)], [(2, 1, 3, 2)], [(2, 3), (1, 3)], [(1, 3), (2, 3)], [(2, 3), (3,)],
    [(3,), (2, 3)], [(2, 1), (2, 3)], [(2, 3), (2, 1)], [(), (2, 3)], [(2, 3), ()], [(1, 3), (1, 3), (2, 3)],
    [(2, 1, 3), (1, 2, 3)], [(0, 2)], [(2, 0)], [(0,)], [(2, 0, 2)],
]  # fmt: skip


@pytest.mark.parametrize("leading", LEADING, ids=str)
def test_leading_axes_broadcast(leading):
    check(qkv(*leading), is_causal=True)


@pytest.mark.parametrize("leading", [[(2, 4), (2, 2)], [(6,), (2,)], [(2, 3, 4), (1, 3, 2)]], ids=str)
def test_grouped_heads(leading):
    check(qkv(*leading), is_causal=True, enable_gqa=True)


@pytest.mark.parametrize(("queries", "keys"), [(0, 4), (4, 0), (1, 1), (9, 3)])
def test_lengths(queries, keys):
    check(qkv(queries=queries, keys=keys), is_causal=True)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("size", "value_size"), [(8, 0), (0, 8), (8, 3)])
def test_head_sizes(size, value_size):
    inputs = draw((2, 2, 5, size), (2, 2, 7, size), (2, 2, 7, value_size))
    assert_same(
        *(with_gradients(f(*inputs), inputs) for f in (sdpa, lambda q, k, v: (q @ k.mT / 8**0.5).softmax(-1) @ v))
    )


def test_views_are_taken_as_they_lie_and_results_follow_them():
    (x,) = draw((2, 6, 3, 2, 8))
    q, k, v = x.permute(2, 0, 3, 1, 4)
    out = sdpa(q, k[:1].expand_as(k), v, is_causal=True)
    assert out.transpose(1, 2).is_contiguous()
    assert_same(with_gradients(out, [x]), with_gradients(pytorchs(q, k[:1].expand_as(k), v, is_causal=True), [x]))


MASK_SHAPES = [
    ((2, 2), (2, 2, 5, 7)), ((), (5, 7)), ((2, 3, 2), (2, 3, 2, 5, 7)), ((2, 2), (5, 7)), ((2, 2), (2, 1, 1, 7)),
    ((2, 3, 2), (3, 1, 5, 7)), ((3,), (3, 5, 1)), ((2, 2), (7,)), ((2, 2), ()),
]  # fmt: skip


@pytest.mark.parametrize(("leading", "shape"), [x for x in MASK_SHAPES if x[1][-2:] == (5, 7)], ids=str)
def test_bool_masks_with_a_row_that_sees_nothing(leading, shape):
    mask = draw(shape, grad=False, seed=3)[0] > 0
    mask[..., 1, :] = False
    check(qkv(leading), mask, scale=0.3)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("leading", "shape"), MASK_SHAPES, ids=str)
def test_float_masks_get_a_gradient_of_their_own_shape(leading, shape):
    check(qkv(leading), *draw(shape, seed=3))


def test_causal_biases():
    inputs = qkv()
    for bias in (causal_upper_left(5, 7), causal_lower_right(5, 7)):
        assert_same(sdpa(*inputs, bias), pytorchs(*inputs, bias._materialize()))


@pytest.mark.parametrize("after", [torch.sgn, lambda x: torch.complex(x, x).conj().imag])
def test_a_lazy_gradient_of_the_result(after):
    inputs = qkv()
    assert_same(*(with_gradients(after(f(*inputs, is_causal=True)), inputs) for f in (sdpa, pytorchs)))


def test_gradcheck():
    assert torch.autograd.gradcheck(lambda *x: sdpa(*x, is_causal=True), qkv((1, 2), queries=3, keys=4))


def test_dropout_follows_pytorchs_generator():
    q, k, _ = qkv(queries=60, keys=8)
    v = torch.eye(8, dtype=torch.float64).expand(2, 2, 8, 8).clone().requires_grad_()  # so out is the weights
    torch.manual_seed(1)
    first, second = sdpa(q, k, v, dropout_p=0.25), sdpa(q, k, v, dropout_p=0.25)
    torch.manual_seed(1)
    assert torch.equal(sdpa(q, k, v, dropout_p=0.25), first) and not torch.equal(first, second)
    assert 0.2 < (first == 0).double().mean() < 0.3
    expected = ((q @ k.mT / 8**0.5).softmax(-1) * (first != 0) / 0.75) @ v
    assert_same(with_gradients(first, [q, k, v]), with_gradients(expected, [q, k, v]))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_dropout(reentrant):
    found = []
    for call in (sdpa, lambda *x: torch.utils.checkpoint.checkpoint(sdpa, *x, use_reentrant=reentrant)):
        torch.manual_seed(2)
        call(*(inputs := qkv()), None, 0.25).square().sum().backward()
        found.append([x.grad for x in inputs])
    assert_same(*found)


def test_dropping_everything_gives_zeros():
    inputs = qkv()
    assert not any(x.any() for x in with_gradients(sdpa(*inputs, dropout_p=1.0), inputs))


def test_autocast_with_an_f32_mask():
    inputs = [*qkv(dtype=torch.float32), *draw((5, 7), dtype=torch.float32)]
    with torch.autocast("cpu", torch.bfloat16):
        out = sdpa(inputs[0], inputs[1].bfloat16(), *inputs[2:])
        assert sdpa(*qkv(), is_causal=True).dtype == torch.float64
    rounded = [x.bfloat16() for x in inputs[:3]]
    wide = [x.detach().double().requires_grad_() for x in (*rounded, inputs[3])]
    plain = with_gradients(written_out(*rounded, bias=inputs[3])[0], inputs)
    assert_accurate(with_gradients(out, inputs), with_gradients(pytorchs(*wide), wide), plain)


def test_jagged_batches():
    starts = [torch.tensor([0, 3, 4, 9]), torch.tensor([0, 5, 7, 8])]
    inputs = draw((9, 2, 8), (8, 2, 8), (8, 2, 8))
    q, k, v = (torch.nested.nested_tensor_from_jagged(x, starts[n > 0]).transpose(1, 2) for n, x in enumerate(inputs))
    parts = [x.transpose(0, 1).tensor_split(starts[n > 0][1:-1], 1) for n, x in enumerate(inputs)]
    expected = torch.cat([pytorchs(*x) for x in zip(*parts, strict=True)], 1).transpose(0, 1)
    assert_same(with_gradients(sdpa(q, k, v).transpose(1, 2).values(), inputs), with_gradients(expected, inputs))


def jagged(*lengths):
    return torch.nested.nested_tensor([torch.zeros(n, 2, 8) for n in lengths], layout=torch.jagged).transpose(1, 2)


Q, K, V = qkv(grad=False)
REFUSED = {
    "key was of type ndarray": lambda: sdpa(Q, K.numpy(), V),
    "query was of type NoneType": lambda: sdpa(None, K, V),
    r"query has shape \(8,\)": lambda: sdpa(Q[0, 0, 0], K, V),
    "set enable_gqa": lambda: sdpa(*qkv((2, 4), (2, 2))),
    r"key has shape \(3, 2, 7, 8\)": lambda: sdpa(*qkv((2, 2), (3, 2))),
    "heads": lambda: sdpa(*qkv((2, 4), (2, 3)), enable_gqa=True),
    "attn_mask has type torch.int64": lambda: sdpa(Q, K, V, torch.ones(5, 7).long()),
    "attn_mask has type list": lambda: sdpa(Q, K, V, [True]),
    r"attn_mask has shape \(3, 5, 7\)": lambda: sdpa(Q[0], K[0], V[0], torch.ones(3, 5, 7)),
    r"attn_mask has shape \(5, 6\)": lambda: sdpa(Q, K, V, torch.ones(5, 6)),
    "attn_mask was built for the lengths": lambda: sdpa(Q, K, V, causal_lower_right(7, 7)),
    "dropout_p was 1.5": lambda: sdpa(Q, K, V, dropout_p=1.5),
    "dropout_p was nan": lambda: sdpa(Q, K, V, dropout_p=float("nan")),
    "dropout_p was tensor": lambda: sdpa(Q, K, V, dropout_p=torch.zeros(2)),
    "dropout_p was None": lambda: sdpa(Q, K, V, dropout_p=None),
    "causal was 'yes'": lambda: sdpa(Q, K, V, is_causal="yes"),
    "scale was inf": lambda: sdpa(Q, K, V, scale=float("inf")),
    "f32": lambda: sdpa(Q, K.float(), V),
    "nested, so query must be": lambda: sdpa(*[torch.nested.as_nested_tensor(list(Q), layout=torch.jagged)] * 3),
    "an input is nested": lambda: sdpa(Q, jagged(3, 4), jagged(3, 4)),
    "nested with different lengths": lambda: sdpa(jagged(3, 4), jagged(3, 4), jagged(4, 3)),
    "attn_mask is a nested tensor": lambda: sdpa(Q, K, V, jagged(3, 4)),
    "query is a nested tensor": lambda: flex_attention(*[jagged(3, 4)] * 3),
    "k is a nested tensor": lambda: attention(Q, jagged(3, 4), V),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message):
    with pytest.raises(attncc.Error, match=message):
        REFUSED[message]()
