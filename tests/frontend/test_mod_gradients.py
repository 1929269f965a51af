"""A score_mod's gradients are those of eager autograd: at ties, and where the user has set a rule."""

import numpy as np
import pytest
import torch
from torch.autograd import Function
from torch_cases import assert_same, with_gradients

import attncc
from attncc.interpreter import interpret
from attncc.torch import flex_attention


class Round(Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class Reverse(Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient.neg() * ctx.strength, None


class Rectify(Function):
    @staticmethod
    def forward(x, gain):
        return x.clamp(min=0) * gain, x > 0

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.mark_non_differentiable(output[1])

    @staticmethod
    def backward(ctx, gradient, _):
        (x, gain), by_x = ctx.saved_tensors, gradient.clone()
        by_x[x < -1] = 0
        return by_x * gain, gradient * x


class Clipped(Round):
    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-1, 1)


bound_early = Round.apply


def with_a_frozen_part(s, t):
    with torch.no_grad():
        error = s.round() - s + t
    return s + error * t


def changed_in_place(s, t):
    s = s * t
    with torch.no_grad():
        s.clamp_(-1, 1)
        s += t
    return s


RULES = {
    "straight through": lambda s, t: Round.apply(s) * t,
    "bound before the call": lambda s, t: bound_early(s * t),
    "a forward that computes nothing": lambda s, t: Reverse.apply(s, 0.5) + t,
    "two inputs and two outputs": lambda s, t: Rectify.apply(s, t)[0],
    "detach": lambda s, t: s + (s.round() - s).detach() * t.detach() + s.data * t,
    "no_grad": with_a_frozen_part,
    "in place under no_grad": changed_in_place,
}
TIES = {
    "relu": lambda s, t: s.relu() + torch.nn.functional.relu(t),
    "clamp": lambda s, t: s.clamp(-1, 1) + t.clamp(min=0) + s.clamp_max(0),
    "clamp by a tensor": lambda s, t: s.clamp(min=t) + 2 * s.clamp(max=t),
    "maximum": lambda s, t: torch.maximum(s, t) + 3 * torch.minimum(s, t),
    "fmax": lambda s, t: torch.fmax(s, t) + 3 * torch.fmin(t, s),
    "abs and sign": lambda s, t: s.abs() + s.sign() + t.sign(),
    "remainder": lambda s, t: s % (t + 4) + torch.fmod(s, 1.5),
    "logaddexp": lambda s, t: torch.logaddexp(s, t) + torch.nn.functional.softplus(s),
    "power": lambda s, t: s.abs() ** (t.abs() + 1) + s**2,
}


@pytest.mark.parametrize("run", [lambda g, x: attncc.reference(g, **x), lambda g, x: interpret(g, "cpu", x)])
@pytest.mark.parametrize("name", RULES | TIES)
def test_derivatives(name, run):
    """With one key, the gradient of the lse is the mod's own."""
    function, grid = (RULES | TIES)[name], torch.tensor([-2.25, -1, 0, 1, 1.75])
    s, t = (x.flatten().requires_grad_() for x in torch.meshgrid(grid, grid, indexing="ij"))
    expected = torch.autograd.grad(function(s, t).sum(), (s, t))
    inputs = {"q": s.detach().view(1, 1, -1, 1).numpy(), "k": np.ones((1, 1, 1, 1), np.float32)}
    inputs |= {"d_o": np.zeros_like(inputs["q"]), "d_lse": np.ones((1, 1, 25), np.float32)}
    g, options = attncc.Graph(), {"scale": 1.0, "score_mod": lambda s, b, h, i, j: function(s, t[i])}
    q, k, d_o, d_lse = (g.tensor(name, x.shape) for name, x in inputs.items())
    forward = g.sdpa(q, k, k, **options)
    with torch.no_grad():  # as inside another function's backward
        backward = g.sdpa_backward(d_o, q, k, k, forward.o, forward.lse, d_lse, **options)
    g.output(backward.dq, "s"), g.output(backward.captures[0], "t")
    found = run(attncc.Graph.from_mlir(g.to_mlir()), inputs | g.captured)
    for name, x in zip("st", expected, strict=True):
        np.testing.assert_allclose(found[name].ravel(), x, rtol=1e-5, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("way", ["eager", "compiled"])
def test_rules_through_flex_attention(way):
    generator = torch.Generator().manual_seed(0)
    q, k, v, table = (torch.randn(1, 2, 8, 8, generator=generator, dtype=torch.float64) for _ in range(4))
    learned = [x.requires_grad_() for x in (k, v, table)]

    def mod(s, b, h, i, j):
        t = table[b, h, i, j]
        return Round.apply(s) + with_a_frozen_part(s, t) + Reverse.apply(s.detach() * t, 0.5)

    def dense(s):
        return Round.apply(s) + with_a_frozen_part(s, table) + Reverse.apply(s.detach() * table, 0.5)

    call = flex_attention if way == "eager" else torch.compile(flex_attention, fullgraph=True, backend="aot_eager")
    expected = dense(q @ k.mT / 8**0.5).softmax(-1) @ v
    assert_same(with_gradients(call(q, k, v, mod), learned), with_gradients(expected, learned))


def test_a_backward_that_is_not_linear_is_refused_only_when_it_is_needed():
    x = torch.ones(1, 1, 4, 8)

    def mod(s, b, h, i, j):
        return Clipped.apply(s)

    g = attncc.Graph()
    g.output(g.sdpa(*(g.tensor(name, x.shape) for name in "qkv"), score_mod=mod).o, "o")
    assert (attncc.reference(g, q=x, k=x, v=x)["o"] == 1).all()
    with pytest.raises(attncc.TraceError, match=r"test_mod_gradients.py.*Clipped.backward, which is not linear"):
        flex_attention(x.requires_grad_(), x, x, mod)
    with pytest.raises(attncc.TraceError, match="not linear"):
        attncc.attention_backward(x, x, x, x, x, x[..., 0], score_mod=mod)


def test_pytorch_is_left_as_it_was():
    g = attncc.Graph()
    x = g.tensor("x", (1, 1, 4, 8))
    with torch.no_grad():
        with pytest.raises(ZeroDivisionError):
            g.sdpa(x, x, x, score_mod=lambda *_: 1 / 0)
        assert not torch.is_grad_enabled()
    assert "apply" not in vars(Function.__base__)
