"""Regenerate the README's chart, docs/speed.svg, from the training table in docs/benchmarks.md."""

from pathlib import Path

import numpy as np
from matplotlib import pyplot

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
COLORS = {
    "scikit-learn": "#c9c9c9",
    "PyTorch": "#a0a0a0",
    "torch.compile": "#707070",
    "JAX": "#e8a33d",
    "polymlp": "#2166ac",
}
BAR_WIDTH = 0.17


def read_training_table():
    """Return the page's first table from fit.py, as a dict from column name to cells."""
    page = (DOCS_DIRECTORY / "benchmarks.md").read_text(encoding="utf-8")
    table_start = page.index("| workload | polymlp")
    lines = page[table_start:].partition("\n\n")[0].splitlines()
    header, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return dict(zip(header, zip(*rows)))


def main():
    table = read_training_table()
    step_times = {
        name: np.array([float(cell.replace(",", "")) for cell in table[name]]) for name in COLORS
    }
    baseline_times = np.min([step_times[name] for name in COLORS if name != "polymlp"], axis=0)
    peak_fractions = [cell.partition("(")[2].rstrip(")") for cell in table["GFLOP/s (of peak)"]]
    tick_labels = [
        f"{workload}\n{fraction} of peak"
        for workload, fraction in zip(table["workload"], peak_fractions)
    ]
    tick_positions = np.arange(len(tick_labels))

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, ax = pyplot.subplots(figsize=(8, 2.6), layout="constrained")
    for index, (name, color) in enumerate(COLORS.items()):
        positions = tick_positions + (index - len(COLORS) // 2) * BAR_WIDTH
        speedups = baseline_times / step_times[name]
        bars = ax.bar(positions, speedups, BAR_WIDTH, color=color, label=name)
        if name == "polymlp":
            ax.bar_label(bars, fmt="%.1f×")
    ax.set_xticks(tick_positions, tick_labels)
    ax.set_ylabel("speed (fastest baseline = 1)")
    ax.set_title("Training on two CPU cores", loc="left")
    ax.spines[["top", "right"]].set_visible(False)
    ax.margins(y=0.2)
    ax.legend(frameon=False, ncols=len(COLORS), loc="upper right", columnspacing=1, handlelength=1)
    figure.savefig(DOCS_DIRECTORY / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
