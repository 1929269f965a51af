"""Draws a run: the grid's rates by length, and every other suite's speedups."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

from .results import OURS, BenchRow, by_suite, speedups

_COLUMNS = 3
_GRID_CASE = re.compile(r"(\w+) B\d+ H\d+ S(\d+) (D\d+)")
_LEAST_BARS = 6  # a panel has room for so many
_MOST_BARS = 12


def _rates(axes: Any, points: Sequence[tuple[int, BenchRow]]) -> None:
    names = dict.fromkeys(name for _, row in points for name in row.results)
    for colour, name in enumerate(names):
        for causal in (False, True):
            found = [(n, row.results.get(name)) for n, row in points if row.causal == causal]
            if line := sorted((n, x.tflops) for n, x in found if x and x.tflops):
                style = {"color": f"C{colour}", "linewidth": 2 if name == OURS else 1, "markersize": 3}
                axes.plot(*zip(*line, strict=True), "o--" if causal else "o-", label=name + " causal" * causal, **style)
    lengths = sorted({length for length, _ in points})
    axes.set_xscale("log", base=2)
    axes.set_xticks(lengths, map(str, lengths))
    axes.set(xlabel="sequence length", ylabel="TFLOP/s", ylim=(0, None))
    axes.grid(alpha=0.3)
    if axes.lines:
        axes.legend(fontsize=7, ncols=len(names), loc="lower right", columnspacing=0.8)


def _labelled(ran: Sequence[tuple[float, BenchRow]]) -> list[tuple[float, str]]:
    """Labels leave out the words that the whole suite shares. A row that has a name is labelled by that alone."""
    words = [row.case.partition(":")[0].replace(",", "").split() for _, row in ran]
    shared = set(words[0]).intersection(*words) if len(ran) > 1 else set()
    return [(x, " ".join(w for w in own if w not in shared) or "plain") for (x, _), own in zip(ran, words, strict=True)]


def _bars(axes: Any, ran: Sequence[tuple[float, str]]) -> None:
    values, labels = zip(*ran, strict=True)
    bars = axes.barh(range(len(ran)), values, color=["C0" if x >= 1 else "C3" for x in values])
    axes.bar_label(bars, fmt="%.2f", fontsize=7, padding=2)
    axes.set_yticks(range(len(ran)), labels, fontsize=7)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="speedup", xlim=(0, 1.15 * max(*values, 1)), ylim=(max(len(ran), _LEAST_BARS) - 0.4, -0.6))


def draw(machine: Mapping[str, str], rows: Sequence[BenchRow]) -> Figure:
    panels: dict[str, tuple[Any, list[Any]]] = {}
    for suite, own in sorted(by_suite(rows).items(), key=lambda item: not item[0].startswith("grid")):
        if suite.startswith("grid"):
            for row in own:
                if found := _GRID_CASE.search(row.case):
                    panels.setdefault(f"{suite}, {found[1]} {found[3]}", (_rates, []))[1].append((int(found[2]), row))
        elif baselines := speedups(own):
            outside = [name for name in baselines if not name.startswith(("ours", "deterministic"))]
            for baseline in outside[:1] or list(baselines)[:1]:
                for start in range(0, len(baselines[baseline]), _MOST_BARS):
                    title = f"{suite}, against {baseline}" + (f", from row {start + 1}" if start else "")
                    panels[title] = (_bars, _labelled(baselines[baseline])[start : start + _MOST_BARS])
    height = max(1, math.ceil(len(panels) / _COLUMNS))
    figure = Figure(figsize=(5 * _COLUMNS, 2.9 * height + 0.4), layout="constrained")
    for number, (title, (paint, points)) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(height, _COLUMNS, number)
        axes.set_title(title, fontsize=10, parse_math=False)
        paint(axes, points)
    figure.suptitle(", ".join(f"{key} {value}" for key, value in machine.items()), fontsize=9, parse_math=False)
    return figure
