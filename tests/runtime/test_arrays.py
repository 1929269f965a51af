"""Describing arrays of any library, and deciding whether they overlap."""

import gc
import itertools
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from runtime_cases import Foreign, misaligned

import attncc
from attncc.core import dtypes
from attncc.runtime.arrays import Array, default_target, describe
from attncc.runtime.overlap import overlap, overlaps_itself

BASE = np.arange(120, dtype=np.float32).reshape(4, 5, 6)
VIEWS = [
    BASE,
    BASE[::-1, 1:, ::-2].T,
    np.broadcast_to(BASE[:, :1], (4, 3, 6)),
    misaligned(BASE),
    BASE.astype(ml_dtypes.bfloat16)[1:],
    BASE > 7,
    BASE[1, 2, 3, ...],
]


@pytest.mark.parametrize("x", VIEWS)
def test_a_numpy_array_is_described_in_place(x):
    array = describe("x", x)
    assert (array.address, array.shape, array.strides) == (x.ctypes.data, x.shape, x.strides)
    assert (array.device, array.writeable, array.owner is x) == ("cpu", x.flags.writeable, True)
    assert np.array_equal(array.view(), x) and array.view().dtype == x.dtype
    low, high = np.lib.array_utils.byte_bounds(x)
    start = array.address - array.offset
    assert start % 16 == array.buffer_bytes % 16 == 0
    assert 0 <= low - start < 16 and 0 <= start + array.buffer_bytes - high < 16
    assert describe("x", array) is array and default_target(x) == "cpu"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.int64, torch.bool])
def test_torch_and_dlpack_agree(dtype):
    x = torch.from_numpy(BASE).to(dtype)[1:, ::2].transpose(0, 2)
    fast, general = describe("x", x), describe("x", Foreign(x))
    for field in ("address", "shape", "strides", "dtype", "device", "writeable"):
        assert getattr(fast, field) == getattr(general, field)
    assert np.array_equal(general.view().astype(np.float32), x.float().numpy())


def test_dlpack_before_version_one_and_read_only():
    class Old(Foreign):
        def __dlpack__(self, stream=None):
            return self.array.__dlpack__()

    assert np.array_equal(describe("x", Old(BASE[::-1])).view(), BASE[::-1])
    assert not describe("x", Foreign(np.broadcast_to(BASE, (2, 4, 5, 6)))).writeable


def test_a_capsule_holds_the_memory_and_then_gives_it_back():
    x = Foreign(np.ones(5, np.float32))
    alive, array = weakref.ref(x.array), describe("x", x)
    x.array = None
    assert alive() is not None
    del array
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    ("x", "message"),
    [
        ([1.0], "x was of type list"),
        (np.ma.masked_array(BASE, BASE > 7), "masked array"),
        (BASE.astype(np.complex64), "the type of x was complex64"),
        (Foreign(BASE.astype(np.int16)), "type code 0 with 16 bits"),
        (Foreign(BASE.astype(ml_dtypes.bfloat16)), "could not be read through DLPack"),
        (torch.empty(3, device="meta"), "on the device meta"),
        (torch.eye(3).to_sparse(), "no memory of its own"),
        (torch.ones(3, dtype=torch.complex64).conj().imag, "resolve_neg"),
    ],
)
def test_refusals(x, message):
    with pytest.raises(attncc.Error, match=message):
        describe("x", x)


AXES = st.lists(st.tuples(st.integers(0, 4), st.integers(-14, 14)), max_size=3)


def layout(axes, start=0):
    """The array, and the address of each of its bytes."""
    shape, strides = tuple(size for size, _ in axes), tuple(stride for _, stride in axes)
    places = [int(np.dot(index, strides)) + start for index in itertools.product(*map(range, shape))]
    return Array(4096 + start, shape, strides, "f16", "cuda:0", None, True), [n + k for n in places for k in (0, 1)]


@settings(max_examples=400, derandomize=True, deadline=None)
@given(AXES, AXES, st.integers(-20, 20))
def test_overlap_is_exact(first, second, distance):
    (a, bytes_of_a), (b, bytes_of_b) = layout(first), layout(second, distance)
    assert overlaps_itself(a) == (len(set(bytes_of_a)) < len(bytes_of_a))
    assert overlap(a, b) == (not set(bytes_of_a).isdisjoint(bytes_of_b))


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("f16", ["np.float16", "numpy.half", "FP16", np.dtype(">f2"), torch.half]),
        ("bf16", ["jnp.bfloat16", "ml_dtypes.bfloat16", type("bfloat16", (), {"dtype": np.dtype(ml_dtypes.bfloat16)})]),
        ("f32", ["single", " Float32 ", np.single, torch.float]),
        ("f8e4m3", ["E4M3", "fp8e4m3", "fp8_e4m3fn", "f8_e4m3", "f8E4M3FN", torch.float8_e4m3fn]),
        ("f8e5m2", ["e5m2", "fp8e5m2", "f8_e5m2", "float8_e5m2"]),
    ],
)
def test_types_in_their_usual_spellings(name, spellings):
    assert {dtypes.canonical(x) for x in spellings} == {name}


@pytest.mark.parametrize("spelling", ["fp8", "float8", "float", "int"])
def test_an_ambiguous_type_is_refused(spelling):
    with pytest.raises(attncc.Error, match="may mean"):
        dtypes.canonical(spelling)


def test_numpy_has_a_type_that_differs_from_its_namesake():
    """ml_dtypes' float8_e4m3 has infinities, and so other values than float8_e4m3fn."""
    with pytest.raises(attncc.Error, match="float8_e4m3"):
        describe("x", BASE.astype(ml_dtypes.float8_e4m3))
