"""Lowers block-sparse masks, FlexAttention's and attncc's, to mask mods."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as flex

from attncc.core.errors import ArgumentError, ArgumentTypeError
from attncc.core.options import LENGTHS, PAGE_TABLES
from attncc.core.variant import MAX_DIM
from attncc.dialects.graph.attention import score_shape
from attncc.frontend.block_masks import BlockMask, ModMask
from attncc.frontend.closures import Closure, check_closure, closure_of
from attncc.frontend.numbers import Constant

from .static_args import Options

MaskMod = Callable[..., Any]
_ANY_LENGTH = 1 << 30  # the block size of PyTorch's mask that keeps everything
_LISTS = ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices")
_TILE_FIELDS = frozenset(flex.BlockMask.__annotations__) - {"seq_lengths", "BLOCK_SIZE", "mask_mod"}
_TABLES: WeakKeyDictionary[flex.BlockMask, tuple[Any, list[Any], list[Tensor]]] = WeakKeyDictionary()


def _lists_of(mask: flex.BlockMask) -> list[Tensor]:
    return [x for x in (getattr(mask, name) for name in _LISTS) if x is not None]


def _versions(values: Iterable[Any]) -> list[int]:
    return [x._version for x in values if isinstance(x, Tensor) and not x.is_inference()]


class _BlockIndices(NamedTuple):
    """PyTorch's mask for a mod, with a copy of its lists, their versions and those of the mod's tensors."""

    mask: flex.BlockMask
    copies: list[Tensor]
    versions: list[int]
    mod_versions: list[int]


class LazyBlockMask(flex.BlockMask):
    """A mask mod and its sizes. The kernel finds the non-empty blocks, so PyTorch's index lists are built on demand.

    Once those lists are edited they take effect, as in any PyTorch `BlockMask`.
    """

    from_kv_blocks = flex.BlockMask.from_kv_blocks
    _listed: _BlockIndices | None = None

    def __init__(
        self,
        mask_mod: MaskMod,
        sizes: tuple[int, ...],
        block_size: tuple[int, int],
        device: Any,
        listing: Options,
        closure: Closure | None,
    ) -> None:
        self.mask_mod, self.seq_lengths, self.BLOCK_SIZE = mask_mod, sizes[2:], block_size
        self._batch, self._device, self._listing = sizes[:2], device, listing
        self._closure = closure

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self._batch, *self.seq_lengths)

    def check_mod(self) -> None:
        check_closure(self.mask_mod, self._closure)

    def _mod_versions(self) -> list[int]:
        return _versions(self._closure.values.values()) if self._closure else []

    def may_be_edited(self) -> bool:
        """Under torch.compile, only the device can tell whether lists that were handed out have changed."""
        if any(name in self.__dict__ for name in _LISTS):
            return True
        if self._listed is None or torch.compiler.is_compiling():
            return self._listed is not None
        lists = _lists_of(self._listed.mask)
        if lists[0].is_cpu:  # NumPy may share them, and counts no versions
            return not all(map(torch.equal, lists, self._listed.copies))
        return _versions(lists) != self._listed.versions

    def is_unedited(self) -> Tensor | None:
        """Compares the lists with their copies, as one bool on the device. None if a list has been replaced."""
        if self._listed is None or any(name in self.__dict__ for name in _LISTS):
            return None
        pairs = zip(_lists_of(self._listed.mask), self._listed.copies, strict=True)
        return torch.stack([(now == then).all() for now, then in pairs]).all()

    def _remade(self, lengths: tuple[int, ...], device: Any) -> LazyBlockMask:
        sizes = (*self._batch, *lengths)
        return LazyBlockMask(self.mask_mod, sizes, self.BLOCK_SIZE, device, self._listing, self._closure)

    def to(self, device: Any) -> flex.BlockMask:
        return super().to(device) if self.may_be_edited() else self._remade(self.seq_lengths, device)

    def _adjust(self, new_q_len: int, new_kv_len: int) -> flex.BlockMask:
        if self.may_be_edited():
            return super()._adjust(new_q_len, new_kv_len)
        return self._remade((new_q_len, new_kv_len), self._device)

    def _list(self) -> _BlockIndices:
        self.check_mod()
        device = self._device if self._device is not None else torch.accelerator.current_accelerator(True) or "cpu"
        arguments = (self.mask_mod, *self.shape, device, self.BLOCK_SIZE)
        if torch.compiler.is_compiling():
            mask = flex.create_block_mask(*arguments, **self._listing)
            return _BlockIndices(mask, [x.clone() for x in _lists_of(mask)], [0] * len(_lists_of(mask)), [])
        with torch.inference_mode(False), torch.no_grad():  # so that the lists count their versions
            lists = _lists_of(mask := flex.create_block_mask(*arguments, **self._listing))
            return _BlockIndices(mask, [x.clone() for x in lists], _versions(lists), self._mod_versions())

    def _is_stale(self, listed: _BlockIndices) -> bool:
        if torch.compiler.is_compiling() or self._mod_versions() == listed.mod_versions:
            return False
        return not self.may_be_edited()

    def __getattr__(self, name: str) -> Any:
        if name not in _TILE_FIELDS:
            raise AttributeError(f"'BlockMask' object has no attribute {name!r}")
        if self._listed is None or self._is_stale(self._listed):
            self._listed = self._list()
        return getattr(self._listed.mask, name)


def _size(name: str, x: Any, least: int) -> int:
    if isinstance(x, bool) or not (isinstance(x, int) or hasattr(x, "__index__")):
        raise ArgumentTypeError(f"{name} was {x!r:.60}; it must be an integer")
    if not least <= x <= MAX_DIM:
        raise ArgumentError(f"{name} was {x}; it must be from {least} to {MAX_DIM}")
    return x if isinstance(x, (int, torch.SymInt)) else int(x)


def create_block_mask(
    mask_mod: MaskMod,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: Any = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
    separate_full_blocks: bool = True,
    compute_dq_write_order: bool = False,
    dq_kv_order: bool = True,
) -> flex.BlockMask:
    """A PyTorch `BlockMask` that means exactly `mask_mod`, over the values that its tensors hold at each call.

    It computes nothing. The arguments from `device` on apply to its lists of tiles, which are made only if read.
    """
    if not callable(mask_mod):
        raise ArgumentTypeError(f"mask_mod was {type(mask_mod).__name__}; it must be a function of (b, h, i, j)")
    pair = BLOCK_SIZE if isinstance(BLOCK_SIZE, (tuple, list)) else (BLOCK_SIZE, BLOCK_SIZE)
    if len(pair) != 2:
        raise ArgumentError(f"BLOCK_SIZE was {BLOCK_SIZE!r:.60}; it must be an integer or a pair of them")
    batch = (1 if B is None else _size("B", B, 0), 1 if H is None else _size("H", H, 0))
    sizes = (*batch, _size("Q_LEN", Q_LEN, 0), _size("KV_LEN", KV_LEN, 0))
    # Older versions of PyTorch lack the last three, so each is passed on only if it is not the default.
    listing: Options = {"_compile": True} if _compile else {}
    if not separate_full_blocks:
        listing["separate_full_blocks"] = False
    if compute_dq_write_order:
        listing.update(compute_dq_write_order=True, dq_kv_order=dq_kv_order)
    block_size = (_size("BLOCK_SIZE", pair[0], 1), _size("BLOCK_SIZE", pair[1], 1))
    return LazyBlockMask(mask_mod, sizes, block_size, device, listing, closure_of(mask_mod))


def _table(counts: Tensor, indices: Tensor, columns: int) -> Tensor:
    """Bool [B, H, rows, columns + 1]. The last column takes the entries that are not in use."""
    used = (torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]) & (indices >= 0)
    places = torch.where(used, indices, columns).clamp(max=columns).long()
    table = places.new_zeros((*places.shape[:-1], columns + 1), dtype=torch.bool).scatter(-1, places, True)
    return table.reshape((1,) * (4 - table.ndim) + table.shape)


def _tables(mask: flex.BlockMask, columns: int) -> list[Tensor]:
    """Dense tables of the partial blocks, and of the full blocks if any. They are cached until the lists change."""
    lists = _lists_of(mask)
    unseen_changes = (
        torch.compiler.is_compiling()
        or any(type(x) is not Tensor or x.is_inference() for x in lists)
        or lists[0].is_cpu  # NumPy may share them, and counts no versions
        or (lists[0].is_cuda and torch.cuda.is_current_stream_capturing())
    )
    if unseen_changes:
        return [_table(lists[n], lists[n + 1], columns) for n in range(0, len(lists), 2)]
    state = (columns, torch.is_inference_mode_enabled(), [(id(x), x._version) for x in lists])
    if mask not in _TABLES or _TABLES[mask][0] != state:
        _TABLES[mask] = (state, lists, [_table(lists[n], lists[n + 1], columns) for n in range(0, len(lists), 2)])
    return _TABLES[mask][2]


def _listed_mod(mask: flex.BlockMask, queries: int, keys: int) -> MaskMod:
    """As in PyTorch's kernels, a full tile is kept whole, and a partial one where the mod keeps it."""
    mask_mod, (height, width) = mask.mask_mod, mask.BLOCK_SIZE
    if getattr(mask_mod, "__name__", "") == "_sliced_mask_mod_error":
        raise ArgumentError("block_mask is a slice, which has no mask_mod; set one that counts from the slice's start")
    if mask.kv_indices.shape[-2] * height < queries:
        raise ArgumentError(
            f"block_mask has {mask.kv_indices.shape[-2]} rows of {height} queries; it must cover all {queries}"
        )
    tables = _tables(mask, (keys + width - 1) // width)

    by_batch, by_head = (1 if size > 1 else 0 for size in tables[0].shape[:2])  # an axis of one element broadcasts

    def keep(b: Any, h: Any, i: Any, j: Any) -> Any:
        tile = (b * by_batch, h * by_head, i // _folded(height), j // _folded(width))
        partial = tables[0][tile]
        if mask_mod is not flex.noop_mask:  # what it reads in the other tiles does not count
            partial = torch.where(partial, partial & mask_mod(b, h, i, j), False)
        return partial | tables[1][tile] if len(tables) > 1 else partial

    return keep


def _lazy_mod(mask: LazyBlockMask, queries: int, keys: int) -> MaskMod:
    mask.check_mod()
    if not mask.may_be_edited():
        return mask.mask_mod
    mask_mod, listed = mask.mask_mod, _listed_mod(mask, queries, keys)
    is_unedited = mask.is_unedited() if torch.compiler.is_compiling() else None
    if is_unedited is None:
        return listed
    return lambda b, h, i, j: torch.where(is_unedited, mask_mod(+b, +h, +i, +j), listed(b, h, i, j))


def _folded(size: int) -> Any:
    return size if torch.compiler.is_dynamo_compiling() else Constant(size)


def _check_sizes(built_for: dict[int, int], scores: tuple[Any, ...]) -> None:
    for axis, size in built_for.items():
        if scores[axis] != size:
            name = ("B", "H", "Q_LEN", "KV_LEN")[axis]
            raise ArgumentError(f"block_mask was built for {name} = {size}, but {name} is {scores[axis]}")


def _score_shape(q: Tensor, k: Tensor, v: Tensor, options: Options) -> tuple[Any, ...]:
    if q.ndim == k.ndim == v.ndim == 4 and options.get("page_table_k") is None:
        return (*q.shape[:3], k.shape[2])
    shapes = {"q": tuple(q.shape), "k": tuple(k.shape), "v": tuple(v.shape)}
    for name in LENGTHS + PAGE_TABLES:
        if (x := options.get(name)) is not None:
            shapes[name] = (len(x),) if isinstance(x, (tuple, list)) else tuple(x.shape)
    for name, x, side in (("q", q, "q"), ("k", k, "kv"), ("v", v, "kv")):
        if x.ndim != 4 and (x.ndim != 3 or f"cu_seq_len_{side}" not in shapes):
            forms = f"[batch, heads, seq, dim], or [tokens, heads, dim] with cu_seq_len_{side}"
            raise ArgumentError(f"{name} has shape {shapes[name]}; it must be {forms}")
    return score_shape(shapes)


def lower_block_mask(q: Tensor, k: Tensor, v: Tensor, options: Options) -> None:
    """Leaves in `options` a tensor of tile bits, or a `mask_mod` that includes the block mask."""
    mask = options["block_mask"]
    if isinstance(mask, ModMask):
        _check_sizes(mask.built_for(q.ndim == 3, k.ndim == 3), _score_shape(q, k, v, options))
        check_closure(mask.mask_mod, mask.closure)
        keep = mask.mask_mod
    elif isinstance(mask, flex.BlockMask):
        scores, shape = _score_shape(q, k, v, options), (1, 1, *mask.shape)[-4:]
        has_lengths = mask.BLOCK_SIZE[0] != _ANY_LENGTH
        binding = (shape[0] != 1, shape[1] != 1, has_lengths and q.ndim == 4, has_lengths and k.ndim == 4)
        _check_sizes({axis: shape[axis] for axis in range(4) if binding[axis]}, scores)
        keep = (_lazy_mod if isinstance(mask, LazyBlockMask) else _listed_mod)(mask, *scores[2:])
    else:
        options["block_mask"] = mask.bits if isinstance(mask, BlockMask) else mask
        return
    del options["block_mask"]
    other = options.get("mask_mod")
    if other is not None and not callable(other):
        raise ArgumentTypeError(f"mask_mod was {type(other).__name__}; it must be a function of (b, h, i, j)")
    # The first mod gets copies, which it may change in place.
    options["mask_mod"] = keep if other is None else lambda b, h, i, j: keep(+b, +h, +i, +j) & other(b, h, i, j)
