"""Draws likelihood.png: the logistic-softmax likelihood against softmax, as the temperature changes."""

from pathlib import Path

import torch
from matplotlib.figure import Figure

from fewshot_gp.models.cdkt.likelihood import log_likelihood

COLOURS = {1.0: "#0072B2", 0.5: "#009E73", 0.2: "#D55E00"}
BASELINES = {
    -2.0: "$f_2 = f_3 = -2$: as τ falls, the two agree",
    0.0: "$f_2 = f_3 = 0$: logistic-softmax stops at 1/2",
    1.0: "$f_2 = f_3 = 1$: as τ falls, it tends to a tie",
}

figure = Figure(figsize=(10.5, 3.4), layout="constrained")
own = torch.linspace(-4, 4, 401)
panels = figure.subplots(1, len(BASELINES), sharey=True)
for axes, (baseline, title) in zip(panels, BASELINES.items(), strict=True):
    latents = torch.stack([own, torch.full_like(own, baseline), torch.full_like(own, baseline)], -1)
    for tau, colour in COLOURS.items():
        axes.plot(own, log_likelihood(latents, tau).exp()[:, 0], color=colour, label=f"logistic-softmax, τ = {tau:g}")
        axes.plot(own, (latents / tau).softmax(-1)[:, 0], "--", color=colour, lw=1, label=f"softmax, τ = {tau:g}")
    axes.set_title(title, fontsize=10)
    axes.set_xlabel("$f_1$")
    axes.spines[["top", "right"]].set_visible(False)
panels[0].set_ylabel("$p(y = 1 \\mid f)$ among 3 classes")
figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
figure.savefig(Path(__file__).with_suffix(".png"), dpi=110)
