"""Masks become options that keep exactly the keys that Transformers' dense `sdpa_mask` keeps. Nothing is compiled."""

import itertools
from types import SimpleNamespace

import pytest

pytest.importorskip("transformers")

import torch
from transformers import masking_utils as theirs

import attncc
from attncc.transformers import layer, packing
from attncc.transformers.bands import SlidingWindow, find_band
from attncc.transformers.mask import Mask
from attncc.transformers.masks import create_mask

PLACES = 16
DOCUMENTS = torch.tensor([[0] * 3 + [1] * 13, [0] * 9 + [1] * 7])
IMAGES = torch.tensor([[-1] * 2 + [0] * 4 + [-1] * 10, [-1] * PLACES])
FUNCTIONS = {
    "causal": theirs.causal_mask_function,
    "full": theirs.bidirectional_mask_function,
    "sliding": theirs.sliding_window_causal_mask_function(3),
    "both sides": theirs.sliding_window_bidirectional_mask_function(2),
    "only past the window": theirs.sliding_window_overlay(3),
    "chunks": theirs.chunked_causal_mask_function(4, torch.tensor([0, 2])),
    "packed": theirs.and_masks(theirs.causal_mask_function, theirs.packed_sequence_mask_function(DOCUMENTS)),
    "images": theirs.or_masks(theirs.causal_mask_function, theirs.blockwise_overlay(IMAGES)),
    "by head": lambda b, h, i, j: j <= i + h,
}
# Keys, and the two offsets: no cache, empty and partly filled ones, full ones, and queries outside the keys.
CACHES = [(4, 0, 0), (9, 0, 0), (9, 3, 0), (9, 5, 0), (9, 8, 0), (9, 8, 3), (9, 5, 3), (4, 8, 0), (4, 0, 3)]


def dense(mask, heads=2):
    """The keys that the options keep, written out."""
    batch, _, queries, keys = mask.shape
    options = dict(mask.options)
    b, h, i, j = torch.meshgrid(*map(torch.arange, (batch, heads, queries, keys)), indexing="ij")
    length = options.pop("seq_len_kv", torch.full((batch,), keys))[b]
    assert ((length >= 0) & (length <= keys)).all()
    place = i + (length - queries) * (options.pop("align", None) == "bottom_right")
    left, right = options.pop("window", (PLACES, PLACES))
    keep = (j < length) & (j >= place - left) & (j <= place + (0 if options.pop("causal", False) else right))
    keep &= options.pop("mask", True) & options.pop("mask_mod", lambda *place: True)(b, h, i, j)
    assert not options
    return keep


def paddings(tokens):
    yield None
    for hidden in (slice(0), slice(2), slice(-2, None), slice(1, 2), slice(None)):
        real = torch.ones(2, tokens, dtype=torch.bool)
        real[1, hidden] = False
        yield real


@pytest.mark.parametrize("name", FUNCTIONS)
def test_options_keep_the_same_keys_as_the_dense_mask(name):
    for queries, (keys, q_offset, kv_offset) in itertools.product((1, 4), CACHES):
        in_cache = kv_offset <= q_offset <= kv_offset + keys - queries
        offsets = [q_offset, torch.tensor(q_offset)] if in_cache else [q_offset]
        for offset, tokens in itertools.product(offsets, (q_offset + queries, kv_offset + keys, 3)):
            for real in paddings(tokens):
                request = {"batch_size": 2, "q_length": queries, "kv_length": keys, "kv_offset": kv_offset}
                request |= {"q_offset": offset, "mask_function": FUNCTIONS[name], "attention_mask": real}
                mask, expected = create_mask(**request), theirs.sdpa_mask(**request, allow_is_causal_skip=False)
                assert (dense(mask) == expected).all(), request
                assert (dense(mask[:, :, -2:, :]) == expected[:, :, -2:]).all(), request


@pytest.mark.parametrize(
    ("function", "band"),
    [
        (lambda b, h, i, j: i >= j, SlidingWindow(right=0)),
        (lambda b, h, i, j: i >= 0, SlidingWindow()),
        (FUNCTIONS["sliding"], SlidingWindow(2, 0)),
        (FUNCTIONS["both sides"], SlidingWindow(2, 2)),
        (lambda b, h, i, j: (abs(j - i) < 4) & (j - 1 <= i) & (i - j <= 7), SlidingWindow(3, 1)),
        (lambda b, h, i, j: j < i, None),
        (lambda b, h, i, j: abs(i - j) >= 2, None),
        (lambda b, h, i, j: (j <= i) & (j >= 1), None),
        (lambda b, h, i, j: (j <= i) & (i <= 9), None),
        (lambda b, h, i, j: (j <= i) | (j < 2), None),
        (lambda b, h, i, j: j + j <= i, None),
        (lambda b, h, i, j: j <= i + b, None),
        (lambda b, h, i, j: j <= i + 0.5, None),
        (lambda b, h, i, j: j <= i + (2**63 - 1), None),
        (lambda b, h, i, j: j <= i + DOCUMENTS[0, 0], None),
        (lambda b, h, i, j: j != i, None),
        (lambda b, h, i, j: False, None),
    ],
)
def test_only_bands_round_the_diagonal_are_found(function, band):
    assert find_band(function, DOCUMENTS) == band


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_long_mask_holds_nothing_quadratic(name):
    real = torch.ones(2, 2**20, dtype=torch.bool)
    real[1, 0] = False
    mask = create_mask(
        batch_size=2, q_length=2**20, kv_length=2**20, mask_function=FUNCTIONS[name], attention_mask=real
    )
    assert mask.options["mask"].shape == (2, 1, 1, 2**20)


def test_common_masks_need_no_mod():
    def options(name, **request):
        return create_mask(batch_size=2, mask_function=FUNCTIONS[name], **request).options

    ones = torch.ones(2, 9, dtype=torch.bool)
    assert options("causal", q_length=9, kv_length=9, attention_mask=ones) == {"causal": True}
    assert options("full", q_length=4, kv_length=9, attention_mask=ones) == {}
    step = options("sliding", q_length=1, kv_length=3, q_offset=8, kv_offset=6, attention_mask=ones)
    assert step == {"causal": True, "window": (2, 0), "align": "bottom_right"}
    static = options("causal", q_length=1, kv_length=20, q_offset=torch.tensor(8), attention_mask=ones)
    assert static.keys() == {"causal", "align", "seq_len_kv"}
    assert options("full", q_length=9, kv_length=9, attention_mask=ones.tril(7)).keys() == {"seq_len_kv"}


@pytest.mark.parametrize("name", ["causal", "chunks"])
def test_an_offset_that_the_cache_advances_later_is_not_seen(name):
    offset = torch.tensor(3)
    mask = create_mask(batch_size=2, q_length=4, kv_length=12, q_offset=offset, mask_function=FUNCTIONS[name])
    before = dense(mask)
    offset += 4
    assert (dense(mask) == before).all()
    assert (dense(mask[:, :, 1:, :]) == before[:, :, 1:]).all()


@pytest.mark.parametrize("name", ["causal", "sliding", "chunks"])
@pytest.mark.parametrize("queries", [PLACES, 9])
@pytest.mark.parametrize("padding", [None, (0, 0), (2, 0), (0, 1)], ids=str)
@pytest.mark.parametrize("given", ["offsets", "offsets without padding", "positions"])
@pytest.mark.sampled(24)
def test_each_packed_sequence_is_masked_as_if_it_were_alone(name, queries, padding, given, monkeypatch):
    monkeypatch.setattr(packing, "is_tracing", lambda x: True)  # as under torch.compile, where ones are not recognised
    monkeypatch.setattr(layer, "attend", lambda q, k, v, given, layout: (options.update(given), q)[1])
    monkeypatch.setattr(Mask, "options_for", lambda mask, *_: mask.options.copy())  # untraced, for `dense`
    (left, right), places = padding or (0, 0), torch.arange(PLACES)
    real, count = (places >= left) & (places < PLACES - right), PLACES - left - right
    function = theirs.chunked_causal_mask_function(4, torch.tensor([left] * 2)) if name == "chunks" else FUNCTIONS[name]
    request = {"batch_size": 2, "q_length": PLACES, "kv_length": PLACES, "mask_function": function}
    request["attention_mask"] = padding and real.expand(2, -1)
    chunks = {"config": SimpleNamespace(attention_chunk_size=4), "local_size": 4 if name == "chunks" else None}
    mask, options = create_mask(**request, **chunks, allow_is_causal_skip=True)[:, :, -queries:, :], {}
    positions = torch.stack([torch.cat([places[:n], places[: count - n]]) for n in (3, 9)])
    keywords = {
        "offsets": {"cu_seq_lens_q": torch.tensor([0, left + 3, PLACES, PLACES + left + 9, 2 * PLACES])},
        "offsets without padding": {"cu_seq_lens_q": torch.tensor([0, 3, count, count + 9, 2 * count])},
        "positions": {"position_ids": torch.nn.functional.pad(positions, (left, right))},
    }
    x = torch.zeros(2, 1, PLACES, 1)
    layer.attention_forward(None, x[:, :, -queries:], x, x, mask, **keywords[given])
    alone = theirs.sdpa_mask(**request, allow_is_causal_skip=False)[0, 0, left:, left:]
    expected = torch.stack([torch.block_diag(alone[:n, :n], alone[: count - n, : count - n]) for n in (3, 9)])
    expected = torch.nn.functional.pad(expected, (left, right, left, right))[:, None, -queries:]
    found = dense(SimpleNamespace(shape=mask.shape, options=options))
    assert (found == expected)[:, :, real[-queries:]].all()


@pytest.mark.parametrize("positions", [[1, 1, 0, 1, 2, 3], [0, 0, 0, 1, 2, 3], [0, 0, 4, 5, 9, 10]], ids=str)
def test_positions_of_padding_and_ones_that_jump_ahead_start_no_sequence(positions):
    mask = create_mask(batch_size=1, q_length=6, kv_length=6, attention_mask=torch.arange(6)[None] > 1)
    assert (
        mask.for_packed_sequences(None, None, torch.tensor([positions]), torch.zeros(1, 1, 6, 1)).options
        == mask.options
    )


@pytest.mark.parametrize("name", ["sliding", "chunks"])
def test_the_places_that_older_versions_give_make_the_same_mask(name):
    for queries in (1, 4):
        request = {"batch_size": 2, "kv_length": 9, "mask_function": FUNCTIONS[name]}
        old = create_mask(**request, cache_position=torch.arange(queries) + 3)
        assert (dense(old) == dense(create_mask(**request, q_length=queries, q_offset=3))).all()


def test_padding_that_cannot_be_read_is_passed_on():
    def padding(real):
        return create_mask(batch_size=1, q_length=3, kv_length=3, attention_mask=real[None]).options["mask"].flatten()

    real = DOCUMENTS[:, 1:4] > 0
    assert torch.equal(torch.vmap(padding)(real), real)
    assert padding(real[0].to("meta")).shape == (3,)


def test_a_mask_passes_through_a_second_call_and_moves_between_devices():
    mask = create_mask(batch_size=2, q_length=3, kv_length=3, attention_mask=DOCUMENTS[:, 1:4] > 0)
    assert create_mask(batch_size=2, q_length=3, kv_length=3, attention_mask=mask) is mask
    assert mask.to("meta").options["mask"].is_meta


@pytest.mark.parametrize(
    "use",
    [
        lambda mask: torch.zeros(3) + mask,
        lambda mask: 1.0 - mask,
        lambda mask: mask == 0,
        lambda mask: ~mask,
        lambda mask: mask.dtype,
        lambda mask: mask[:, 0],
        lambda mask: mask[:, :, :, :2],
        lambda mask: mask.to(torch.float32),
        lambda mask: torch.cat([mask, mask]),
        lambda mask: torch.zeros(3).masked_fill(mask, 1.0),
    ],
)
def test_a_mask_refuses_to_be_a_tensor(use):
    with pytest.raises(attncc.Error, match="uses its attention_mask as a tensor"):
        use(create_mask(batch_size=1, q_length=3, kv_length=3))


def test_bad_masks_are_refused():
    with pytest.raises(attncc.Error, match=r"attention_mask has shape \(1, 3, 3\)"):
        create_mask(batch_size=1, q_length=3, kv_length=3, attention_mask=torch.ones(1, 3, 3))
    with pytest.raises(attncc.Error, match=r"attention_mask has shape \(3, 3\); it must be \[2, tokens\]"):
        create_mask(batch_size=2, q_length=3, kv_length=3, attention_mask=torch.ones(3, 3))
    with pytest.raises(attncc.TraceError, match="branches on a traced value"):
        create_mask(batch_size=1, q_length=3, kv_length=3, mask_function=lambda b, h, i, j: i > 0 and j > 0)
    with pytest.raises(attncc.Error, match=r"made with shape \(1, 1, 3, 3\), but a layer has .* 5 keys"):
        create_mask(batch_size=1, q_length=3, kv_length=3).options_for(torch.ones(1, 2, 3, 8), torch.ones(1, 2, 5, 8))
