"""`attncc.append_kv` on the CPU, against its float64 reference."""

import logging
import re

import numpy as np
import pytest
import torch
from append_cases import BAD_INDICES, CACHES, KINDS, Kind, as_torch, check, draw
from runtime_cases import Foreign

import attncc
from attncc.testing.reference.append import reference_append_kv

ALWAYS = ("packed into fp8", "slots into i8", "interleaved in chosen rows")


def check_draws(kind, caplog):
    for seed in range(12):
        given = draw(kind, seed, batch=37 if seed == 11 else None)
        given = as_torch(given) if seed % 2 else given
        with caplog.at_level(logging.INFO, "attncc"):
            check(given, lambda given=given: attncc.append_kv(**given))
    assert len(caplog.records) <= 1  # no size is compiled in


@pytest.mark.parametrize("name", ALWAYS)
def test_drawn_calls(name, caplog):
    check_draws(KINDS[name], caplog)


@pytest.mark.parametrize("kind", [*(KINDS[x] for x in KINDS if x not in ALWAYS), Kind(dtype="f64", pairs=5)], ids=str)
@pytest.mark.sampled(1)
def test_other_kinds(kind, caplog):
    check_draws(kind, caplog)


def test_the_reference_by_hand():
    k, cache = np.array([[[1.0, 2, 3, 4, 5]]]), np.zeros((2, 1, 2, 5))
    given = {"k": k, "k_cache": cache, "slot_mapping": np.array([2]), "positions": np.array([1]), "descale_k": 0.5}
    given |= {"rotary_cos": np.array([[9.0, 9], [0, 1]]), "rotary_sin": np.array([[9.0, 9], [1, 0]])}
    for interleaved, row in ((False, [-6, 4, 2, 8, 10]), (True, [-4, 2, 6, 8, 10])):
        found = reference_append_kv(**given, rotary_interleaved=interleaved)["k_cache"]
        assert found[1, 0, 0].tolist() == row and np.count_nonzero(found) == 5


def test_interleaved_caches_of_another_library_and_special_values():
    given = draw(KINDS["slots into i8"], batch=4)
    both = np.stack([given[name] for name in CACHES], 1)
    given |= dict(zip(CACHES, both.swapaxes(0, 1), strict=True))
    given["v"][..., :6] = np.array([np.nan, np.inf, -np.inf, 1.5, 4.5, 7.5])
    given["descale_v"] = np.float32(1)
    for wrap in (np.asarray, np.asarray, Foreign):
        both[...] = 0
        check(given, lambda wrap=wrap: attncc.append_kv(**given | {name: wrap(given[name]) for name in CACHES}))
    assert {tuple(row[:6]) for row in given["v_cache"].reshape(-1, 32)} == {(0,) * 6, (0, 127, -128, 2, 4, 8)}


@pytest.mark.parametrize("name", BAD_INDICES)
def test_an_index_out_of_range_raises_before_anything_is_written(name):
    kind, argument, entry, value = BAD_INDICES[name]
    given = draw(KINDS[kind], seed=1, batch=3)
    if kind in ALWAYS:  # so that the bad call is a warm one
        attncc.append_kv(**draw(KINDS[kind], seed=1, batch=3))
    given[argument][entry], before = value, given["k_cache"].tobytes()
    with pytest.raises(attncc.ArgumentError, match=f"{argument} holds {value}; it must be from"):
        attncc.append_kv(**given)
    assert given["k_cache"].tobytes() == before


def read_only(x):
    x.flags.writeable = False
    return x


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {"k": None}, "k was of type NoneType"),
        (lambda x: {"v": None}, "v_cache was given without v"),
        (lambda x: {"cache_seqlens": None}, "cache_seqlens or slot_mapping must say"),
        (lambda x: {"cache_seqlens": 3}, "cache_seqlens was of type int"),
        (lambda x: {"slot_mapping": x["cache_seqlens"]}, "slot_mapping and cache_seqlens were both given"),
        (lambda x: {"rotary_sin": None}, "rotary_cos was given without rotary_sin"),
        (lambda x: {"cu_seq_len_q": None}, "so it needs cu_seq_len_q or positions"),
        (lambda x: {"cu_seq_len_kv": x["cu_seq_len_kv"][:3]}, "cu_seq_len_kv has shape (3,); it must be [4]"),
        (lambda x: {"cu_seq_len_kv": x["cu_seq_len_kv"] + 1}, "it must rise from 0 to at most"),
        (lambda x: {"cu_seq_len_q": -x["cu_seq_len_q"]}, "cu_seq_len_q is [ 0"),
        (lambda x: {"k_cache": x["k_cache"][:, :1]}, "it must be [any, 2, any, 32]"),
        (lambda x: {"k_cache": x["k_cache"].view(np.uint8)}, "k_cache has type u8"),
        (lambda x: {"k_cache": x["v_cache"]}, "v_cache overlaps k_cache"),
        (lambda x: {"k_cache": read_only(x["k_cache"])}, "k_cache is read-only"),
        (lambda x: {"page_table": x["page_table"][:, :0]}, "must not be empty while there are new tokens"),
        (lambda x: dict.fromkeys(["rotary_cos", "rotary_sin"], np.ones((20, 17))), "rotary_cos has 17 columns"),
        (lambda x: {"descale_k": 0}, "descale_k holds 0"),
        (lambda x: {"descale_k": "1"}, "descale_k was '1'"),
        (lambda x: {"descale_v": x["descale_v"] * np.nan}, "descale_v holds nan"),
        (lambda x: {"descale_v": np.ones(3, np.float32)}, "it must broadcast to (3, 2)"),
        (lambda x: {"q_advances": "no"}, "q_advances was 'no'"),
        (lambda x: {"descale_v": torch.ones(2, requires_grad=True)}, "append_kv has none"),
    ],
    ids=lambda x: x[:40] if isinstance(x, str) else "",
)
def test_refusals(change, message):
    given = draw(KINDS["packed into fp8"], seed=1, batch=3)
    with pytest.raises(attncc.Error, match=re.escape(message)):
        attncc.append_kv(**given | change(given))
    assert np.isnan(given["v_cache"].astype(np.float32)).all()


@pytest.mark.parametrize("name", ["slots into i8", "interleaved in chosen rows"])
def test_under_torch_compile(name):
    torch.compiler.reset()
    compiled = torch.compile(attncc.append_kv, fullgraph=True, backend="aot_eager")
    for seed in (2, 3):
        given = as_torch(draw(KINDS[name], seed, batch=seed))
        version = given["k_cache"]._version
        check(given, lambda given=given: compiled(**given))
        assert given["k_cache"]._version > version
