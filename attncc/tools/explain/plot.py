"""Draws each attention node's skipped, partial and full tiles, and the graph's place under the roofline."""

from __future__ import annotations

import textwrap
from typing import Any

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from .report import Work
from .roofline import PEAKS
from .tiles import TileCounts

_COLOURS = {"skipped": "#f0f0f0", "partial": "#f2a541", "full": "#1f5f99"}  # in the order of `TileCounts.kinds`
_MOST_RULED, _MOST_DRAWN = 64, 2048  # tiles along a side


def _say(axes: Any, text: str) -> None:
    axes.text(0.5, 0.5, textwrap.fill(text, 44), ha="center", va="center", transform=axes.transAxes, parse_math=False)


def _tiles(axes: Any, counts: TileCounts | str) -> None:
    if isinstance(counts, str) or not counts.kinds.size:
        _say(axes, f"The tiles are not drawn: {counts if isinstance(counts, str) else 'there are none'}")
        axes.set_axis_off()
        return
    (rows, keys), (blocks, tiles) = counts.tile, counts.kinds.shape
    shown = counts.kinds[:: -(-blocks // _MOST_DRAWN), :: -(-tiles // _MOST_DRAWN)]
    colours, extent = ListedColormap(list(_COLOURS.values())), (0, tiles * keys, blocks * rows, 0)
    axes.imshow(shown, colours, vmin=0, vmax=2, extent=extent, aspect="auto", interpolation="nearest")
    if max(blocks, tiles) <= _MOST_RULED:
        axes.hlines(np.arange(blocks) * rows, 0, tiles * keys, color="white", linewidth=0.5)
        axes.vlines(np.arange(tiles) * keys, 0, blocks * rows, color="white", linewidth=0.5)
    axes.set(title=f"Tiles of {rows} x {keys}, in the first head", xlabel="key", ylabel="query")
    patches = [
        Patch(facecolor=colour, edgecolor="grey", label=f"{int((counts.kinds == number).sum()):,} {kind}")
        for number, (kind, colour) in enumerate(_COLOURS.items())
    ]
    axes.legend(handles=patches, ncols=3, loc="upper center", bbox_to_anchor=(0.5, -0.12), frameon=False)


def _roofline(axes: Any, target: str, work: Work) -> None:
    peak, intensity = PEAKS.get(target), work.operations / max(work.moved, 1)
    if peak is None or not intensity:
        why = f"{target} stands for no one chip" if intensity else "nothing is multiplied"
        _say(axes, f"No roofline is drawn: {why}. The graph does {intensity:.3g} FLOP for each byte.")
        axes.set_axis_off()
        return
    ridge = 1000 * peak.tflops / peak.gigabytes_per_second
    places = np.array([min(intensity, ridge) / 10, ridge, max(intensity, ridge) * 10])
    rate = peak.tflops * min(intensity / ridge, 1)
    roof = f"{peak.tflops} TFLOP/s, {peak.gigabytes_per_second} GB/s"
    axes.loglog(places, peak.tflops * np.minimum(places / ridge, 1), color="black", label=roof)
    floor = f"this graph, at best {work.operations / rate / 1e6:,.1f} µs"
    axes.plot(intensity, rate, "o", color=_COLOURS["partial"], markersize=9, label=floor)
    axes.set(title=f"Roofline of an {peak.product}", xlabel="FLOP for each byte", ylabel="TFLOP/s")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")


def draw(target: str, work: Work) -> Figure:
    figure = Figure(figsize=(5.5 * (len(work.tiles) + 1), 5), layout="constrained")
    *panels, last = figure.subplots(1, len(work.tiles) + 1, squeeze=False)[0]
    for axes, counts in zip(panels, work.tiles, strict=True):
        _tiles(axes, counts)
    _roofline(last, target, work)
    return figure
