"""After `warm_up` nothing compiles. A head size that no other test uses keeps their kernels out of it."""

import logging
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

import attncc
from attncc.compiler import parallel
from attncc.compiler.builder import Builder
from attncc.compiler.workers import Worker
from attncc.frontend import attention as frontend
from attncc.frontend.call_cache import clear_call_cache
from attncc.targets import TARGET_NAMES, find_target

D, LENGTHS = 6, (1, 2, 3, 16, 17, 64, 65, 513)
DOCUMENTS = np.arange(600) // 7


@pytest.fixture(autouse=True)
def log(caplog):
    caplog.set_level(logging.INFO, "attncc")
    yield caplog
    frontend.WARM.clear()
    clear_call_cache()


@pytest.fixture(autouse=True)
def one_class_of_lengths(monkeypatch, request):
    """Without --full, only the variants for the shortest lengths are compiled, and only such calls are drawn."""
    whole = parallel.compile_all

    def shortest(jobs):
        assert set(jobs) == {(builder, variant) for builder, _ in jobs for variant in builder.variants}
        return whole([(builder, x) for builder, x in jobs if all(low == 0 for _, low, _ in x.bounds)])

    if not request.config.option.full:
        monkeypatch.setattr(sys.modules[__name__], "LENGTHS", LENGTHS[:4])
        monkeypatch.setattr(parallel, "compile_all", shortest)


def values(rng, *shape):
    x = rng.standard_normal((*shape[:-1], 2 * shape[-1]), np.float32)
    return x[..., ::2] if rng.random() < 0.1 else x[..., : shape[-1]]


def dense(q, k, v, keep):
    weights = np.exp(q.astype(np.float64) @ k.swapaxes(-1, -2) / D**0.5) * keep
    return weights / weights.sum(-1, keepdims=True) @ v


def serving(rng, queries, keys):
    """Packed queries over pages. Returns the arguments, and the result."""
    batch, entries = int(rng.choice([1, 2, 5])), -(-keys // 4)
    offsets = np.sort([0, *rng.integers(0, queries + 1, batch - 1), queries])
    q, (k, v) = values(rng, queries, 2, D), values(rng, 2, batch * entries, 1, 4, D)
    table, lengths = rng.permutation(len(k)).reshape(batch, -1), rng.integers(1, keys + 1, batch)
    parts = [
        dense(rows.swapaxes(0, 1), *(x[pages].reshape(-1, D)[:n] for x in (k, v)), 1).swapaxes(0, 1)
        for rows, pages, n in zip(np.split(q, offsets[1:-1]), table, lengths, strict=True)
    ]
    places = {"cu_seq_len_q": offsets, "seq_len_kv": lengths, "page_table_k": table, "page_table_v": table}
    return {"q": q, "k": k, "v": v, "out": np.empty_like(q), **places}, np.concatenate(parts)


def padded(rng, queries, keys):
    batch = int(rng.choice([1, 3]))
    return {name: values(rng, batch, 2, n, D) for name, n in zip("qkv", (queries, keys, keys), strict=True)}


def captured(rng, queries, keys):
    """A captured array that is as long as the keys, or longer, or as long as the queries too."""
    given, ids = padded(rng, queries, keys), DOCUMENTS[: max(queries, keys) + int(rng.integers(2))]
    table = attncc.capture(ids)
    expected = dense(**given, keep=ids[:queries, None] >= ids[:keys])
    return given | {"mask_mod": lambda b, h, i, j: table[i] >= table[j]}, expected


def biased(rng, queries, keys, lengths=False):
    """A bias that broadcasts along the queries, or the keys, or neither. Beside lengths it may be longer."""
    given, spare = padded(rng, queries, keys), lengths * int(rng.integers(2))
    bias = values(rng, 1, 2, *(int(rng.choice([1, n + spare])) for n in (queries, keys)))
    expected = dense(**given, keep=np.exp(bias[..., :queries, :keys]))
    return given | {"bias": bias} | ({"seq_len_kv": [keys] * len(given["q"])} if lengths else {}), expected


def check_requests(draw, log):
    rng = np.random.default_rng(0)
    attncc.warm_up(**draw(rng, 2, 2)[0])
    log.clear()
    for _ in range(40):
        given, expected = draw(rng, *map(int, rng.choice(LENGTHS, 2)))
        np.testing.assert_allclose(attncc.attention(**given), expected, atol=2e-5)
    assert not log.records


def test_no_request_compiles(log):
    check_requests(serving, log)


@pytest.mark.parametrize(
    "draw", [captured, biased, lambda *x: biased(*x, lengths=True)], ids=["mod", "bias", "lengths"]
)
@pytest.mark.sampled(1)
def test_nor_does_one_whose_sizes_coincide_otherwise(draw, log):
    check_requests(draw, log)


def test_nor_does_torch_compile(log):
    given, expected = serving(np.random.default_rng(0), 3, 5)
    attncc.warm_up(**given)
    log.clear()
    torch.compiler.reset()
    with torch.no_grad():
        step = torch.compile(attncc.attention, fullgraph=True, backend="aot_eager")
        found = step(**{name: torch.tensor(x) for name, x in given.items() if name != "out"})
    np.testing.assert_allclose(found, expected, atol=2e-5)
    assert not [record for record in log.records if record.name == "attncc"]


def test_a_script_without_a_guard_saves_a_kernel_that_a_new_process_runs_without_the_compiler(tmp_path):
    (tmp_path / "build.py").write_text("""
import attncc, numpy as np
from attncc.compiler import builder, parallel
print("ran")
parallel.usable_cores, whole = lambda: 2, builder.Builder._derive_metadata
builder.Builder._derive_metadata = lambda *x: (lambda signature, variants: (signature, variants[-2:]))(*whole(*x))
q = np.ones((1, 2, 3, 5), np.float32)
attncc.warm_up(q, q, q, causal=True, scale=0.0, sinks=np.zeros((1, 2, 1, 1), np.float32)).save("k.attn")
""")
    (tmp_path / "serve.py").write_text("""
import sys, attncc, numpy as np
kernel, q = attncc.load("k.attn"), np.ones((3, 2, 4, 5), np.float32)
kernel.warm_up()
np.testing.assert_allclose(kernel(q=q, k=q, v=q)["out"][2, 1, :, 0], [1 / 2, 2 / 3, 3 / 4, 4 / 5], 1e-6)
assert "iree.compiler" not in sys.modules
""")
    environment = os.environ | {"ATTNCC_CACHE_DIR": str(tmp_path / "cache"), "ATTNCC_LOG": "info"}
    build, serve = (
        subprocess.run([sys.executable, x], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)
        for x in ("build.py", "serve.py")
    )
    assert build.stdout == "ran\n"
    assert [line[:17] for line in build.stderr.splitlines()] == ["attncc: compiled "] * 2  # and no progress bar
    assert (serve.returncode, serve.stderr) == (0, "")


def test_a_bad_call_is_refused_before_anything_compiles(log):
    given = padded(np.random.default_rng(0), 2, 3)
    with pytest.raises(attncc.ArgumentError, match="must be Skv"):
        attncc.warm_up(**given | {"v": given["q"]})
    with pytest.raises(attncc.ArgumentTypeError, match="did you mean causal"):
        attncc.warm_up(**given, casual=True)
    assert not log.records and not frontend.WARM


def test_a_workers_failure_is_a_compile_error():
    g = attncc.Graph()
    g.output(g.softmax(g.tensor("x", (3, 19))), "y")
    builder, worker = Builder(g.to_mlir(), find_target("cpu")), Worker()
    builder.graph_text = "not MLIR"
    with pytest.raises(attncc.IRError):
        builder.binary(builder.variants[0], worker)
    with pytest.raises(attncc.CompileError, match="its process died"):
        builder.binary(builder.variants[0], lambda *_: worker(os._exit, 1))


@pytest.mark.parametrize("name", TARGET_NAMES)
def test_every_target_can_go_to_a_worker(name):
    assert pickle.loads(pickle.dumps(find_target(name))) == find_target(name)
