"""A server's batches, with lengths that the host cannot read."""

from functools import partial

import numpy as np
import pytest
from fuzz.memory import on_device
from serving_cases import BAD_BATCHES, BATCHES, assert_batch_fails, assert_decoding_repeats_prefill, served

from attncc.testing.reference import as_numpy

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")


def run(case, target):
    found = case.attention({name: on_device(x) for name, x in case.arrays.items()}, target=target)
    return {name: as_numpy(name, x) for name, x in found.items()}


@pytest.mark.parametrize("name", BATCHES)
def test_batches(target, name):
    case = BATCHES[name]()
    case.assert_right(found := run(case, target))
    assert found["o"].tobytes() == run(case, target)["o"].tobytes()


@pytest.mark.parametrize("name", BAD_BATCHES)
def test_an_index_out_of_range_gives_nan(target, name):
    assert_batch_fails(name, partial(run, target=target))


@pytest.mark.parametrize("head", [64, 128])
def test_deterministic_decoding_repeats_prefill(target, head):
    assert_decoding_repeats_prefill(partial(run, target=target), head=head)


def test_one_cuda_graph_serves_any_lengths(target):
    case = served(([20] * 6, [3000] * 6))
    case.arrays |= {name: np.nan_to_num(case.arrays[name]) for name in "kv"}
    arrays = {name: on_device(x) for name, x in case.arrays.items()}
    case.attention(arrays, target=target)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = case.attention(arrays, target=target)
    for offsets, keys in (
        ([0, 1, 2, 3, 4, 5, 6], [3000, 1, 17, 0, 900, 64]),
        ([0, 100, 100, 101, 105, 106, 120], [200] * 6),
    ):
        for name, values in (("cu_seq_len_q", offsets), ("seq_len_kv", keys)):
            case.arrays[name] = np.int32(values)
            arrays[name].copy_(torch.tensor(values))
        graph.replay()
        case.assert_right({name: as_numpy(name, x) for name, x in found.items()})
