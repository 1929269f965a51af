"""Whole Transformers models with attn_implementation="attncc", against the same weights with other back ends.

    python benchmarks/models.py [ROW]... [--rounds N]

The default is every row that this machine can run. Back ends take turns, a step at a time. A training step is the
forward and backward passes, with no optimizer. Random models have a few layers of the real width, and a vocabulary of
32,000 so that the head does not drown the rest. Each result is compared with a copy of the model in a wider type, and
attncc's error may be at most twice that of its most accurate baseline. In training that is the error of the gradients,
and the loss must agree within 0.1%.
"""

from __future__ import annotations

import argparse
import copy
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers

import attncc.transformers  # noqa: F401

_CUT_DOWN = {"num_hidden_layers": 4, "vocab_size": 32000, "max_position_embeddings": 32768, "pad_token_id": 0}
GEMMA_2_2B = {"hidden_size": 2304, "intermediate_size": 9216, "num_attention_heads": 8, "num_key_value_heads": 4}
GEMMA_2_2B |= {"head_dim": 256, "sliding_window": 2048}  # half of the real window, which would hide nothing at S4096
LLAMA_3_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
LOSS_TOLERANCE = 1e-3


def causal_in_linear_memory(module: Any, q: Any, k: Any, v: Any, mask: None, scaling: float, **_: Any) -> Any:
    """With GQA in f32, SDPA may store all the scores. Repeating k and v lets it take its memory-efficient kernel."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scaling).transpose(
        1, 2
    ), None


transformers.AttentionInterface.register("linear_memory", causal_in_linear_memory)


def random_model(family: str, shape: dict[str, int], device: str) -> Any:
    config = transformers.AutoConfig.for_model(family, **_CUT_DOWN | shape)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="attncc")


def distilgpt2(device: str) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(device)


class Errors(NamedTuple):
    result: float
    loss: float | None = None


class Training:
    def __init__(self, batch: int, length: int, device: str) -> None:
        self.tokens = torch.randint(1, _CUT_DOWN["vocab_size"], (batch, length), device=device)
        self._expected: Any = None

    def step(self, model: Any) -> Any:
        model.train().zero_grad()
        loss = model(self.tokens, labels=self.tokens, use_cache=False).loss
        loss.backward()
        return loss.detach()

    def _gradients_and_loss(self, model: Any) -> tuple[Any, Any]:
        loss = self.step(model)
        return torch.cat([x.grad.flatten() for name, x in model.named_parameters() if "self_attn" in name]), loss

    def errors(self, model: Any, wider: Any) -> Errors:
        """Of the gradients of the attention layers' weights, and of the loss."""
        if self._expected is None:
            self._expected = self._gradients_and_loss(wider)
        return Errors(*map(relative_error, self._gradients_and_loss(model), self._expected))


class Generation:
    """Greedy, with a dynamic cache. In a batch, each further prompt has more padding on its left."""

    def __init__(self, batch: int, prompt: int, new: int, device: str) -> None:
        self.tokens, self.new = torch.randint(1, _CUT_DOWN["vocab_size"], (batch, prompt), device=device), new
        padding = torch.arange(batch, device=device)[:, None] * (prompt // (2 * batch))
        self.real = (torch.arange(prompt + new, device=device) >= padding).long()

    def step(self, model: Any, **settings: bool) -> Any:
        settings |= {"do_sample": False, "max_new_tokens": self.new, "min_new_tokens": self.new, "pad_token_id": 0}
        return model.eval().generate(self.tokens, attention_mask=self.real[:, : -self.new], **settings)

    @torch.no_grad()
    def errors(self, model: Any, wider: Any) -> Errors:
        """Of every step's logits. Rounding changes which tokens are chosen, so the wider model reads those."""
        made = self.step(model, output_logits=True, return_dict_in_generate=True)
        places = (self.real.cumsum(1) - 1).clamp(min=0)
        expected = wider.eval()(
            made.sequences, attention_mask=self.real, position_ids=places, logits_to_keep=self.new + 1
        )
        return Errors(relative_error(torch.stack(made.logits, 1), expected.logits[:, :-1]))


def relative_error(actual: Any, expected: Any) -> float:
    return float((actual - expected).norm() / expected.norm())


@dataclass(frozen=True)
class Row:
    """The wider model runs with `reference`, or else with the last of the baselines."""

    device: str
    model: Callable[[str], Any]
    work: Callable[[str], Training | Generation]
    baselines: tuple[str, ...]
    reference: str | None = None


_gemma, _llama = partial(random_model, "gemma2", GEMMA_2_2B), partial(random_model, "llama", LLAMA_3_8B)
_two_layers = partial(random_model, "llama", LLAMA_3_8B | {"num_hidden_layers": 2})  # in f32 too, they fit in 80 GB
ROWS = {
    "llama-training": Row("cuda", _llama, partial(Training, 1, 4096), ("sdpa",)),
    "llama-long-training": Row("cuda", _two_layers, partial(Training, 1, 32768), ("sdpa",), "linear_memory"),
    "llama-generation": Row("cuda", _llama, partial(Generation, 1, 1024, 32), ("sdpa",)),
    "llama-padded-generation": Row("cuda", _llama, partial(Generation, 8, 1024, 32), ("sdpa",)),
    "gemma-training": Row("cuda", _gemma, partial(Training, 1, 4096), ("flex_attention", "eager")),
    "distilgpt2-generation": Row("cpu", distilgpt2, partial(Generation, 1, 32, 16), ("sdpa",)),
}


def seconds_of(step: Callable[[], object], device: str) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    step()
    wait()
    return time.perf_counter() - start


def measure(name: str, row: Row, rounds: int) -> bool:
    """Whether attncc's result was right."""
    torch.manual_seed(0)
    model, work, back_ends = row.model(row.device), row.work(row.device), ("attncc", *row.baselines)
    wider = copy.deepcopy(model).to(torch.float64 if model.dtype == torch.float32 else torch.float32)
    wider.set_attn_implementation(row.reference or row.baselines[-1])
    errors = {}
    for back_end in back_ends:  # this also compiles
        model.set_attn_implementation(back_end)
        errors[back_end] = work.errors(model, wider)
    del wider
    times: dict[str, list[float]] = {back_end: [] for back_end in back_ends}
    for turn in range(rounds):
        for back_end in back_ends[:: -1 if turn % 2 else 1]:
            model.set_attn_implementation(back_end)
            times[back_end].append(1e3 * seconds_of(partial(work.step, model), row.device))
    right = errors["attncc"].result <= 2 * min(errors[baseline].result for baseline in row.baselines)
    right &= (errors["attncc"].loss or 0) <= LOSS_TOLERANCE
    for back_end, ms in times.items():
        shown = " ".join(f"{'' if x is None else format(x, '.1e'):>9}" for x in errors[back_end])
        figures = f"{min(ms):9.1f} {statistics.median(ms):9.1f} {shown}"
        paired = statistics.median(theirs / ours for theirs, ours in zip(ms, times["attncc"], strict=True))
        verdict = f"{paired:8.2f}" if back_end != "attncc" else "" if right else "   WRONG"
        print(f"{name:24} {back_end:14} {figures} {verdict}", flush=True)
    return right


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--rounds", type=int, default=11)
    arguments = parser.parse_args()
    possible = [name for name, row in ROWS.items() if torch.get_device_module(row.device).is_available()]
    if arguments.rounds < 1 or not set(arguments.rows) <= set(possible):
        parser.error(f"it takes at least one round, and this machine can run {', '.join(possible)}")
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    versions = f"PyTorch {torch.__version__}, Transformers {transformers.__version__}"
    print(f"{device}, {torch.get_num_threads()} CPU threads, {versions}")
    print("Times are in ms. The speedup is the baseline's time over attncc's, as the median of the rounds.")
    print(f"{'row':24} {'back end':14} {'least':>9} {'median':>9} {'error':>9} {'in loss':>9} {'speedup':>8}")
    results = [measure(name, ROWS[name], arguments.rounds) for name in arguments.rows or possible]
    return all(results)


if __name__ == "__main__":
    sys.exit(not main())
