"""The vLLM back ends in vLLM's own layers and engine, on the CPU. `scripts/test-vllm` installs vLLM and runs them.

The engine's model runner is the one that GPUs use; Triton's interpreter runs its kernels.
"""

import os
import pickle
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import create_autospec

import pytest

if os.environ.get("VLLM_TARGET_DEVICE") != "cpu":  # vLLM patches PyTorch, so these tests need their own process
    pytest.skip("scripts/test-vllm runs these", allow_module_level=True)

os.environ.update(
    VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", HF_HUB_OFFLINE="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo",
    VLLM_ENABLE_V1_MULTIPROCESSING="0", TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="",
)  # fmt: skip

import tokenizers
import torch
import transformers
from flash_attn_3_cases import offsets, places, pool, varlen
from flash_attn_cases import Draw, assert_accurate
from vllm import LLM, SamplingParams
from vllm.config import AttentionConfig, CacheConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import destroy_distributed_environment, destroy_model_parallel
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention, CrossAttention
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability
from vllm.plugins import load_general_plugins
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata
from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.selector import AttentionSelectorConfig, _cached_get_attn_backend

import attncc
import attncc.vllm

load_general_plugins()  # which finds the entry point
H100 = DeviceCapability(9, 0)


@pytest.fixture(autouse=True)
def compiles_only_what_runs(request, monkeypatch):
    """A warm-up compiles a dozen variants, so only one test has it."""
    if "no_batch_compiles" not in request.node.name:
        monkeypatch.setattr(attncc, "warm_up", lambda *arguments, **options: None)


def selector(**changes):
    return AttentionSelectorConfig(128, torch.bfloat16, "auto", 16)._replace(**changes)


def test_it_is_registered_and_changes_no_default():
    attncc.vllm.register()  # vLLM may load a plug-in again
    for name in ("ATTNCC", "ATTNCC_MLA"):
        assert AttentionConfig(backend=name.lower()).backend.get_class().get_name() == name
    assert MLAPrefillBackendEnum["ATTNCC"].get_class().get_name() == "ATTNCC"
    assert not any(x.is_overridden() for x in (*AttentionBackendEnum, *MLAPrefillBackendEnum))
    assert CpuPlatform.get_attn_backend_cls(None, selector()) == AttentionBackendEnum.CPU_ATTN.get_path()


def test_an_older_vllm_is_left_alone(monkeypatch):
    monkeypatch.setattr("vllm.__version__", "0.11.2")
    monkeypatch.setitem(sys.modules, "vllm.v1.attention.backends.registry", None)
    assert attncc.vllm.register() is None


def test_a_spawned_worker_unpickles_the_choice_before_it_loads_plugins():
    config = pickle.dumps(AttentionConfig(backend="ATTNCC_MLA", mla_prefill_backend="ATTNCC"))
    script = "import pickle, sys; x = pickle.load(sys.stdin.buffer); print(x.backend.name, x.mla_prefill_backend.name)"
    done = subprocess.run([sys.executable, "-c", script], input=config, capture_output=True)
    assert done.stdout.split()[-2:] == [b"ATTNCC_MLA", b"ATTNCC"], done.stderr


@pytest.mark.parametrize(
    ("name", "changes", "is_valid"),
    [
        ("ATTNCC", {"has_sink": True, "has_sliding_window": True, "use_batch_invariant": True}, True),
        ("ATTNCC", {"kv_cache_dtype": "fp8_e5m2", "use_per_head_quant_scales": True, "block_size": 1}, True),
        ("ATTNCC", {"attn_type": "encoder_decoder", "use_non_causal": True}, True),
        ("ATTNCC", {"use_dcp": True}, False),
        ("ATTNCC", {"use_mm_prefix": True}, False),
        ("ATTNCC", {"kv_cache_dtype": "int8_per_token_head"}, False),
        ("ATTNCC", {"use_mla": True}, False),
        ("ATTNCC_MLA", {"use_mla": True, "head_size": 576, "kv_cache_dtype": "fp8"}, True),
        ("ATTNCC_MLA", {"use_mla": True, "head_size": 576, "use_sparse": True}, False),
        ("ATTNCC_MLA", {"use_mla": True, "head_size": 576, "use_pcp": True}, False),
    ],
    ids=str,
)
def test_what_it_declares(name, changes, is_valid):
    backend = AttentionBackendEnum[name].get_class()
    assert is_valid != bool(backend.validate_configuration(device_capability=H100, **selector(**changes)._asdict()))
    graphs = AttentionCGSupport.UNIFORM_BATCH if backend.is_mla() else AttentionCGSupport.ALWAYS
    assert backend.get_builder_cls().get_cudagraph_support(None, None) == graphs


LAYERS = {
    "plain": {},
    "sinks and a window": {"sinks": torch.linspace(-1, 3, 4), "per_layer_sliding_window": 9},
    "a window both ways": {"per_layer_sliding_window": 3, "causal": False},
    "a cap and ALiBi": {"logits_soft_cap": 1.5, "alibi_slopes": [0.5, 0.25, 0.1, 0.0]},
    "fp8": {"cache": ("fp8", torch.float8_e4m3fn), "scales": torch.tensor([0.25, 4.0])},
    "fp8 by head": {"cache": ("fp8_e5m2", torch.float8_e5m2), "scales": torch.tensor([[0.5, 2.0], [4.0, 0.25]])},
    "a narrower V": {"head_size_v": 16},
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_on_a_batch_that_is_padded_for_a_cuda_graph(name):
    settings, draw, queries, keys = (
        dict(LAYERS[name]),
        Draw("cpu", torch.bfloat16, (4, 2), 32),
        [1, 4, 30, 0],
        [40, 17, 50, 0],
    )
    (cache_name, cache_type), causal = settings.pop("cache", ("auto", draw.dtype)), settings.pop("causal", True)
    k_scale, v_scale = settings.pop("scales", torch.ones(2))
    backend, config, size_v = AttentionBackendEnum["ATTNCC"].get_class(), VllmConfig(), settings.get("head_size_v", 32)
    with set_current_vllm_config(config), set_default_torch_dtype(draw.dtype):
        cache_config = CacheConfig(cache_dtype=cache_name)
        layer = Attention(4, 32, 0.2, 2, cache_config=cache_config, prefix="a", attn_backend=backend, **settings)
    layer._k_scale, layer._v_scale = k_scale, v_scale

    full, table = pool(draw, keys, 16, 4, 32 + size_v)
    full, ends = full.to(cache_type), torch.tensor(keys)
    new = [places(full, b, None, keys, table, first=keys[b] - queries[b]) for b in range(4)]
    blocks, rows = map(torch.cat, zip(*new, strict=True))
    k, v = torch.cat([full.float()[blocks, rows], torch.full((5, 2, 32 + size_v), torch.nan)]).split([32, size_v], -1)
    k, v = ((x * scale.view(-1, 1)).to(draw.dtype) for x, scale in ((k, k_scale), (v, v_scale)))
    cache = full.view(torch.uint8 if full.itemsize == 1 else full.dtype).clone()
    cache[blocks, rows] = 0
    layer.kv_cache = cache.transpose(1, 2)
    q, starts, slots = draw.values(40, 4), offsets(draw, queries), torch.cat([blocks * 16 + rows, torch.full([3], -1)])
    batch = CommonAttentionMetadata(starts, starts, ends.int(), 4, 38, 30, 50, table, slots, causal)
    metadata = backend.get_builder_cls()(None, ["a"], config, q.device).build_for_cudagraph_capture(batch)
    with set_forward_context({"a": metadata}, config, slot_mapping={"a": slots}), torch.inference_mode():
        out = layer(q.flatten(1), k.flatten(1), v.flatten(1)).view(40, 4, size_v)

    assert torch.equal(cache.view(torch.uint8), full.view(torch.uint8))
    window, slopes = settings.get("per_layer_sliding_window", 0) - 1, settings.get("alibi_slopes")
    given = {
        "q": q[:38], "k": full[..., :32], "v": full[..., 32:], "cu_seqlens_q": starts, "seqused_k": ends,
        "page_table": table, "softmax_scale": 0.2, "causal": causal, "window_size": (window, window),
        "sinks": settings.get("sinks"), "softcap": settings.get("logits_soft_cap"),
        "alibi_slopes": slopes and torch.tensor(slopes),
        "k_descale": k_scale.expand(4, 2), "v_descale": v_scale.expand(4, 2),
    }  # fmt: skip
    assert_accurate({"out": out[:38]}, *({"out": varlen(x, **given)["out"]} for x in (torch.float64, draw.dtype)))


def test_mla_over_an_fp8_cache():
    draw, queries, keys, scale = Draw("cpu", torch.bfloat16, (4, 1), 48), [1, 3, 0], [40, 17, 0], torch.tensor(0.25)
    sizes = {"q_lora_rank": None, "kv_lora_rank": 32, "qk_nope_head_dim": 8, "qk_rope_head_dim": 16, "qk_head_dim": 24}
    with set_current_vllm_config(VllmConfig()):
        impl = AttentionBackendEnum["ATTNCC_MLA"].get_class().get_impl_cls()(
            4, 48, 0.2, 1, None, None, "fp8", None, "decoder", None, **sizes, v_head_dim=8, kv_b_proj=None
        )  # fmt: skip
    full, table = pool(draw, keys, 16, 3, 48)
    full, q, starts = full.to(torch.float8_e4m3fn), draw.values(4, 4), offsets(draw, queries)
    blocks, rows = map(torch.cat, zip(*(places(full, b, None, keys, table) for b in range(3)), strict=True))
    new, cache = (full.float()[blocks, rows] * scale).to(draw.dtype), torch.zeros(9, 16, 48, dtype=torch.uint8)
    impl.do_kv_cache_update(new[:, 0, :32], new[..., 32:], cache, blocks * 16 + rows, "fp8", scale)
    decode = SimpleNamespace(query_start_loc=starts, seq_lens=draw.indices(keys), block_table=table)
    batch, layer = SimpleNamespace(decode=decode), SimpleNamespace(_k_scale=scale)
    out, _ = impl.forward_mqa(q.split([32, 16], -1), cache.view(full.dtype), batch, layer)
    given = {
        "q": q, "k": full, "v": full[..., :32], "cu_seqlens_q": starts, "seqused_k": keys, "page_table": table,
        "softmax_scale": 0.2, "causal": True, "k_descale": scale.expand(3, 1), "v_descale": scale.expand(3, 1),
    }  # fmt: skip
    assert_accurate({"out": out}, *({"out": varlen(x, **given)["out"]} for x in (torch.float64, draw.dtype)))


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """vLLM's CPU platform takes only its own back ends, and gives MLA no chunked prefill unless it finds AMX."""
    update_config = CpuPlatform.check_and_update_config

    def asked_for(backend, attn_selector_config, num_heads=None):
        assert not backend.get_class().validate_configuration(device_capability=H100, **attn_selector_config._asdict())
        return backend.get_path()

    def with_chunked_prefill(config):
        with monkeypatch.context() as patch:
            patch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: True)
            update_config(config)

    prefill = MLAPrefillBackendEnum["ATTNCC"].get_class()
    monkeypatch.setattr(CpuPlatform, "get_attn_backend_cls", staticmethod(asked_for))
    monkeypatch.setattr(CpuPlatform, "get_mla_prefill_backend_cls", staticmethod(lambda selector: prefill))
    monkeypatch.setattr(CpuPlatform, "check_and_update_config", staticmethod(with_chunked_prefill))
    monkeypatch.setattr(torch.ops._C, "init_cpu_memory_env", lambda nodes: None, raising=False)  # not in this wheel
    yield
    _cached_get_attn_backend.cache_clear()


def test_cross_attention(as_on_a_gpu):
    draw, queries, keys = Draw("cpu", torch.bfloat16, (4, 2), 32), [3, 1], [20, 35]
    config = VllmConfig(attention_config=AttentionConfig(backend="ATTNCC"))
    with set_current_vllm_config(config), set_default_torch_dtype(draw.dtype):
        layer = CrossAttention(4, 32, 0.2, num_kv_heads=2, prefix="a")
    layer.kv_cache = torch.full((6, 2, 16, 64), torch.nan, dtype=draw.dtype)
    q, (k, v), starts, lengths = draw.values(4, 4), draw.values(2, 55, 2), offsets(draw, queries), draw.indices(queries)
    batch = CommonAttentionMetadata(starts, starts, lengths, 2, 4, 3, 3, draw.block_table(2, 3), None)
    batch.seq_lens_cpu_upper_bound, batch.encoder_seq_lens = lengths, draw.indices(keys)
    batch.encoder_seq_lens_cpu = batch.encoder_seq_lens.numpy()
    builder = layer.attn_backend.get_builder_cls()(SimpleNamespace(block_size=16), ["a"], config, q.device)
    with set_forward_context({"a": builder.build(0, batch)}, config, slot_mapping={}), torch.inference_mode():
        out = layer(q.flatten(1), k.flatten(1), v.flatten(1)).view(q.shape)
    given = {"q": q, "k": k, "v": v, "cu_seqlens_q": starts, "cu_seqlens_k": offsets(draw, keys), "softmax_scale": 0.2}
    assert_accurate({"out": out}, *({"out": varlen(x, **given)["out"]} for x in (torch.float64, draw.dtype)))


@pytest.fixture
def start(tmp_path, as_on_a_gpu):
    """Starts an engine on a Transformers model."""
    engines = []

    def started(model, backend="ATTNCC", **settings):
        model.eval().save_pretrained(tmp_path)
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(128)}, "0"))
        transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
        defaults = {
            "max_num_batched_tokens": 32, "max_model_len": 256, "max_num_seqs": 4, "dtype": "float32", "block_size": 16,
            "enforce_eager": True, "kv_cache_memory_bytes": 2**23, "compilation_config": {"custom_ops": ["none"]},
        }  # fmt: skip
        engines.append(LLM(str(tmp_path), attention_backend=backend, **defaults | settings))
        return engines[-1]

    started.folder = str(tmp_path)
    torch.manual_seed(0)
    yield started
    for engine in engines:
        engine.llm_engine.engine_core.shutdown()
    destroy_model_parallel()
    destroy_distributed_environment()


SIZES = {
    "vocab_size": 128, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4,
    "max_position_embeddings": 512, "initializer_range": 0.15, "attn_implementation": "eager",
}  # fmt: skip
GQA = SIZES | {"num_key_value_heads": 2, "head_dim": 32}


def prompts_of(*lengths):
    return [torch.randint(3, 128, [length]).tolist() for length in lengths]


def largest_error(engine, model, prompts):
    """Of the generated tokens' log-probabilities, against Transformers' on each whole sequence."""
    sampling = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, detokenize=False, logprobs=0)
    results, errors = engine.generate([{"prompt_token_ids": x} for x in prompts], sampling, use_tqdm=False), []
    for prompt, (answer,) in zip(prompts, (x.outputs for x in results), strict=True):
        with torch.no_grad():
            expected = model(torch.tensor([[*prompt, *answer.token_ids]])).logits[0, len(prompt) - 1 :].log_softmax(-1)
        errors += [
            abs(answer.logprobs[n][token].logprob - expected[n, token]) for n, token in enumerate(answer.token_ids)
        ]
    assert len(errors) == 6 * len(prompts)
    return torch.stack(errors).max()


def backends_in(engine):
    return set(
        *engine.apply_model(lambda model: {type(x.impl).__name__ for x in model.modules() if hasattr(x, "impl")})
    )


DECODERS = {
    "Llama": lambda: transformers.LlamaConfig(**GQA),
    "Gemma 2, with a window and a cap": lambda: transformers.Gemma2Config(
        **GQA, sliding_window=20, attn_logit_softcapping=2.0, query_pre_attn_scalar=16
    ),
    "BLOOM, with ALiBi": lambda: transformers.BloomConfig(
        vocab_size=128, hidden_size=128, n_layer=2, n_head=4, initializer_range=0.15
    ),
}


@pytest.mark.parametrize("name", DECODERS)
def test_the_engine_generates_with_chunked_prefill_and_prefix_caching(start, name):
    model = transformers.AutoModelForCausalLM.from_config(DECODERS[name]())
    for layer in model.modules():
        if hasattr(layer, "gelu_impl"):  # vLLM's BLOOM has the exact GELU, and Transformers' the tanh form
            layer.gelu_impl = torch.nn.GELU()
    engine, prompts = start(model), prompts_of(5, 70, 33, 1, 17)
    assert backends_in(engine) == {"AttnccImpl"}
    assert largest_error(engine, model, prompts) < 1e-4
    assert largest_error(engine, model, [prompts[1][:50] + x for x in prompts_of(3, 20)]) < 1e-4


def test_the_engine_verifies_speculated_tokens(start):
    model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**GQA))
    engine = start(
        model, speculative_config={"method": "draft_model", "model": start.folder, "num_speculative_tokens": 3}
    )
    assert largest_error(engine, model, prompts_of(5, 70, 33)) < 1e-4


def test_after_the_first_no_batch_compiles(start, monkeypatch):
    model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**GQA | {"head_dim": 16}))
    engine = start(model, max_num_batched_tokens=256)
    assert largest_error(engine, model, prompts_of(1)) < 1e-4
    monkeypatch.setattr("attncc.compiler.builder.Builder._compile", lambda *_: pytest.fail("a request compiled"))
    assert largest_error(engine, model, prompts_of(200, 3, 40)) < 1e-4


def test_the_engine_runs_mla(start, monkeypatch):
    config = transformers.DeepseekV2Config(
        **SIZES, num_key_value_heads=4, first_k_dense_replace=2, q_lora_rank=None, kv_lora_rank=512,
        qk_rope_head_dim=64, qk_nope_head_dim=32, v_head_dim=32,
    )  # fmt: skip
    model = transformers.AutoModelForCausalLM.from_config(config)
    engine = start(model, "ATTNCC_MLA", max_num_batched_tokens=160, max_model_len=512)
    assert backends_in(engine) == {"AttnccMLAImpl"}
    prefill = MLAPrefillBackendEnum["ATTNCC"].get_class()
    spy = create_autospec(prefill.run_prefill_context_chunk, side_effect=prefill.run_prefill_context_chunk)
    monkeypatch.setattr(prefill, "run_prefill_context_chunk", spy)
    assert largest_error(engine, model, prompts_of(5, 400, 33)) < 1e-4
    assert spy.called  # for the long prompt's second chunk


def test_the_engine_runs_an_encoder(start):
    model, prompts = transformers.BertModel(transformers.BertConfig(**SIZES)), prompts_of(5, 70, 33)
    engine = start(model, runner="pooling", max_num_batched_tokens=256)
    assert backends_in(engine) == {"AttnccImpl"}
    for prompt, found in zip(
        prompts, engine.embed([{"prompt_token_ids": x} for x in prompts], use_tqdm=False), strict=True
    ):
        expected = torch.nn.functional.normalize(model(torch.tensor([prompt])).last_hidden_state[0, 0], dim=0)
        torch.testing.assert_close(torch.tensor(found.outputs.embedding), expected, atol=1e-5, rtol=0)
