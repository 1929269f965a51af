"""Tiny Transformers models on a CUDA device, against the same weights with eager attention."""

import pytest

pytest.importorskip("transformers")

import torch
from transformers_cases import assert_close, assert_trains_alike, generated_logits, inputs_for, model_pair

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize(
    ("family", "side"),
    [("mistral", "left"), ("gemma2", "none"), ("gpt_oss", "none"), ("llama4_text", "left"), ("bert", "right")],
)
def test_models_train_as_eager_does(family, side):
    assert_trains_alike(*model_pair(family, "cuda"), inputs_for(family, side, "cuda"))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_gives_eagers_logits(cache):
    inputs, settings = inputs_for("qwen2", "left", "cuda"), {"cache_implementation": cache, "disable_compile": True}
    assert_close(*(generated_logits(model, inputs, **settings) for model in model_pair("qwen2", "cuda")))


def test_generation_that_compiles_itself_into_cuda_graphs_gives_eagers_logits():
    (ours, eager), inputs = model_pair("qwen2", "cuda"), inputs_for("qwen2", "none", "cuda")
    assert_close(generated_logits(ours, inputs, cache_implementation="static"), generated_logits(eager, inputs))


def test_only_the_first_layer_waits_for_the_device():
    """It looks for packed sequences. Without a cache, whose first update waits too."""
    model, inputs = model_pair("mistral", "cuda")[0], inputs_for("mistral", "left", "cuda")
    with torch.no_grad():
        expected = model(**inputs, use_cache=False).logits
        for layer in model.model.layers[1:]:
            layer.register_forward_pre_hook(lambda *_: torch.cuda.set_sync_debug_mode("error"))
        try:
            actual = model(**inputs, use_cache=False).logits
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert actual.equal(expected)
