"""An index out of range is an error on the CPU and NaN on a GPU, and keys outside every window reach no result."""

from contextlib import nullcontext

import numpy as np
import pytest
from backward_cases import backward_of
from bounds_cases import (
    BAD_READS,
    BAD_SEQUENCES,
    GOOD_READS,
    WINDOWS,
    assert_bad_options_fail,
    assert_nan_in,
    assert_sequences_fail,
    floats,
    spoiled,
    stored,
    windowed,
    with_mod,
)
from option_cases import Source, plain_case, score_mod
from vulkan_cases import TARGETS

import attncc
from attncc import interpreter
from attncc.interpreter import interpret
from attncc.runtime import runner
from attncc.runtime.signature import Signature
from attncc.simulator import simulate

HOPPER, AMPERE = "cuda:sm_90a", "cuda:sm_80"
GPUS = [HOPPER, AMPERE, "rocm:gfx942", "rocm:gfx1100", "intel-xe", "16x16x16"]
STORAGES = ["plain", "padded", "packed", "gaps", 32, 3]


def interpreted(case, target=HOPPER):
    return interpret(case.graph(), target, case.arrays)


def simulated(case, target):
    return simulate(case.graph(), TARGETS.get(target, target), case.arrays)


def test_a_mask_over_too_few_documents_is_refused(tmp_path):
    q, k, v = floats(3, 1, 2, 16, 16)
    message = "mask_mod indexes axis 0 of .* out of range; that axis has the size 8"

    def within(document):
        return lambda b, h, i, j: document[i] == document[j]

    for _ in range(2):  # the second call is planned already
        with pytest.raises(attncc.ArgumentError, match=message):
            attncc.attention(q, k, v, mask_mod=within(attncc.capture(np.arange(8) // 4)))
    g = attncc.Graph(io_dtype="f32")
    mod = within(g.tensor("document", ("tokens",), dtype="i64"))
    g.output(g.sdpa(*(g.tensor(name, q.shape, strides=(512, 256, 16, 1)) for name in "qkv"), mask_mod=mod).o, "o")
    attncc.compile(g, "cpu").save(tmp_path / "documents.attn")
    kernel, given = attncc.load(tmp_path / "documents.attn"), {"q": q, "k": k, "v": v}
    with pytest.raises(attncc.ArgumentError, match=message):
        kernel(**given, document=np.arange(8) // 4)
    given["document"] = np.arange(16) // 4
    np.testing.assert_allclose(kernel(**given)["o"], attncc.reference(g, **given)["o"], atol=1e-5)


@pytest.mark.parametrize("name", BAD_READS)
@pytest.mark.sampled(4)
def test_a_bad_read_raises_on_the_cpu_and_gives_nan_rows_on_a_gpu(name):
    case, rows = BAD_READS[name]()
    with pytest.raises(attncc.ArgumentError, match="_mod indexes axis") as expected:
        attncc.reference(case.graph(), **case.arrays)
    with pytest.raises(attncc.ArgumentError) as found:
        interpreted(case, "cpu")
    assert str(found.value) == str(expected.value)
    assert_nan_in(rows, interpreted(case))


@pytest.mark.parametrize("name", BAD_READS)
@pytest.mark.parametrize("target", ["cpu", *GPUS])
@pytest.mark.sampled(1)
def test_bad_reads_in_finished_kernels(name, target):
    case, rows = BAD_READS[name]()
    if target == "cpu":
        with pytest.raises(attncc.ArgumentError, match="_mod indexes axis"):
            case.attention()
    else:
        assert_nan_in(rows, simulated(case, target))


@pytest.mark.parametrize("name", GOOD_READS)
@pytest.mark.sampled(3)
def test_a_read_that_reaches_no_result_does_not_count(name):
    case = GOOD_READS[name]()
    for target in ("cpu", HOPPER):
        case.assert_right(interpreted(case, target))


def test_a_backward_checks_its_own_reads():
    case = backward_of(with_mod(score_mod("s + capture0[b, i]"), {"capture0": floats(2, 70)}))
    case.arrays["capture0"] = case.arrays["capture0"][:1]
    for run in (lambda: interpreted(case, "cpu"), lambda: attncc.reference(case.graph(), **case.arrays)):
        with pytest.raises(attncc.ArgumentError, match="score_mod indexes axis 0 of capture0"):
            run()
    found = interpreted(case)
    assert_nan_in(lambda b, h, i: b == 1, {name: found[name] for name in ("dq", "dk", "dv")})


def test_sizes_that_rule_out_a_fault_leave_one_launch():
    mod = score_mod("s + capture0[h, (i - j) // 4 + 23] + capture0[0, np.clip(table0[j], 0, 9)]")
    case = with_mod(mod, {"capture0": floats(2, 41), "table0": np.arange(90)})
    builder = attncc.compile(case.graph(), HOPPER, lazy=True)._source
    plan = builder.plan(builder.variants[0])
    for columns, launches in ((41, 1), (40, 2)):
        sizes = {"capture0.0": 2, "capture0.1": columns, "table0.0": 90}
        steps = plan.evaluate([sizes.get(x.name, 1) for x in plan.arguments])
        assert sum(steps[launch.blocks] > 0 for launch in plan.launches) == launches


@pytest.mark.parametrize("name", BAD_SEQUENCES)
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.sampled(3)
def test_a_gpu_gives_nan_to_a_sequence_out_of_range(name, backward, monkeypatch):
    monkeypatch.setattr(interpreter, "_unwritten", lambda shape, strides, dtype: np.ones(shape, dtype))
    assert_sequences_fail(name, interpreted, backward)


@pytest.mark.parametrize("name", ["key lengths", "a negative page", "a page past the pool", "keys past the tokens"])
@pytest.mark.parametrize("target", [HOPPER, "rocm:gfx942"])
@pytest.mark.sampled(1)
def test_a_gpu_stays_inside_its_buffers(name, target, monkeypatch):
    monkeypatch.setattr(Signature, "check_indices", lambda *arguments: None)  # as if the arrays were on the device
    assert_sequences_fail(name, lambda case: simulated(case, target))


@pytest.mark.parametrize("option", ["bias", "mask", "dropout_mask"])
@pytest.mark.sampled(1)
def test_a_gpu_gives_nan_where_an_option_ends_before_the_lengths(option):
    case = stored("padded", [3, 3, 3], [40, 90, 70])
    case.add(option, np.ones((2, 70), np.float16 if option == "bias" else bool))
    assert_nan_in(lambda b, h, i: (b == 1) | (i == 2), interpreted(case))


@pytest.mark.parametrize("form", ["forward", "backward", "composite"])
@pytest.mark.sampled(1)
def test_a_gpu_gives_nan_for_an_option_that_the_host_would_refuse(form):
    hiding_nan = score_mod("np.where(s == s, s, 0.0)")
    implementation = "composite" if form == "composite" else "auto"
    assert_bad_options_fail(interpreted, form == "backward", score_mod=hiding_nan, implementation=implementation)


@pytest.mark.parametrize("target", GPUS)
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.sampled(1)
def test_bad_options_in_finished_kernels(target, backward, monkeypatch):
    monkeypatch.setattr(runner, "check_option_tensor", lambda *arguments: None)  # as if the arrays were on the device
    assert_bad_options_fail(lambda case: simulated(case, target), backward)


def test_the_check_of_options_needs_no_f64():
    case = plain_case((1, 2, 5, 32), (1, 2, 20, 32), (1, 2, 20, 32), "f16")
    for name in ("scale", "softcap"):
        case.add(name, np.float32([0.5]))
    case.assert_right(interpreted(case, "vulkan:intel-xe"))


def test_pages_that_have_left_the_window_may_hold_anything():
    case, garbage = windowed("decoding", 32, "f32")
    for _ in range(2):
        case.assert_right(garbage.attention())
        with pytest.raises(attncc.ArgumentError, match=r"page_table_v holds -1 at \[0, 9\]"):
            spoiled(garbage, "page_table_v", (0, 9), -1).attention()


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.sampled(4)
def test_the_reference_ignores_keys_outside_every_window(window, storage, backward):
    case, garbage = windowed(window, storage, backward=backward)
    expected, found = (attncc.reference(x.graph(), **x.arrays) for x in (case, garbage))
    for name, x in found.items():
        assert not np.isnan(x).any()
        np.testing.assert_array_equal(x, expected[name])


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("target", ["cpu", *GPUS])
@pytest.mark.sampled(2)
def test_keys_outside_every_window_may_hold_nan(window, storage, target):
    case, garbage = windowed(window, storage)
    case.assert_right(garbage.attention() if target == "cpu" else simulated(garbage, target))


@pytest.mark.parametrize("window", ["narrow", "chunk", "top left"])
@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("target", ["cpu", HOPPER, AMPERE])
@pytest.mark.sampled(1)
def test_keys_outside_every_window_reach_no_gradient(window, storage, target):
    case, garbage = windowed(window, storage, backward=True)
    case.assert_right(garbage.backward() if target == "cpu" else simulated(garbage, target))


def test_a_tensor_map_follows_windows_that_start_and_end_in_one_box():
    case, garbage = windowed("narrow", "padded")
    case.assert_right(simulate(garbage.graph(), HOPPER, garbage.arrays, processors=1))


def test_a_fault_names_its_own_layer():
    g = attncc.Graph(io_dtype="f32")
    x = g.tensor("x", (1, 1, 8, 16))
    for name in ("first", "second"):
        table = g.tensor(name, (f"{name}.size",))
        x = g.sdpa(x, x, x, score_mod=lambda s, b, h, i, j, table=table: s + table[j]).o
    g.output(x, "o")
    with pytest.raises(attncc.ArgumentError, match="axis 0 of second out of range; that axis has the size 7"):
        attncc.compile(g, "cpu", lazy=True)(x=floats(1, 1, 8, 16), first=floats(8), second=floats(7))


@pytest.mark.parametrize(
    ("body", "counts"),
    [
        ("(j < 8) & (table[j] > 0)", False),
        ("(table[j] > 0) | (j >= table[0] + 7)", True),
        ("(table[j] > 0) | (j >= 8)", False),
        ("(j < table[0] + 7) & (table[j] > 0)", False),
        ("(j < 9) & (table[j] > 0)", True),
        ("(table[j] < 0) & (table[j + 1] < 0)", True),
    ],
)
@pytest.mark.sampled(3)
def test_a_read_behind_a_guard_cannot_reach_the_result(body, counts):
    case = plain_case(*[(1, 1, 16, 8)] * 3, mask_mod=Source("b, h, i, j", body), table=[1] * 8)
    for run in (case.attention, lambda: attncc.reference(case.graph(), **case.arrays)):
        with pytest.raises(attncc.ArgumentError, match="out of range") if counts else nullcontext():
            assert np.isfinite(run()["o"]).all()
