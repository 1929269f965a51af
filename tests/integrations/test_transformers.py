"""Models with `attn_implementation="attncc"` against the same weights with `eager`."""

import pytest

pytest.importorskip("transformers")

import torch
import transformers
from torch.nn.attention.flex_attention import create_block_mask
from transformers_cases import (
    BATCH,
    TOKENS,
    assert_close,
    assert_trains_alike,
    generated_logits,
    inputs_for,
    model_pair,
    results_and_gradients,
    tokens,
)

import attncc
from attncc.transformers.layer import attention_forward

LLAMAS = ["llama", "mistral", "qwen2", "qwen3", "gemma3_text", "gemma4_text"]  # they share their kernels
POSITIONS = torch.tensor([[*range(4), *range(10)], [*range(9), *range(5)]])


@pytest.mark.parametrize("family", [*LLAMAS, "gemma2", "gpt_oss"])
@pytest.mark.sampled(4)
def test_decoders_train_as_eager_does(family):
    assert_trains_alike(*model_pair(family), inputs_for(family, "left"))


@pytest.mark.parametrize("family", ["bert", "t5"])
@pytest.mark.sampled(1)
def test_encoders_and_cross_attention_train_as_eager_does(family):
    assert_trains_alike(*model_pair(family), inputs_for(family, "right"))


@pytest.mark.parametrize("side", ["none", "left", "right"])
@pytest.mark.parametrize("family", ["llama4_text", "deepseek_v3", "gpt2", "modernbert", "vit", "bart", "whisper"])
@pytest.mark.sampled(1)
def test_other_families_train_as_eager_does(family, side):
    assert_trains_alike(*model_pair(family), inputs_for(family, side))


@pytest.mark.parametrize("family", ["deepseek_v3", "gpt2", "modernbert", "vit", "bart", "whisper"])
def test_other_families_infer_as_eager_does(family):
    with torch.no_grad():
        assert_close(*(model(**inputs_for(family, "none"))[0] for model in model_pair(family)))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", [*LLAMAS, "llama4_text"])
def test_generation_gives_eagers_logits(family, cache):
    inputs = inputs_for(family, "left")
    assert_close(*(generated_logits(model, inputs, cache_implementation=cache) for model in model_pair(family)))


@pytest.mark.sampled(1)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", ["bart", "whisper", "t5", "gpt2", "gemma2", "gpt_oss", "deepseek_v3"])
def test_other_families_generate_as_eager_does(family, cache):
    inputs = {name: x for name, x in inputs_for(family, "none").items() if name != "decoder_input_ids"}
    assert_close(*(generated_logits(model, inputs, cache_implementation=cache) for model in model_pair(family)))


def test_guessed_tokens_are_checked_against_a_filled_cache():
    inputs = {"input_ids": tokens()[:1, :5].repeat(1, 3)}
    with torch.inference_mode():
        assert_close(*(generated_logits(model, inputs, prompt_lookup_num_tokens=3) for model in model_pair("llama")))


def test_a_models_own_mask_functions_are_traced():
    models = model_pair("gemma3_text", use_bidirectional_attention=True)
    with torch.no_grad():
        assert_close(*(model(tokens()).logits for model in models))


def test_a_window_fills_during_generation_with_beams():
    inputs = {name: x[:, :6] for name, x in inputs_for("mistral", "left").items()}
    for settings in ({"cache_implementation": "static"}, {"num_beams": 2}):
        assert_close(
            *(generated_logits(model, inputs, **settings) for model in model_pair("mistral", sliding_window=9))
        )


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", ["mistral", "llama4_text"])
def test_further_steps_compile_nothing(family, cache, tmp_path, monkeypatch):
    model, inputs = model_pair(family)[0], inputs_for(family, "left")
    generated_logits(model, inputs, cache_implementation=cache)
    monkeypatch.setenv("ATTNCC_CACHE_DIR", str(tmp_path))
    generated_logits(model, {name: x[:, 1:] for name, x in inputs.items()}, steps=20, cache_implementation=cache)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_packed_sequences_train_as_eager_does():
    inputs = {"input_ids": tokens(), "position_ids": POSITIONS, "use_cache": False}
    assert_trains_alike(*model_pair("llama"), inputs)


@pytest.mark.parametrize("use_cache", [True, False])
def test_packed_sequences_are_kept_apart_by_their_offsets(use_cache):
    ours, eager = model_pair("mistral")
    inputs, offsets = {"input_ids": tokens(), "position_ids": POSITIONS}, torch.tensor([0, 4, 14, 23, 28])
    with torch.no_grad():
        actual = ours(**inputs, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets, use_cache=use_cache).logits
        assert_close(actual, eager(**inputs, use_cache=False).logits)


@pytest.mark.parametrize("cache", ["default", "static", "filled"])
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma4_text"])
@pytest.mark.sampled(2)
def test_positions_that_restart_keep_sequences_apart_beside_a_cache(family, cache):
    ours, eager = model_pair(family)
    first, inputs = 2 * (cache == "filled"), {"logits_to_keep": 11}
    with torch.no_grad():
        if cache == "static":
            inputs["past_key_values"] = transformers.StaticCache(ours.config, 20)
        elif cache == "filled":
            inputs["past_key_values"] = ours(tokens()[:, :first]).past_key_values
        actual = ours(tokens()[:, first:], position_ids=POSITIONS[:, first:], **inputs).logits
        assert_close(actual, eager(tokens(), position_ids=POSITIONS, use_cache=False).logits[:, -11:])


@pytest.mark.parametrize("offsets", [None, [0, 4, 14, 23, 28], [0, 4, 14, 23, 27]], ids=str)
def test_packed_sequences_stay_apart_beside_padding(offsets):
    (ours, eager), real = model_pair("llama"), torch.arange(BATCH * TOKENS).view(BATCH, -1) < 27
    inputs = {"input_ids": tokens(), "position_ids": POSITIONS}
    packing = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor(offsets)) if offsets else {}
    with torch.no_grad():
        actual = ours(**inputs, **packing, attention_mask=real.long()).logits
        assert_close(actual[real], eager(**inputs, use_cache=False).logits[real])


@pytest.mark.parametrize(
    "offsets_k", [[1, 4, 18], [0, 19, 18], [0, 4, 17], [0, 4, 19], [0, 4, 9, 18], [0.0, 4.0, 18.0]], ids=str
)
def test_offsets_that_do_not_describe_the_batch_are_refused(offsets_k):
    offsets = {"cu_seq_lens_q": torch.tensor([0, 4, 18]), "cu_seq_lens_k": torch.tensor(offsets_k)}
    with pytest.raises(attncc.Error, match="cu_seq_lens_k"):
        attention_forward(None, *layer_inputs(9, 9), None, **offsets)


def test_compiled_code_checks_the_offsets_too():
    @torch.compile(fullgraph=True, backend="aot_eager")
    def layer(q, k, v, offsets):
        return attention_forward(None, q, k, v, None, cu_seq_lens_q=offsets)[0]

    with pytest.raises(RuntimeError, match="cu_seq_lens_q must start at 0"):
        layer(*layer_inputs(9, 9), torch.tensor([0, 4, 17]))


@pytest.mark.parametrize("has_mask", [False, True])
def test_offsets_apply_without_a_mask_and_beside_a_users_own(has_mask):
    (q, k, v), places = layer_inputs(9, 9), torch.arange(9)
    causal, together = places[:, None] >= places, (places[:, None] < 4) == (places < 4)
    offsets = torch.tensor([0, 4, 9, 13, 18])
    out, _ = attention_forward(None, q, k, v, causal if has_mask else None, cu_seq_lens_q=offsets)
    assert_close(out, by_hand(q, k, v, lambda s: s.masked_fill(~(causal & together), -torch.inf)))


def test_a_vision_tower_is_not_split_by_the_offsets_of_the_text():
    (ours, eager), inputs = model_pair("vit"), inputs_for("vit", "none")
    with torch.no_grad():
        assert_close(ours(**inputs, cu_seq_lens_q=torch.tensor([0, 4, 20]))[0], eager(**inputs)[0])


def test_a_model_that_declares_no_support_for_back_ends_is_refused():
    sizes = {"hidden_size": 64, "num_hidden_layers": 1}
    config = transformers.BridgeTowerConfig(
        **sizes,
        num_attention_heads=4,
        text_config=sizes | {"vocab_size": 64, "num_attention_heads": 4, "intermediate_size": 32},
        vision_config=sizes | {"image_size": 12, "patch_size": 4},
    )
    model = transformers.AutoModel.from_config(config, attn_implementation="attncc")
    with pytest.raises(attncc.Error, match=r"BridgeTower\w+ declares no support for attention back ends"):
        model(input_ids=tokens(), **inputs_for("vit", "none"))


def test_offsets_are_refused_beside_earlier_tokens_or_a_static_cache():
    ours = model_pair("llama")[0]
    with torch.no_grad():
        for cache in (ours(tokens()).past_key_values, transformers.StaticCache(ours.config, 20)):
            with pytest.raises(attncc.Error, match="cu_seq_lens_q was given with a cache"):
                ours(tokens(), past_key_values=cache, cu_seq_lens_q=torch.tensor([0, 4, 14, 23, 28]))


def test_checkpointed_layers_train_as_eager_does():
    models = [model.train() for model in model_pair("mistral")]
    models[0].gradient_checkpointing_enable()
    assert_trains_alike(*models, inputs_for("mistral", "left"))


@pytest.mark.parametrize("form", ["bool", "additive", "BlockMask"])
def test_a_users_own_mask_is_the_whole_truth(form):
    def keep(b, h, i, j):
        return (j <= i) | (j < 4)

    kept = keep(0, 0, torch.arange(TOKENS)[:, None], torch.arange(TOKENS)).expand(BATCH, 1, -1, -1)
    additive = torch.where(kept, 0.0, torch.finfo(torch.float32).min)
    blocks = create_block_mask(keep, BATCH, None, TOKENS, TOKENS, device="cpu")
    ours, eager = model_pair("mistral")
    with torch.no_grad():
        actual = ours(tokens(), attention_mask={"bool": kept, "additive": additive, "BlockMask": blocks}[form])
        assert_close(actual.logits, eager(tokens(), attention_mask=additive).logits)


def test_distilgpt2_writes_eagers_text():
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", attn_implementation="attncc")
    prompt = tokenizer("The lighthouse keeper opened the door and", return_tensors="pt")
    texts, greedy = [], {"max_new_tokens": 30, "do_sample": False, "no_repeat_ngram_size": 2}  # or it ends in newlines
    for name in ("attncc", "eager"):
        model.set_attn_implementation(name)
        texts.append(tokenizer.decode(model.generate(**prompt, **greedy)[0]))
    assert texts[0] == texts[1]


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def layer_inputs(queries=6, keys=9):
    """Strided as a model's are."""
    return [
        random(BATCH, n, h, 16, seed=s).transpose(1, 2) for s, (n, h) in enumerate([(queries, 4), *[(keys, 2)] * 2])
    ]


def by_hand(q, k, v, change=lambda scores: scores):
    k, v = (x.double().repeat_interleave(2, 1) for x in (k, v))
    weights = change(q.double() @ k.mT / 4).softmax(-1)[..., : k.shape[2]]
    return (weights @ v).transpose(1, 2)


def assert_same_with_gradients(actual, expected, leaves):
    assert_close(actual, expected)
    d_out = random(*actual.shape, seed=9)
    for pair in zip(*(torch.autograd.grad(out, leaves, d_out.to(out)) for out in (actual, expected)), strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("queries", [1, 6])
@pytest.mark.parametrize(
    ("own", "keyword", "causal"), [(None, None, True), (False, None, False), (True, False, False), (False, True, True)]
)
def test_no_mask_is_top_left_causal_for_several_queries_of_a_causal_layer(own, keyword, queries, causal):
    module, (q, k, v) = torch.nn.Module(), layer_inputs(queries)
    if own is not None:
        module.is_causal = own
    out, weights = attention_forward(module, query=q, key=k, value=v, attention_mask=None, is_causal=keyword)
    hidden = torch.ones(queries, 9, dtype=torch.bool).triu(1) & (causal and queries > 1)
    assert_close(out, by_hand(q, k, v, lambda s: s.masked_fill(hidden, -torch.inf)))
    assert out.is_contiguous() and weights is None


def test_the_position_bias_and_a_float_mask_come_after_the_cap():
    (q, k, v), bias, mask = layer_inputs(), random(1, 4, 6, 9).requires_grad_(), random(BATCH, 1, 1, 9)
    mask[1, ..., 0] = torch.finfo(torch.float32).min
    out, _ = attention_forward(None, q, k, v, mask, softcap=0.7, position_bias=bias)
    assert_same_with_gradients(out, by_hand(q, k, v, lambda s: 0.7 * torch.tanh(s / 0.7) + bias + mask), [bias])


def test_each_query_may_have_its_own_sink():
    (q, k, v), sinks = layer_inputs(), random(BATCH, 4, 6, 1).requires_grad_()
    out, _ = attention_forward(None, q.requires_grad_(), k, v, None, is_causal=False, sinks=sinks)
    assert_same_with_gradients(out, by_hand(q, k, v, lambda s: torch.cat([s, sinks], -1)), [q, sinks])


def test_indices_choose_each_querys_keys_and_a_batch_of_one_is_shared():
    (q, k, v), indices = layer_inputs(), torch.tensor([[i, i + 3, -1] for i in range(6)]).expand(BATCH, -1, -1)
    out, _ = attention_forward(None, q[:1], k, v, torch.arange(9) != 4, indices=indices)
    kept = (indices[0, :, :, None] == torch.arange(9)).any(1) & (torch.arange(9) != 4)
    assert_close(out, by_hand(q[:1], k, v, lambda s: s.masked_fill(~kept, -torch.inf)))


def test_dropout_follows_the_seed_and_scales_what_it_keeps():
    q, k, v = layer_inputs(60, 60)
    outs = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        outs.append(attention_forward(None, q, k, torch.ones_like(v), None, 0.5, is_causal=False)[0])
    assert outs[0].equal(outs[1]) and not outs[0].equal(outs[2])
    assert abs(outs[0].mean() - 1) < 0.05 < outs[0].std()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"output_attentions": True}, "output_attentions was given"),
        ({"head_mask": torch.ones(4)}, "head_mask was given"),
        ({"block_indices": torch.zeros(2, 2, 6, 1)}, "block_indices was given"),
        ({"attention_mask": torch.ones(2, 1, 6, 9, dtype=torch.int64)}, "attention_mask was torch.int64"),
        ({"attention_mask": [1, 1]}, "attention_mask was list"),
        ({"attention_mask": torch.ones(2, 1, 6, 8)}, r"attention_mask has shape \(2, 1, 6, 8\)"),
        ({"position_bias": torch.ones(1, 3, 6, 9)}, r"position_bias has shape \(1, 3, 6, 9\)"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(keywords, message):
    with pytest.raises(attncc.Error, match=message):
        attention_forward(None, *layer_inputs(), **{"attention_mask": None} | keywords)


def test_a_model_with_attention_of_its_own_is_refused_and_not_left_unmasked():
    with pytest.raises(attncc.Error, match="uses its attention_mask as a tensor"):
        model_pair("bloom")[0](tokens())


def counting(graphs):
    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    return backend


@pytest.mark.parametrize("family", ["qwen2", "mistral", "llama", "gemma4_text"])
@pytest.mark.sampled(1)
def test_compiled_generation_needs_no_graph_for_each_step(family):
    graphs, (ours, eager), inputs = [], model_pair(family), inputs_for(family, "left")
    config = transformers.CompileConfig(fullgraph=True, backend=counting(graphs), mode=None)
    config._compile_all_devices = True
    actual = generated_logits(ours, inputs, cache_implementation="static", compile_config=config)
    assert_close(actual, generated_logits(eager, inputs))
    assert 1 <= len(graphs) <= 2  # a sliding cache counts its tokens in a Python integer, which becomes a symbol


@pytest.mark.sampled(1)
@pytest.mark.parametrize("family", ["qwen2", "llama", "llama4_text", "bert"])
@pytest.mark.parametrize("form", ["padded", "packed"])
def test_a_model_compiles_into_one_graph_with_its_mask(family, form):
    graphs, (ours, eager) = [], model_pair(family)
    ours.compile(fullgraph=True, backend=counting(graphs))
    inputs = inputs_for(family, "left") if form == "padded" else {"input_ids": tokens(), "position_ids": POSITIONS}
    assert_trains_alike(ours, eager, inputs | {"use_cache": False})
    assert len(graphs) == 1


@pytest.mark.sampled(1)
@pytest.mark.parametrize("family", ["mistral", "gpt_oss", "t5"])
def test_autocast_is_as_accurate_as_with_eager(family):
    (ours, eager), inputs = model_pair(family), inputs_for(family, "right")
    exact = results_and_gradients(eager, inputs)[0]
    with torch.autocast("cpu", torch.bfloat16):
        errors = [(results_and_gradients(model, inputs)[0] - exact).norm() for model in (ours, eager)]
    assert errors[0] <= 2 * errors[1]
