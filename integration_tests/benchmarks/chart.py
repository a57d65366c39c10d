"""Draws the manual's chart from `speed.py --json` files.

python -m integration_tests.benchmarks.chart OUT.svg JAX.json TF.json
"""

import json
import statistics
import sys
from pathlib import Path

from matplotlib import pyplot, ticker

from .ratios import speedup

AGAINST = {"stock": ("stock Keras", "#2a6fb0"), "hand_tuned": ("hand-tuned Keras", "#e08a2e")}

target, *sources = sys.argv[1:]
results = {k: v for source in sources for k, v in json.loads(Path(source).read_text()).items()}
figure, panels = pyplot.subplots(
    1, len(results), figsize=(9, 3.4), sharex=True, sharey=True, squeeze=False
)
for panel, (backend, runs) in zip(panels[0], results.items(), strict=True):
    models = runs["fit arrays"]
    for offset, (who, (label, colour)) in zip((-0.2, 0.2), AGAINST.items(), strict=True):
        ratios = [speedup(timings, who) for timings in models.values()]
        ratios.append(statistics.geometric_mean(ratios))
        places = [row + offset for row in range(len(ratios))]
        bars = panel.barh(places, [r - 1 for r in ratios], 0.38, left=1, color=colour, label=label)
        panel.bar_label(bars, [f"{ratio:.1f}" for ratio in ratios], padding=2, fontsize=8)
    panel.set(title=backend, xscale="log", xlim=(0.4, 45), xlabel="times as fast in fit")
    panel.set_yticks(range(len(ratios)), [*models, "geometric mean"])
    panel.set_xticks([0.5, 1, 2, 5, 10, 20])
    panel.xaxis.set_major_formatter(ticker.ScalarFormatter())
    panel.spines[["top", "right"]].set_visible(False)
panels[0][0].invert_yaxis()
panels[0][-1].legend(title="against", frameon=False, loc="center right")
figure.tight_layout()
figure.savefig(target, metadata={"Date": None} if target.endswith(".svg") else None)
