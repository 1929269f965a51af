"""Tiny random models. Their heads are 16 wide and they are f32, so that they share kernels."""

import copy

import torch
import transformers

import attncc.transformers  # noqa: F401

BATCH, TOKENS, WINDOW = 2, 14, 5
_ANY = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_ENCODER = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2, "intermediate_size": 32}
_ENCODER |= {"initializer_range": 0.2}  # scores of a few units: with the default, every softmax would be flat
_DECODER = _ANY | _ENCODER | {"num_key_value_heads": 2, "head_dim": 16}
_SLIDING = _DECODER | {"sliding_window": WINDOW}
_MIXED = _SLIDING | {"layer_types": ["sliding_attention", "full_attention"]}
_SEQ2SEQ = _ANY | {"d_model": 64, "init_std": 0.2, "decoder_start_token_id": 1}
_SEQ2SEQ |= {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 32))
}
_LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}
_LATENT |= _ANY | _ENCODER | {"num_key_value_heads": 4, "first_k_dense_replace": 2}
_PER_LAYER = {"vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 8}

SETTINGS = {
    "llama": _DECODER,
    "mistral": _SLIDING,
    "qwen2": _MIXED | {"use_sliding_window": True},
    "qwen3": _DECODER,
    "gemma2": _MIXED | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 8},
    "gemma3_text": _MIXED | {"query_pre_attn_scalar": 8},
    "gemma4_text": _MIXED | _PER_LAYER | {"global_head_dim": 16, "num_hidden_layers": 4, "num_kv_shared_layers": 2}
    | {"layer_types": 2 * _MIXED["layer_types"]},
    "gpt_oss": _MIXED | {"num_local_experts": 2, "num_experts_per_tok": 2},
    "llama4_text": _DECODER | {"attention_chunk_size": WINDOW, "intermediate_size_mlp": 32, "moe_layers": []}
    | {"no_rope_layers": [1, 0]},
    "deepseek_v3": _LATENT,
    "gpt2": _ANY | {"n_embd": 64, "n_head": 4, "n_layer": 2, "initializer_range": 0.2}
    | {"scale_attn_by_inverse_layer_idx": True},
    "bloom": _ANY | {"hidden_size": 64, "n_head": 4, "n_layer": 1},
    "bert": _ANY | _ENCODER,
    "modernbert": _ANY | _ENCODER | {"local_attention": 6, "cls_token_id": 1, "sep_token_id": 2},
    "vit": _ENCODER | {"image_size": 12, "patch_size": 4},
    "t5": _ANY | {"d_model": 64, "d_kv": 16, "num_heads": 4, "num_layers": 2, "d_ff": 32, "decoder_start_token_id": 1},
    "bart": _SEQ2SEQ,
    "whisper": _SEQ2SEQ | {"num_mel_bins": 8, "max_source_positions": 10, "begin_suppress_tokens": None},
}  # fmt: skip
_LOADERS = {
    **dict.fromkeys(("bert", "modernbert", "vit"), transformers.AutoModel),
    **dict.fromkeys(("t5", "bart"), transformers.AutoModelForSeq2SeqLM),
    "whisper": transformers.AutoModelForSpeechSeq2Seq,
}


def model_pair(family, device="cpu", **changes):
    """The same weights with attncc and with eager attention, both in eval mode."""
    config = transformers.AutoConfig.for_model(family, **SETTINGS[family] | changes)
    models = []
    for name in ("attncc", "eager"):
        torch.manual_seed(0)
        loader = _LOADERS.get(family, transformers.AutoModelForCausalLM)
        models.append(loader.from_config(copy.deepcopy(config), attn_implementation=name).eval().to(device))
    return models


def tokens(device="cpu"):
    return torch.randint(3, 64, (BATCH, TOKENS), generator=torch.Generator().manual_seed(1)).to(device)


def padding(side, device="cpu"):
    mask = torch.ones(BATCH, TOKENS, dtype=torch.int64, device=device)
    mask[1, {"none": slice(0), "left": slice(3), "right": slice(-3, None)}[side]] = 0
    return mask


def inputs_for(family, side, device="cpu"):
    random = torch.Generator().manual_seed(2)
    if family == "vit":
        return {"pixel_values": torch.randn(BATCH, 3, 12, 12, generator=random).to(device)}
    inputs = {"input_ids": tokens(device), "attention_mask": padding(side, device)}
    if family == "whisper":
        inputs = {"input_features": torch.randn(BATCH, 8, 20, generator=random).to(device)}
    return inputs | ({"decoder_input_ids": tokens(device)[:, :9]} if family in ("t5", "bart", "whisper") else {})


def assert_close(actual, expected, name="result"):
    error, largest = (actual - expected).abs().max(), expected.abs().max()
    assert error <= 1e-4 * largest + 1e-6, f"{name} is off by {error:.3g}; its largest value is {largest:.3g}"


def results_and_gradients(model, inputs):
    """Padded tokens are left out: where one sees no key, eager gives the mean of v and attncc gives zeros."""
    out = model(**inputs)[0]
    real = inputs.get("attention_mask")
    if torch.is_tensor(real) and real.shape == out.shape[:2]:
        out = out[real.bool()]
    model.zero_grad()
    out.backward(torch.randn(out.shape, generator=torch.Generator().manual_seed(3)).to(out))
    return out.detach(), {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


def assert_trains_alike(ours, eager, inputs, eager_inputs=None):
    out, gradients = results_and_gradients(ours, inputs)
    expected, expected_gradients = results_and_gradients(eager, eager_inputs or inputs)
    assert_close(out, expected)
    assert gradients.keys() == expected_gradients.keys()
    for name, gradient in gradients.items():
        if not name.endswith(("key.bias", "k_proj.bias")):  # without rotation it is 0, and both compute only noise
            assert_close(gradient, expected_gradients[name], name)


def generated_logits(model, inputs, steps=8, **settings):
    settings |= {"max_new_tokens": steps, "min_new_tokens": steps, "do_sample": False}
    return torch.stack(model.generate(**inputs, **settings, output_logits=True, return_dict_in_generate=True).logits)
