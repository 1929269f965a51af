"""What mods mean under `attncc.torch`, eagerly and through Dynamo. The reference stands in for the kernels."""

import math
import pickle
import re

import numpy as np
import pytest

import attncc
from attncc.frontend.numbers import MAX_VALUES
from attncc.frontend.tracer import trace

torch = pytest.importorskip("torch")

from test_tracer import TORCH_EXPRESSIONS  # noqa: E402
from torch._dynamo.testing import CompileCounterWithBackend  # noqa: E402
from torch.nn.attention import flex_attention as flex  # noqa: E402
from torch_cases import assert_same, causal, draw, on_grid, shifted, well_known, written_out  # noqa: E402

from attncc.torch import attention, create_block_mask, flex_attention, launching  # noqa: E402


@pytest.fixture(autouse=True)
def reference_for_kernels(monkeypatch):
    def results(q, k, v, options, *_):
        graph, given = attncc.Graph(io_dtype="f64"), {"q": q, "k": k, "v": v}
        node = graph.sdpa(*(graph.tensor(name, tuple(x.shape)) for name, x in given.items()), **options)
        graph.output(node.o, "out"), graph.output(node.lse, "lse")
        found = attncc.reference(graph, **{name: x.detach().contiguous() for name, x in given.items()})
        return {name: torch.as_tensor(found[name]) for name in ("out", "lse")[: 1 + bool(options.get("return_lse"))]}

    monkeypatch.setattr(launching, "results", results)
    torch._dynamo.reset()


def run_as(way, function):
    return function if way == "eager" else torch.compile(function, fullgraph=True, backend="aot_eager")


both_ways = pytest.mark.parametrize("way", ["eager", "compiled"])
Q, K, V = draw((2, 4, 24, 8), (2, 4, 24, 8), (2, 4, 24, 8), grad=False)


def values_of(way, mods):
    """With one key whose score is 0, a row's lse is what the mod returns."""
    zeros = torch.zeros(1, 1, 16, 1, dtype=torch.float64)

    def call():
        return [attention(zeros, zeros[:, :, :1], zeros[:, :, :1], score_mod=mod, return_lse=True)[1] for mod in mods]

    return run_as(way, call)()


# `c` and `n3` are Python numbers that the source does not spell, and `t`, `u` and `one` are tensors.
OPERATORS = [
    f"({a} {operator} {b})"
    for operator in ("+", "-", "*", "/", "//", "%", "<", "<=", ">", ">=", "==", "!=")
    for a, b in (("m", "n3"), ("c", "y"), ("7", "p"), ("one", "y"), ("m", "one"), ("(m > 0)", "p"))
    if (a, operator) != ("(m > 0)", "-")  # which PyTorch refuses
] + [
    "x ** 2", "x ** n3", "2 ** p", "n3 ** p", "p ** n3", "abs(x) ** c", "c ** x", "one ** x", "-m", "abs(m)",
    "~(m > 0)", "(m > 0) & (x > 0)", "True & (m > 0)", "(m > 0) | False", "(m > 0) ^ (x > 0)", "n3 & m", "n3 ^ m",
    "m >> n3", "n3 << p", "(m > 0) == 1", "(m > 0) > 0", "m // -n3", "m % -n3",
    "torch.div(m, n3, rounding_mode='floor')", "x.clamp(max=c)", "torch.where(m > 0, c, -c)", "torch.full_like(x, c)",
    "torch.where(x > 0, x.log(), -math.inf)", "t[b, h, p]", "t[b][0][p]", "t[1][h][-p]", "t[-1, n3 - 3, p]",
    "t[b, h, u[p]]", "t[b, h, p] * t[1, h, u[i % 6]]", "t[..., p][1, h]", "torch.dot(t[b, h], t[1, p % 2])",
    "(t[b, p % 2] * t[1, 1]).sum()", "t[:, h, p].sum(dim=-1)", "u[p].bool()", "m.to(x.dtype) / n3",
    "m.to(x.device).long()", "b.new_ones((), dtype=torch.bool) & (m > 0)", "x.clone().mul_(y).add_(c)",
]  # fmt: skip
TABLES = {
    "x": torch.linspace(-2.5, 3, 16).double(), "y": torch.linspace(4, 0.25, 16).double(), "m": torch.arange(-7, 9),
    "n": torch.arange(16) % 7 - 3, "p": torch.arange(16, dtype=torch.int32) % 5 + 1,
}  # fmt: skip
NAMES = {
    "torch": torch,
    "math": math,
    "c": 1.5,
    "n3": 3,
    "one": torch.tensor(2),
    "u": torch.tensor([5, 3, 1, 0, 2, -1]),
}
NAMES |= {"t": draw((2, 2, 6), grad=False)[0], **{f"all_{name}": x for name, x in TABLES.items()}}


def mod_of(expression):
    reads = ", ".join(f"all_{name}[i]" for name in TABLES)
    return eval(f"lambda s, b, h, i, j: (lambda {', '.join(TABLES)}: {expression})({reads})", NAMES)


def check_expressions(way, expressions):
    mods = [mod_of(x) for x in expressions]
    for expression, mod, found in zip(expressions, mods, values_of(way, mods), strict=True):
        expected = on_grid(mod, (1, 1, 16, 1), "cpu", torch.zeros(1, 1, 16, 1))[..., 0]
        # PyTorch divides integers in f32.
        np.testing.assert_allclose(found.detach(), expected.detach().double(), rtol=2e-7, err_msg=expression)


@pytest.mark.parametrize("expression", OPERATORS)
def test_operators_and_indices_agree_with_pytorch(expression):
    check_expressions("eager", [expression])


@pytest.mark.parametrize("expression", OPERATORS + [x for x in TORCH_EXPRESSIONS if "Parameter" not in x])
@pytest.mark.sampled(12)
def test_they_agree_through_dynamo(expression):
    check_expressions("compiled", [expression])


@both_ways
def test_augmented_assignment_and_mods_that_compute_nothing(way):
    def mod(s, b, h, i, j):
        keep, s = i > 2, s + 7
        keep &= i < 9
        keep |= i == 0
        i //= 2
        s -= i
        s *= keep
        s /= 2
        return s

    found = values_of(way, [mod, lambda s, b, h, i, j: s, lambda s, b, h, i, j: 2.0])
    assert found[0].flatten().tolist() == [3.5, 0, 0, 3, 2.5, 2.5, 2, 2, 1.5] + [0] * 7
    assert (found[1] == 0).all() and (found[2] == 2).all()


@both_ways
def test_augmented_assignment_changes_every_name_of_a_value(way):
    def double(x):
        x *= 2

    def mod(s, b, h, i, j):
        first = second = s + i
        first += 1
        double(first)
        return second

    assert values_of(way, [mod])[0].flatten().tolist() == list(range(2, 34, 2))


@pytest.mark.parametrize("make", [create_block_mask, attncc.block_mask])
def test_a_block_mask_that_changes_its_arguments_leaves_those_of_the_mask_mod(make):
    def ahead(b, h, i, j):
        i += 3
        return j <= i

    found = attention(Q, K, V, block_mask=make(ahead, None, None, 24, 24), mask_mod=lambda b, h, i, j: j >= i)
    torch.testing.assert_close(found, attention(Q, K, V, window=(0, 3)))


@both_ways
@pytest.mark.parametrize("name", well_known(24))
def test_well_known_mods(way, name):
    score_mod, mask_mod, _ = well_known(24)[name]

    def call(q, k, v):
        mask = None if mask_mod is None else create_block_mask(mask_mod, 2, None, 24, 24)
        return flex_attention(q, k, v, score_mod, mask, return_lse=True)

    with torch.no_grad():
        assert_same(run_as(way, call)(Q, K, V), written_out(Q, K, V, score_mod, mask_mod))


def structure_of(mask_mod):
    return trace("mask_mod", mask_mod, "f32", Q, fold=False).structure


def test_only_literals_are_part_of_a_kernel():
    def window(size, step, gain):
        return lambda b, h, i, j: (i - j + 1 < size) & (j >= 0) & ((i // step) * gain > -0.5)

    assert len({structure_of(window(*x)) for x in [(0, 1, 0.5), (1, 2, -0.5), (-3, 64, 0.0), (4096, 3, 1e9)]}) == 1
    assert structure_of(lambda b, h, i, j: i - j < 3) != structure_of(lambda b, h, i, j: i - j < 4)
    assert not trace("mask_mod", lambda b, h, i, j: torch.clamp(i - j, -1, 2 * 3) < 4.5, "f32", Q, fold=False).reads


@pytest.mark.parametrize("offset", [0, 5, -5, 2**28, 2**28 + 1, -(2**40), 2**62])
def test_a_number_of_any_size_keeps_its_value(offset):
    (found,) = values_of("eager", [lambda s, b, h, i, j: (i + offset) % 11])
    assert found.flatten().tolist() == [(i + offset) % 11 for i in range(16)]


def test_an_integer_to_a_closures_power_can_be_an_index():
    table, power = torch.arange(300.0), 2
    assert values_of("eager", [lambda s, b, h, i, j: table[i**power]])[0].flatten().tolist() == [
        n**2 for n in range(16)
    ]


def test_a_long_loop_passes_only_some_of_its_numbers():
    def mod(s, b, h, i, j):
        return sum((i > n) for n in range(100))

    assert len(trace("score_mod", mod, "f32", Q, fold=False).reads) == MAX_VALUES
    assert values_of("eager", [mod])[0].flatten().tolist() == list(range(16))


@both_ways
@pytest.mark.parametrize("block_size", [128, 5, (4, 8)])
def test_pytorchs_block_mask(way, block_size):
    mask_mod = well_known(24)["prefix LM"][1]
    mask = flex.create_block_mask(mask_mod, 2, None, 24, 24, "cpu", block_size)
    assert_same(run_as(way, flex_attention)(Q, K, V, block_mask=mask), written_out(Q, K, V, None, mask_mod)[0])


def test_tiles_alone_may_carry_the_mask_and_may_change():
    counts, indices = torch.tensor([1, 0, 2], dtype=torch.int32), torch.tensor([[2, 0, 1], [0, 1, 2], [1, 0, 2]]).int()
    mask = flex.BlockMask.from_kv_blocks(counts[None, None], indices[None, None], BLOCK_SIZE=8)
    for tiles in ([[0, 0, 1], [0, 0, 0], [1, 1, 0]], [[1, 0, 1], [1, 0, 0], [1, 1, 1]]):
        keep = torch.tensor(tiles).bool().repeat_interleave(8, 0).repeat_interleave(8, 1)
        assert_same(flex_attention(Q, K, V, block_mask=mask), written_out(Q, K, V, keep=keep)[0])
        counts += 1


def test_the_mod_applies_to_partial_tiles_only():
    one, first = torch.ones(1, 1, 2, dtype=torch.int32), torch.tensor([[[[0, 1], [1, 0]]]], dtype=torch.int32)
    mask = flex.BlockMask.from_kv_blocks(one, first, one, 1 - first, BLOCK_SIZE=12, mask_mod=causal)
    i, j = torch.arange(24)[:, None], torch.arange(24)
    assert_same(flex_attention(Q, K, V, block_mask=mask), written_out(Q, K, V, keep=(i >= j) | (i < 12) & (j >= 12))[0])


@pytest.mark.parametrize("create", [flex.create_block_mask, create_block_mask])
def test_a_slice_decodes_one_query(create):
    mask, offset = create(causal, None, None, 24, 24, "cpu", 8), torch.tensor([13])
    step = mask[:, :, offset // 8]
    with pytest.raises(attncc.ArgumentError, match="block_mask is a slice"):
        flex_attention(Q, K, V, block_mask=step)
    step.mask_mod, step.seq_lengths = shifted(causal, offset[0]), (1, 24)
    assert_same(
        flex_attention(Q[:, :, 13:14], K, V, block_mask=step), written_out(Q, K, V, None, causal)[0][:, :, 13:14]
    )


def test_our_block_mask_is_one_of_pytorchs():
    ours, theirs = (f(causal, 2, None, 20, 24, "cpu", (4, 8)) for f in (create_block_mask, flex.create_block_mask))
    assert isinstance(ours, flex.BlockMask) and "_listed" not in vars(ours.to("cpu"))
    assert (ours.shape, ours.BLOCK_SIZE, ours.sparsity(), str(ours)) == (
        theirs.shape, theirs.BLOCK_SIZE, theirs.sparsity(), str(theirs),
    )  # fmt: skip
    assert torch.equal(ours._adjust(9, 9).to_dense(), theirs._adjust(9, 9).to_dense())


@both_ways
def test_a_block_mask_and_a_mask_mod_both_apply(way):
    def near(b, h, i, j):
        return i - j < 3 + h

    expected = written_out(Q, K, V, None, flex.and_masks(causal, near))[0]
    for mask in (attncc.block_mask(causal, 1, None, 24, 24), flex.create_block_mask(causal, 2, 4, 24, 24, "cpu")):
        assert_same(run_as(way, attention)(Q, K, V, block_mask=mask, mask_mod=near), expected)


def test_a_changed_capture_is_read_under_the_same_mask():
    offset = torch.tensor(0)
    mask = create_block_mask(shifted(causal, offset), None, None, 24, 24, BLOCK_SIZE=4)
    for _ in range(2):
        assert_same(flex_attention(Q, K, V, block_mask=mask), written_out(Q, K, V, None, mask.mask_mod)[0])
        offset += 9


def ours(mod):
    return attncc.block_mask(mod, None, None, 24, 24)


def ours_for_pytorch(mod):
    return create_block_mask(mod, None, None, 24, 24, "cpu", 8)


@pytest.mark.parametrize("sizes", [(None, None), (1, 1)], ids=str)
def test_a_mask_for_any_batch_and_heads_gives_its_mod_the_real_ones(sizes):
    def mod(b, h, i, j):
        return j <= i + 3 * h - b

    found = attention(Q, K, V, block_mask=attncc.block_mask(mod, *sizes, 24, 24))
    assert_same(found, written_out(Q, K, V, None, mod)[0])


class Window:
    size = 0

    def __call__(self, b, h, i, j):
        return i - j < self.size


WIDTH = 0


def mods_in_a_loop(name):
    """The same function twice. In between, something that it refers to changes."""
    global WIDTH
    window, settings = Window(), {}
    mods = {
        "w": lambda b, h, i, j: i - j < w,
        "WIDTH": lambda b, h, i, j: i - j < WIDTH,
        "window.size": lambda b, h, i, j: i - j < window.size,
        "self.size": window,
        "settings['w']": lambda b, h, i, j: i - j < settings["w"],
        "document": lambda b, h, i, j: document.long()[i] == document[j],
        "its code": lambda b, h, i, j: inner(b, h, i, j),
        "mask_mods[1], w": flex.and_masks(causal, lambda b, h, i, j: i - j < w),
    }
    for w in (3, 9):
        WIDTH = window.size = settings["w"] = w
        document, inner = torch.arange(24) // w, causal if w == 3 else flex.noop_mask
        yield mods[name]


CHANGES = ["w", "WIDTH", "window.size", "self.size", "settings['w']", "document", "its code", "mask_mods[1], w"]


@pytest.mark.parametrize("create", [ours, ours_for_pytorch])
@pytest.mark.parametrize("name", CHANGES)
def test_a_mask_whose_mod_has_changed_is_refused(create, name):
    (first, _), (last, mod) = [(create(mod), mod) for mod in mods_in_a_loop(name)]
    assert_same(attention(Q, K, V, block_mask=last), written_out(Q, K, V, None, mod)[0])
    for function in (attention, attncc.attention) if create is ours else (attention,):
        with pytest.raises(attncc.Error, match=f"changed since the mask was made: .*{re.escape(name)} "):
            function(Q, K, V, block_mask=first)


@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.sampled(2)
def test_compiled_code_refuses_a_changed_mask_too(name):
    (first, _), (last, mod) = [(ours_for_pytorch(mod), mod) for mod in mods_in_a_loop(name)]
    assert_same(run_as("compiled", flex_attention)(Q, K, V, block_mask=last), written_out(Q, K, V, None, mod)[0])
    with pytest.raises(attncc.Error, match="changed since the mask was made"):
        torch.compile(flex_attention, backend="aot_eager")(Q, K, V, block_mask=first)


def test_masks_of_one_mod_share_a_compiled_graph():
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(flex_attention, fullgraph=True, backend=counter)
    for n in range(3):
        mod = shifted(causal, torch.tensor(n))
        create = run_as("compiled", create_block_mask) if n == 2 else create_block_mask
        assert_same(compiled(Q, K, V, block_mask=create(mod, 1, 1, 24, 24)), written_out(Q, K, V, None, mod)[0])
        assert counter.frame_count == 1 + (n == 2)


def test_a_mods_tensor_may_be_copied_or_cast_and_its_mask_pickled():
    document = torch.arange(24) // 5
    mask = ours_for_pytorch(lambda b, h, i, j: document[i] == document[j])
    expected = flex_attention(Q, K, V, block_mask=mask)
    for document in (document.clone(), document.int()):  # noqa: B007, B020
        assert_same(flex_attention(Q, K, V, block_mask=mask), expected)
    copy = pickle.loads(pickle.dumps(ours_for_pytorch(causal)))
    assert_same(flex_attention(Q, K, V, block_mask=copy), written_out(Q, K, V, None, causal)[0])


@both_ways
@pytest.mark.parametrize("edit", ["in place", "through NumPy", "replaced"])
def test_edits_to_a_masks_lists_mean_what_they_do_in_pytorch(way, edit):
    mask, places = ours_for_pytorch(causal), torch.arange(24)
    if edit == "replaced":
        mask.full_kv_num_blocks = torch.zeros_like(mask.full_kv_num_blocks)
    else:
        (mask.full_kv_num_blocks if edit == "in place" else mask.full_kv_num_blocks.numpy())[:] = 0
    expected = written_out(Q, K, V, None, causal, keep=places[:, None] // 8 == places // 8)[0]
    assert_same(run_as(way, flex_attention)(Q, K, V, block_mask=mask), expected)
    assert_same(flex_attention(Q, K, V, block_mask=mask.to("cpu")), expected)


@both_ways
def test_lists_that_were_only_read_follow_the_mods_tensors(way):
    offset = torch.tensor(0)
    mask = ours_for_pytorch(shifted(causal, offset))
    before = mask.sparsity()
    offset += 24
    assert_same(run_as(way, flex_attention)(Q, K, V, block_mask=mask), written_out(Q, K, V)[0])
    assert mask.sparsity() == 0 < before


def test_a_traced_mod_can_be_called_inside_another():
    gain, table = [2.0], torch.arange(20.0)
    frozen = trace("score_mod", lambda s, b, h, i, j: table[i] * gain[0], "f64", Q, fold=False)
    gain[0] = 3.0
    assert values_of("eager", [lambda s, b, h, i, j: frozen(s, b, h, i + 2, j)])[0].flatten().tolist() == [
        2 * (i + 2) for i in range(16)
    ]


def test_a_mod_that_dynamo_cannot_follow_runs_eagerly():
    gains, expected = attncc.capture(np.ones(4)), written_out(Q, K, V, lambda s, b, h, i, j: s.tanh())[0]
    for mod in (lambda s, b, h, i, j: np.tanh(s), lambda s, b, h, i, j: s.tanh() * gains[h]):
        assert_same(torch.compile(flex_attention, backend="aot_eager")(Q, K, V, mod), expected)
