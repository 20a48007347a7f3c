"""A bar chart of speed-ups, as SVG."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path

_COLOURS = ("#1f6fb2", "#e08a1e")
_GROUP_HEIGHT = 0.8


def save_chart(path: Path, title: str, speed_ups: Mapping[str, Mapping[str, float]]) -> None:
    """`speed_ups[model][peer]`. A peer that cannot run a model has no bar there."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    peers = list(dict.fromkeys(peer for row in speed_ups.values() for peer in row))
    with rc_context({"text.parse_math": False, "svg.hashsalt": "litekiln"}):
        figure = Figure((7.5, 1.5 + 0.2 * len(peers) * len(speed_ups)), layout="constrained")
        axes, height = figure.subplots(), _GROUP_HEIGHT / len(peers)
        for place, peer in enumerate(peers):
            ratios = [row.get(peer, math.nan) for row in speed_ups.values()]
            positions = [row + (place + 0.5) * height - _GROUP_HEIGHT / 2 for row in range(len(ratios))]
            bars = axes.barh(positions, ratios, height, color=_COLOURS[place], label=f"against {peer}")
            axes.bar_label(bars, fmt="%.1fx", padding=2, fontsize=8)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.axvline(1, color="0.3", linewidth=0.8, linestyle="--")
        axes.set_yticks(range(len(speed_ups)), list(speed_ups))
        axes.set(title=title, xlabel="times as fast, on a log scale; the dashed line is equal speed")
        axes.set_ylim(len(speed_ups) - 0.5, -0.5)
        axes.margins(x=0.1)
        axes.set_xlim(left=0.5)
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside lower center", ncols=len(peers), frameon=False)
        figure.savefig(path, format="svg", metadata={"Date": None})
