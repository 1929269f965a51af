"""`out=` gets the bits of a new result, on every path that a call can take."""

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided
from runtime_cases import D, Foreign, qkv

import attncc
import attncc.torch
from attncc.frontend import call_cache

OPTIONS = {"causal": True, "scale": 1}  # the kernels of the call cache's tests


@pytest.fixture(autouse=True)
def fresh():
    call_cache.clear_call_cache()


def tensors(**sizes):
    return [torch.tensor(x) for x in qkv(**sizes).values()]


VIEWS = {
    "dense": lambda shape: (shape, lambda x: x),
    "sequence first": lambda shape: ((shape[0], shape[2], shape[1], D), lambda x: x.swapaxes(1, 2)),
    "with gaps": lambda shape: ((*shape[:3], 2 * D), lambda x: x[..., D:]),
    "reversed": lambda shape: (shape, lambda x: x[::-1, :, :, ::-1]),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("wrap", [np.asarray, Foreign], ids=["NumPy", "DLPack"])
def test_any_strides_at_changing_sizes(view, wrap):
    for queries in (5, 5, 6, 7, 7, 1, 0):
        inputs = qkv(queries=queries)
        shape, take = VIEWS[view](inputs["q"].shape)
        storage, expected = np.full(shape, 9, np.float32), np.full(shape, 9, np.float32)
        take(expected)[...] = attncc.attention(**inputs, **OPTIONS)
        out = wrap(take(storage))
        assert attncc.attention(**inputs, **OPTIONS, out=out) is out
        np.testing.assert_allclose(storage, expected, rtol=0, atol=1e-6 * (view == "reversed"))


def test_its_type_is_the_results_and_lse_is_new():
    expected = attncc.attention(*tensors(), **OPTIONS, return_lse=True, out_dtype="bf16")
    for function in (attncc.attention, attncc.torch.attention) * 2:
        out = torch.zeros_like(expected[0])
        with torch.autocast("cpu"):
            found = function(*tensors(), **OPTIONS, return_lse=True, out=out)
        assert found[0] is out and all(map(torch.equal, found, expected))


def test_a_warm_call_takes_no_general_path_and_still_checks_addresses(monkeypatch):
    inputs = qkv()
    both = np.zeros((2, 4, 5, 2, D), np.float32)  # interleaved, so that their bounds overlap and their bytes do not
    both[..., 0, :], expected = inputs["q"], attncc.attention(**inputs, **OPTIONS)
    inputs["q"] = both[..., 0, :]
    attncc.attention(**inputs, **OPTIONS, out=np.empty_like(both)[..., 1, :])
    monkeypatch.setattr("attncc.frontend.attention.CallInputs", None)
    for _ in range(2):
        np.testing.assert_array_equal(attncc.attention(**inputs, **OPTIONS, out=both[..., 1, :]), expected)
        with pytest.raises(attncc.ArgumentError, match="out overlaps q"):
            attncc.attention(**inputs, **OPTIONS, out=both.reshape(2, 4, 5, -1)[..., 4 : 4 + D])
    np.testing.assert_array_equal(inputs["q"], qkv()["q"])


def read_only(x):
    x.flags.writeable = False
    return x


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x[:, :, :4], r"out has shape \(2, 4, 4, 8\); it must be \(2, 4, 5, 8\)"),
        (lambda x: x.astype(np.int32), "out has type i32; it must be one of"),
        (lambda x: x.astype(x.dtype.newbyteorder()), "byte order"),
        (read_only, "out is read-only"),
        (lambda x: Foreign(read_only(x)), "out is read-only"),
        (lambda x: as_strided(x, strides=(640, 160, 16, 4)), "overlaps itself"),
        (lambda x: torch.zeros(D).expand(x.shape), "overlaps itself"),
        (lambda x: torch.empty(x.shape, device="meta"), "out is on the device meta"),
        (lambda x: x.tolist(), "out was of type list"),
    ],
)
def test_refusals_after_good_calls(change, message):
    for keys in (6, 7):
        attncc.attention(**qkv(keys=keys), **OPTIONS, out=np.empty_like(qkv()["q"]))
    with pytest.raises(attncc.Error, match=message):
        attncc.attention(**qkv(), **OPTIONS, out=change(np.zeros_like(qkv()["q"])))


def test_out_dtype_must_agree():
    with pytest.raises(attncc.ArgumentTypeError, match="it must be f16, as out_dtype says"):
        attncc.attention(**qkv(), out_dtype="f16", out=np.empty_like(qkv()["q"]))


@pytest.mark.parametrize("function", [attncc.attention, attncc.torch.attention])
def test_autograd_is_as_for_pytorchs_out(function):
    for tracked in (0, 3):
        *inputs, out = given = [*tensors(), torch.zeros(2, 4, 5, D)]
        given[tracked].requires_grad_()
        with pytest.raises(RuntimeError, match="out= has no derivative"):
            function(*inputs, **OPTIONS, out=out)
        with torch.no_grad():
            assert torch.equal(function(*inputs, **OPTIONS, out=out), function(*inputs, **OPTIONS))
    out = torch.ones(2, 4, 5, D)
    loss = (torch.ones(1, requires_grad=True) * out).sum()
    function(*tensors(), **OPTIONS, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with pytest.raises(attncc.ArgumentError, match=r"torch\.func"):
        torch.vmap(lambda q: function(q, *tensors()[1:], out=out))(tensors()[0][None])


@pytest.mark.parametrize("function", [attncc.attention, attncc.torch.attention])
def test_under_torch_compile(function):
    def step(q, k, v, buffer):
        function(q, k, v, **OPTIONS, out=buffer[1].transpose(1, 2))  # its result is not used
        return function(2 * q, k, v, **OPTIONS, out=buffer[0].transpose(1, 2)) + 1

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    for queries in (5, 6):
        found, expected = torch.zeros(2, 2, queries, 4, D), torch.zeros(2, 2, queries, 4, D)
        inputs = tensors(queries=queries)
        assert torch.equal(compiled(*inputs, found), step(*inputs, expected))
        assert torch.equal(found, expected) and found[1].any()
