"""maskloop's speed relative to llama-server, from the results of `speed.py`: one panel for each file."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt
from comparison import ratios
from comparison.records import LLAMA
from matplotlib.patches import Patch

LABELS = {
    "extraction": "Extraction",
    "classification": "Classification,\nlong shared prompt",
    "invention": "JSON that\ncopies nothing",
    "text": "Free text",
    "prompt-512": "A prompt of 512",
    "prompt-4096": "A prompt of 4,096",
}
COLOURS = {1: "#2f81f7", 4: "#1a9e77", 16: "#d9822b"}
INK = "#7a828c"
"""The background is clear, so this must show on white and on black."""
BAR = 0.27
STYLE = {
    **dict.fromkeys(["text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"], INK),
    "font.size": 11,
    "svg.hashsalt": "maskloop",  # The same results give the same file.
}


def bars(run):
    found = {(cell["workload"], cell["clients"]): ratios.against(cell, LLAMA) for cell in run["cells"]}
    return {key: ratio for key, ratio in found.items() if ratio}


def span(ratio):
    return ratio.interval or (ratio.claimed, ratio.claimed)


def draw(axes, title, found, workloads):
    """Bars grow from 1 on a logarithmic scale, so that a loss looks as large as the same win."""
    for (workload, clients), ratio in found.items():
        beside = sorted(count for name, count in found if name == workload)
        y = workloads.index(workload) + (beside.index(clients) - (len(beside) - 1) / 2) * BAR
        low, high = span(ratio)
        axes.barh(y, ratio.claimed - 1, BAR * 0.88, left=1, color=COLOURS[clients])
        axes.hlines(y, low, high, color=INK, linewidth=1.2)
        x, shift, side = (high, 4, "left") if ratio.claimed >= 1 else (low, -4, "right")
        text = f"{ratio.claimed:.2f}\N{MULTIPLICATION SIGN}"
        axes.annotate(text, (x, y), (shift, 0), textcoords="offset points", ha=side, va="center", size=10)
    axes.axvline(1, color=INK)
    axes.set_xscale("log")
    ticks = [2.0**power for power in range(-4, 7)]
    axes.set_xticks(ticks, [f"{tick:g}\N{MULTIPLICATION SIGN}" for tick in ticks])
    axes.set_yticks(range(len(workloads)), [LABELS[name] for name in workloads])
    axes.minorticks_off()
    axes.tick_params(left=False)
    axes.spines[["left", "top", "right"]].set_visible(False)
    axes.set_title(title, size=11)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, default=Path("docs/speed.svg"), help="its suffix gives the format")
    arguments = parser.parse_args()
    runs = [json.loads(path.read_text()) for path in arguments.results]
    panels = [bars(run) for run in runs]
    if not all(panels):
        parser.error("each file needs results of both maskloop and llama-server")
    workloads = [name for name in LABELS if any(name == workload for panel in panels for workload, _ in panel)]
    ends = [1, *(end for panel in panels for ratio in panel.values() for end in span(ratio))]
    margin = max(max(ends) / min(ends), 2) ** 0.22

    plt.rcParams.update(STYLE)
    figure, grid = plt.subplots(1, len(runs), figsize=(9, 4.8), sharey=True, squeeze=False, layout="constrained")
    for axes, run, panel in zip(grid[0], runs, panels, strict=True):
        draw(axes, Path(run["model"]).name + (f", {run['quantize']} bits" if run["quantize"] else ""), panel, workloads)
        axes.set(xlim=(min(ends) / margin, max(ends) * margin), ylim=(len(workloads) - 0.5, -0.5))
    figure.suptitle("maskloop's speed relative to llama-server (left of the line, maskloop is slower)", size=12)
    counts = sorted({clients for panel in panels for _, clients in panel})
    keys = [Patch(color=COLOURS[count], label=f"{count} client{'s' * (count > 1)}") for count in counts]
    keys.append(plt.Line2D([], [], color=INK, linewidth=1.2, label="95% interval"))
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    figure.savefig(arguments.out, transparent=True, metadata={"Date": None})


if __name__ == "__main__":
    main()
