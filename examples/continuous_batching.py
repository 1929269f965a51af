"""A small server's loop: continuous batching with chunked prefill, over a KV cache in pages of 16 tokens.

Every step runs the same calls on the same buffers, whatever its requests. On a GPU, one CUDA graph serves them all.

python examples/continuous_batching.py
"""

from collections import deque
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch.nn.functional import rms_norm, scaled_dot_product_attention

import attncc

VOCABULARY, LAYERS, HEADS, KV_HEADS, DIM = 100, 2, 8, 2, 64
WIDTH = HEADS * DIM
PAGE_SIZE, PAGES, MAX_LENGTH = 16, 24, 256
MAX_REQUESTS, MAX_TOKENS = 4, 48  # in one step


@dataclass
class Request:
    tokens: list[int]  # the prompt, and then what has been generated
    length: int  # at which it ends
    cached: int = 0
    pages: list[int] = field(default_factory=list)
    logits: list[torch.Tensor] = field(default_factory=list)


class Model:
    """A random decoder of attention layers alone."""

    def __init__(self, device: str, dtype: torch.dtype) -> None:
        generator = torch.Generator().manual_seed(0)

        def weights(*shape: int) -> torch.Tensor:
            return (torch.randn(shape, generator=generator) * WIDTH**-0.5).to(device, dtype)

        self.embedding, self.head = weights(VOCABULARY, WIDTH), weights(WIDTH, VOCABULARY)
        self.qkv, self.o = weights(LAYERS, WIDTH, (HEADS + 2 * KV_HEADS) * DIM), weights(LAYERS, WIDTH, WIDTH)
        angles = torch.outer(torch.arange(MAX_LENGTH), 1e4 ** (-torch.arange(0, DIM, 2) / DIM)).to(device)
        self.cos, self.sin = angles.cos(), angles.sin()

    def __call__(self, tokens: torch.Tensor, attend) -> torch.Tensor:
        x = self.embedding[tokens]
        for layer in range(LAYERS):
            qkv = (rms_norm(x, [WIDTH]) @ self.qkv[layer]).unflatten(1, (-1, DIM))
            x = x + attend(layer, *qkv.split([HEADS, KV_HEADS, KV_HEADS], 1)).flatten(1) @ self.o[layer]
        return rms_norm(x, [WIDTH]) @ self.head


class Runner:
    """Owns the buffers. A step's tokens are packed into one row, and rows without a request have the length 0."""

    def __init__(self, model: Model) -> None:
        self.model, like = model, model.embedding
        self.tokens, self.starts, self.cached, self.table = (
            like.new_zeros(shape, dtype=torch.int32)
            for shape in (MAX_TOKENS, MAX_REQUESTS + 1, MAX_REQUESTS, (MAX_REQUESTS, MAX_LENGTH // PAGE_SIZE))
        )
        self.caches = like.new_empty(LAYERS, 2, PAGES, KV_HEADS, PAGE_SIZE, DIM)
        self.out = like.new_empty(MAX_TOKENS, HEADS, DIM)
        self.options = {
            "cu_seq_len_q": self.starts, "page_table_k": self.table, "page_table_v": self.table,
            "causal": True, "align": "bottom_right",
        }  # fmt: skip
        attncc.warm_up(torch.empty_like(self.out), *self.caches[0], seq_len_kv=self.cached, **self.options)
        self.logits = model(self.tokens, self.attend)  # an empty step, which loads the kernels before the capture
        self.graph = torch.cuda.CUDAGraph() if like.is_cuda else None
        if self.graph is not None:
            with torch.cuda.graph(self.graph):
                self.logits = model(self.tokens, self.attend)

    def attend(self, layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        q, lengths = attncc.append_kv(
            k, v, *self.caches[layer], cache_seqlens=self.cached, cu_seq_len_kv=self.starts, page_table=self.table,
            q=q, cu_seq_len_q=self.starts, rotary_cos=self.model.cos, rotary_sin=self.model.sin,
        )  # fmt: skip
        return attncc.attention(q, *self.caches[layer], seq_len_kv=lengths, out=self.out, **self.options)

    def step(self, batch: list[tuple[Request, int]]) -> torch.Tensor:
        """Runs that many more tokens of each request, and gives the logits of each one's last."""
        tokens = [token for r, count in batch for token in r.tokens[r.cached : r.cached + count]]
        starts = [0, *accumulate(count for _, count in batch)]
        self.tokens[: len(tokens)] = torch.tensor(tokens)
        self.starts.copy_(torch.tensor(starts + starts[-1:] * (MAX_REQUESTS - len(batch))))
        self.cached.copy_(torch.tensor([r.cached for r, _ in batch] + [0] * (MAX_REQUESTS - len(batch))))
        for row, (r, _) in enumerate(batch):
            self.table[row, : len(r.pages)] = torch.tensor(r.pages)
        if self.graph is None:
            self.logits = self.model(self.tokens, self.attend)
        else:
            self.graph.replay()
        return self.logits[[end - 1 for end in starts[1:]]].float().cpu()


def serve(runner: Runner, requests: list[Request]) -> int:
    """Decodes greedily until every request has ended. Returns the number of steps."""
    waiting, running, free, steps = deque(requests), [], list(range(PAGES)), 0
    while waiting or running:
        # A request gets all its pages as it enters, so none is ever preempted.
        while waiting and len(running) < MAX_REQUESTS and (needed := -(-waiting[0].length // PAGE_SIZE)) <= len(free):
            running.append(waiting.popleft())
            running[-1].pages = [free.pop() for _ in range(needed)]
        batch, budget = [], MAX_TOKENS
        for r in sorted(running, key=lambda r: len(r.tokens) - r.cached):  # decodes first, then chunks of prompts
            if count := min(len(r.tokens) - r.cached, budget):
                batch.append((r, count))
                budget -= count
        for (r, count), logits in zip(batch, runner.step(batch), strict=True):
            r.cached += count
            if r.cached == len(r.tokens):
                r.tokens.append(int(logits.argmax()))
                r.logits.append(logits)
            if len(r.tokens) == r.length:
                running.remove(r)
                free += r.pages
        steps += 1
    return steps


def error_of(model: Model, request: Request) -> float:
    """Against the same model run on the whole request at once, with PyTorch's attention and no cache."""
    cos, sin = (x[: request.length, None] for x in (model.cos, model.sin))

    def rope(x: torch.Tensor) -> torch.Tensor:
        low, high = x.chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(x.dtype)

    def attend(layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        q, k, v = (x.transpose(0, 1)[None] for x in (rope(q), rope(k), v))
        return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)[0].transpose(0, 1)

    expected = model(torch.tensor(request.tokens), attend)[-len(request.logits) - 1 : -1].float().cpu()
    return float((torch.stack(request.logits) - expected).abs().max())


def main() -> None:
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    model, generator = Model(device, dtype), torch.Generator().manual_seed(1)
    requests = [
        Request(torch.randint(VOCABULARY, [prompt], generator=generator).tolist(), prompt + answer)
        for prompt, answer in [(5, 30), (130, 4), (17, 12), (1, 20), (200, 9), (48, 1), (64, 16)]
    ]
    steps = serve(Runner(model), requests)
    error = max(error_of(model, request) for request in requests)
    print(f"{len(requests)} requests in {steps} steps on {device}: largest error {error:.1e}")
    assert error < (1e-4 if dtype == torch.float32 else 0.1)


if __name__ == "__main__":
    main()
