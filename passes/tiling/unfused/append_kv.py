"""Appends to a KV cache, with RoPE and quantisation, in one kernel.

A program takes one token, so its place in the cache is a scalar. Its tile has heads for rows, and lanes run along a
head, so that every access is wide and contiguous. The grid has three parts:

    for each token of k, and block of heads:   cache[page, heads, offset] = narrow(rotate(k), v)
    for each token of q, and block of heads:   q_rotated = rotate(q)
    for each sequence:                         seq_len_kv = its new length, or -1 if an index of its is out of range
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from attncc.dialects import tile
from attncc.dialects.core.control import loop, when
from attncc.dialects.core.types import itemsize
from attncc.dialects.core.values import Val, constant, maximum, minimum, where
from attncc.dialects.graph import TensorOp, shape_of
from attncc.dialects.graph.append import AppendKvOp
from attncc.passes.tiling.flash.epilogue import saturated
from attncc.passes.tiling.flash.node import round_up
from attncc.passes.tiling.flash.sequences import clamp
from attncc.passes.tiling.flash.tensors import KernelBuilder, Kernels, split_number

ELEMENTS_PER_PROGRAM = 1024  # of each tensor: 8 heads of 128, which is four 16-byte accesses for each of 32 lanes


def build_append_kv(kernels: Kernels, node: AppendKvOp) -> None:
    narrowest = min(width for name in "kv" if name in node.inputs for _, width in _segments(node, name))
    with kernels.kernel("append_kv", kernels.target.copy_tiling(narrowest)) as kernel:
        _Append(kernel, node).build()


def _segments(node: AppendKvOp, name: str) -> list[tuple[int, int]]:
    """The first column and the width of each tile that a head is split into. Those that RoPE turns come first."""
    tensors = node.tensors
    size, pairs = tensors[name].shape[-1], tensors["rotary_cos"].shape[1] if "rotary_cos" in tensors else 0
    if name == "v" or not pairs:
        return [(0, size)]
    turned = [(0, 2 * pairs)] if node.rotary_interleaved else [(0, pairs), (pairs, pairs)]
    return turned + [(2 * pairs, size - 2 * pairs)] * (size > 2 * pairs)


def _within(x: Val, greatest: Val) -> tuple[Val, Val]:
    """An index that was read from memory, clamped to an i32 from 0 to `greatest`; and whether it was in that range."""
    safe = clamp(x, 0, greatest)
    return safe, x.eq(safe.to(x.element)) & (greatest >= 0)


@dataclass(frozen=True)
class _Token:
    """`indices` are its place along the tensor's token axes. It is number `n` of sequence `b`, if `in_sequence`."""

    indices: list[Val]
    b: Val
    n: Val
    in_sequence: Val


@dataclass(frozen=True)
class _Sequence:
    """Where its new tokens start, in the cache and in the rotary tables. Only a `valid` one is appended to."""

    row: Val
    start: Val
    rotary_start: Val
    length: Val
    valid: Val


class _Side:
    """The new keys or the queries, padded or packed."""

    def __init__(self, kernel: KernelBuilder, rows: Val, offsets: Val | None) -> None:
        shape, block_m = shape_of(rows), kernel.tiling.block_m
        self.packed, self.offsets = len(shape) == 3, None if offsets is None else kernel.input(offsets)
        self.storage = kernel.size(shape[0 if self.packed else 2])
        heads, size = rows.shape[1], rows.shape[-1]
        self.tile_heads = round_up(min(heads, max(ELEMENTS_PER_PROGRAM // size, 1)), block_m)
        self.head_blocks = -(-heads // self.tile_heads)
        self.programs = self.storage * (1 if self.packed else kernel.size(shape[0])) * self.head_blocks

    def split(self, program: Val) -> tuple[list[Val], Val]:
        """A program's token, as indices, and its first head."""
        block, *indices = split_number(program, self.head_blocks, *[self.storage] * (not self.packed))
        return indices[::-1], block * self.tile_heads

    def origin(self, indices: Sequence[Val], head: Val) -> list[Val]:
        return [indices[0], head, *indices[1:], constant(0)]

    def _offset(self, b: Val) -> Val:
        assert self.offsets is not None
        return tile.GatherOp.build(self.offsets, [b])

    def _sequence_of(self, token: Val) -> Val:
        """The last sequence that starts at or before it, by bisection. It never falls with `token`, for any offsets."""
        assert self.offsets is not None
        batch = tile.TensorOp.defining(self.offsets).sizes[0] - 1

        def halve(_: Val, ends: list[Val]) -> list[Val]:
            middle = (ends[0] + ends[1]) >> 1
            start = self._offset(middle)
            is_later = start > token.to(start.element)
            return [where(is_later, ends[0], middle), where(is_later, middle, ends[1])]

        steps = (batch.to("f32").bitcast("i32") >> 23) - 126  # the bits of `batch`, from its exponent
        return loop(0, maximum(steps, 0), 1, [constant(0), batch], halve, unroll=False)[0]

    def token(self, indices: list[Val]) -> _Token:
        if self.offsets is None:
            return _Token(indices, constant(0) if self.packed else indices[0], indices[-1], constant(True, "i1"))
        b = self._sequence_of(indices[0])
        start, count, _ = self.span(b)
        n = indices[0] - start
        return _Token(indices, b, maximum(n, 0), (n >= 0) & (n < count))

    def span(self, b: Val) -> tuple[Val, Val, Val]:
        """A sequence's first row, its number of tokens, and whether the offsets truly say so."""
        if self.offsets is None:
            return constant(0), self.storage, constant(True, "i1")
        (start, starts_inside), (stop, stops_inside) = (_within(self._offset(x), self.storage) for x in (b, b + 1))
        valid = starts_inside & stops_inside & (start <= stop) & (start.eq(0) | b.ne(0))
        return start, maximum(stop - start, 0), valid

    def finds_all_of(self, b: Val) -> Val:
        """False if other sequences' offsets fall, and so lead some of this one's tokens astray."""
        if self.offsets is None:
            return constant(True, "i1")
        start, count, _ = self.span(b)
        return count.eq(0) | (self._sequence_of(start).eq(b) & self._sequence_of(start + count - 1).eq(b))


class _Append:
    def __init__(self, kernel: KernelBuilder, node: AppendKvOp) -> None:
        self.kernel, self.node, self.tensors, self.real = kernel, node, node.tensors, node.accumulator
        self.keys = _Side(kernel, self.tensors["k"], self.tensors.get("cu_seq_len_kv"))
        has_q = "q" in self.tensors
        self.queries = _Side(kernel, self.tensors["q"], self.tensors.get("cu_seq_len_q")) if has_q else None
        self.pages, _, self.page_size = map(kernel.size, node.cache_shape)  # a row of an unpaged cache is one page

    def build(self) -> None:
        parts: list[tuple[Val, Callable[[Val], None]]] = [(self.keys.programs, self._append)]
        if self.queries:
            parts.append((self.queries.programs, self._rotate_queries))
        if "seq_len_kv" in self.tensors:
            parts.insert(0, (self._size("seq_len_kv", 0), self._write_length))
        with self.kernel.grid(sum((count for count, _ in parts), constant(0))) as number:
            for count, program in parts:
                with when((number >= 0) & (number < count)):
                    program(number)
                number -= count

    def _memory(self, name: str) -> Val:
        return (self.kernel.input if name in self.node.inputs else self.kernel.output)(self.tensors[name])

    def _size(self, name: str, axis: int) -> Val:
        return self.kernel.size(shape_of(self.tensors[name])[axis])

    def _read(self, name: str, *indices: Val) -> Val:
        return tile.GatherOp.build(self._memory(name), indices)

    def _sequence(self, b: Val) -> _Sequence:
        given, (_, count, valid) = self.tensors, self.keys.span(b)
        capacity = self.page_size * (self._size("page_table", 1) if "page_table" in given else 1)

        def checked(x: Val, greatest: Val) -> Val:
            nonlocal valid
            safe, inside = _within(x, greatest)
            valid &= inside
            return safe

        start = rotary_start = checked(self._read("cache_seqlens", b), capacity - count)
        row = checked(self._read("cache_batch_idx", b), self.pages - 1) if "cache_batch_idx" in given else b
        padding = checked(self._read("cache_leftpad", b), start) if "cache_leftpad" in given else constant(0)
        if "rotary_cos" in given and "positions" not in given:
            reach = count
            if self.queries:
                _, queries, has_queries = self.queries.span(b)
                reach, valid = (
                    maximum(count, queries if self.node.q_advances else minimum(queries, 1)),
                    valid & has_queries,
                )
            first = self._read("rotary_seqlens", b) if "rotary_seqlens" in given else start
            rotary_start = checked(where(reach > 0, first, 0), self._size("rotary_cos", 0) - reach)
        return _Sequence(row, start, rotary_start, start + count - padding, valid)

    def _write_length(self, b: Val) -> None:
        sequence = self._sequence(b)
        length = where(sequence.valid & self.keys.finds_all_of(b), sequence.length, -1)
        tile.StoreScalarOp.create([length, self._memory("seq_len_kv"), b])

    def _append(self, program: Val) -> None:
        side, given = self.keys, self.tensors
        indices, head = side.split(program)
        # The rows are on their way while the indices that place them are read, each of which needs the last.
        loaded = {name: self._load(name, side, indices, head) for name in "kv" if name in given}
        token = side.token(indices)
        if "slot_mapping" in given:
            sequence, (slot, valid) = (
                None,
                _within(self._read("slot_mapping", *indices), self.pages * self.page_size - 1),
            )
            offset, page = split_number(slot, self.page_size)
        else:
            sequence = self._sequence(token.b)
            page, offset, valid = sequence.row, sequence.start + token.n, sequence.valid & token.in_sequence
            if "page_table" in given:
                offset, entry = split_number(where(valid, offset, 0), self.page_size)
                page, in_pool = _within(self._read("page_table", token.b, entry), self.pages - 1)
                valid &= in_pool
        with when(valid):
            if "rotary_cos" in given:
                loaded["k"] = self._rotated(loaded["k"], *self._position(token, sequence, token.n))
            scales = {name: self._scale(f"descale_{name}", token.b, head) for name in loaded}
            for name, tiles in loaded.items():
                tiles = tiles if (scale := scales[name]) is None else [x.to(self.real) * scale for x in tiles]
                self._store(f"{name}_cache", tiles, [page, head, offset, constant(0)])

    def _rotate_queries(self, program: Val) -> None:
        assert self.queries is not None
        indices, head = self.queries.split(program)
        tiles, token = self._load("q", self.queries, indices, head), self.queries.token(indices)
        sequence = None if "positions" in self.tensors else self._sequence(token.b)
        position = self._position(token, sequence, token.n if self.node.q_advances else constant(0))
        self._store("q_rotated", self._rotated(tiles, *position), self.queries.origin(indices, head))

    def _position(self, token: _Token, sequence: _Sequence | None, step: Val) -> tuple[Val, Val]:
        """A row of the rotary tables, and whether it is the token's."""
        if "positions" in self.tensors:
            return _within(self._read("positions", *token.indices), self._size("rotary_cos", 0) - 1)
        assert sequence is not None
        valid = sequence.valid & token.in_sequence
        return where(valid, sequence.rotary_start + step, 0), valid

    def _rotated(self, tiles: list[Val], position: Val, valid: Val) -> list[Val]:
        """Without a valid position, the rotated columns are NaN."""
        real, width, pairs = self.real, tiles[0].shape[1], self.tensors["rotary_cos"].shape[1]
        interleaved = self.node.rotary_interleaved

        def angles(name: str) -> Val:
            if interleaved:
                return self._read(name, position, minimum(tile.IotaOp.build(1, width) >> 1, pairs - 1)).to(real)
            return tile.LoadOp.build(self._memory(name), [position, constant(0)], (tile.NO_AXIS, 1), (1, width)).to(
                real
            )

        cos, sin, x = where(valid, angles("rotary_cos"), math.nan), angles("rotary_sin"), tiles[0].to(real)
        if interleaved:
            signed = where((tile.IotaOp.build(1, width) & 1).eq(0), -sin, sin)
            return [x * cos + tile.SwapPairsOp.create([x], [x.type]).result * signed, *tiles[1:]]
        y = tiles[1].to(real)
        return [x * cos - y * sin, y * cos + x * sin, *tiles[2:]]

    def _scale(self, name: str, b: Val, head: Val) -> Val | None:
        """The reciprocal of a descale, as a scalar or for each head."""
        if name not in self.tensors:
            return None
        if (source := TensorOp.defining(self.tensors[name])).by_value:
            return 1.0 / self.kernel.by_value(source).to(self.real)
        shape = (self.keys.tile_heads, 1)
        return 1.0 / tile.LoadOp.build(self._memory(name), [b, head], (1, tile.NO_AXIS), shape).to(self.real)

    def _load(self, name: str, side: _Side, indices: list[Val], head: Val) -> list[Val]:
        origin, block_n = side.origin(indices, head), self.kernel.tiling.block_n
        return [
            tile.LoadOp.build(
                self._columns(name, first, width),
                origin,
                (1, len(origin) - 1),
                (side.tile_heads, round_up(width, block_n)),
            )
            for first, width in _segments(self.node, name)
        ]

    def _store(self, name: str, tiles: Sequence[Val], origin: list[Val]) -> None:
        element = self.tensors[name].element
        for x, (first, width) in zip(tiles, _segments(self.node, name[0]), strict=True):
            stored = x if x.element == element else _narrowed(x.to(self.real), element)
            tile.StoreOp.create([stored, self._columns(name, first, width), *origin], axes=(1, len(origin) - 1))

    def _columns(self, name: str, first: int, width: int) -> Val:
        """Some columns of a tensor as a tensor of their own, so that a box ends where they do."""
        whole = tile.TensorOp.defining(memory := self._memory(name))
        alignment = whole.alignment if first * itemsize(memory.element) % (whole.alignment or 1) == 0 else None

        def declare() -> Val:
            offset, sizes = whole.offset + whole.strides[-1] * first, [*whole.sizes[:-1], constant(width)]
            attributes = {"name": whole.name, "alignment": alignment, "written": whole.written or None}
            return tile.TensorOp.build(memory.element, offset, sizes, whole.strides, **attributes)

        return memory if width == memory.shape[-1] else self.kernel.once((memory, first, width), declare)


def _narrowed(x: Val, element: str) -> Val:
    """Rounds to nearest, and saturates in 8 bits. An i8 has no NaN, and gets 0 for one."""
    if element != "si8":
        return saturated(x, element).to(element)
    bits, fraction = ("i64", 52) if x.element == "f64" else ("i32", 23)
    clamped = where(x.eq(x), maximum(minimum(x, 127.0), -128.0), 0.0)
    return (clamped + 1.5 * 2**fraction).bitcast(bits).to("i8")  # the sum rounds to an integer, in its low byte
