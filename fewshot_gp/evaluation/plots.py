"""Drawing the figures of a run's report and of a comparison of runs, as PNG images."""

import base64
import io
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import MaxNLocator, PercentFormatter

# Okabe and Ito's colours, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, GREY = "#0072B2", "#D55E00", "#009E73", "#777777"
_STYLE: dict[Any, Any] = {
    "axes.prop_cycle": cycler(color=[BLUE, ORANGE, GREEN, "#CC79A7", "#E69F00", "#56B4E9", "k"]),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlepad": 9,
    "axes.titlesize": 10,
    "font.size": 9,
    "legend.frameon": False,
    "text.parse_math": False,  # A name with two dollar signs is not a formula.
}
_PANEL = (3.4, 2.9)
_CURVE_POINTS = 400
_SPREADS = {"confidence": "confidence", "uncertainty": "uncertainty (the variance's held-out rank)"}


class Margins(NamedTuple):
    """The space around each panel of a figure, in inches.

    Attributes:
        left: For the labels of the vertical axis.
        right: To the right of the panel.
        bottom: For the labels of the horizontal axis.
        top: For the title.
        legend: For a legend below all panels.
    """

    left: float = 0.7
    right: float = 0.2
    bottom: float = 0.5
    top: float = 0.1
    legend: float = 0.3


class Picture:
    """A figure of one or more panels.

    Attributes:
        png: The figure as a PNG file's bytes, once the context of `drawing` has ended.
    """

    png: bytes

    @contextmanager
    def drawing(
        self, panels: int, columns: int = 3, size: tuple[float, float] = _PANEL, margins: Margins | None = None
    ) -> Iterator[list[Axes]]:
        """Yield the axes of each panel to draw on, and render the figure into `png` afterwards.

        Args:
            panels: The number of panels.
            columns: The most panels in a row.
            size: The width and the height of a panel with its margins, in inches.
            margins: The space around each panel. With None it is measured, which takes longer than the drawing.
        """
        rows = math.ceil(panels / columns)
        columns = min(columns, panels)
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing from")  # The tables hold the same names as text.
            width = size[0] * columns
            height = size[1] * rows + (margins.legend if margins else 0)
            figure = Figure(figsize=(width, height), layout=None if margins else "constrained")
            if margins:
                across = margins.left + margins.right
                down = margins.top + margins.bottom
                figure.subplots_adjust(
                    left=margins.left / width,
                    right=1 - margins.right / width,
                    bottom=(margins.bottom + margins.legend) / height,
                    top=1 - margins.top / height,
                    wspace=across / (size[0] - across),
                    hspace=down / (size[1] - down),
                )
            yield [figure.add_subplot(rows, columns, number + 1) for number in range(panels)]
            stream = io.BytesIO()
            figure.savefig(stream, format="png", dpi=120)
        self.png = stream.getvalue()


def training_curves(series: Mapping[str, Mapping[int, float]]) -> bytes:
    """Draw each logged quantity against the step in its own panel, and return the PNG.

    Args:
        series: For each quantity's name, its values by step. A long curve is averaged over consecutive steps.
    """
    picture = Picture()
    with picture.drawing(len(series), margins=Margins(top=0.35, legend=0)) as panels:
        for axes, (name, values) in zip(panels, series.items(), strict=True):
            runs = np.array_split(np.array(sorted(values.items())), min(len(values), _CURVE_POINTS))
            steps, means = np.array([run.mean(0) for run in runs]).T
            axes.plot(steps + 1, means, marker="." if len(runs) < 40 else None, lw=1.2)
            axes.set(title=name, xlabel="step")
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    return picture.png


def reliability(diagrams: Sequence[tuple[str, Sequence[Sequence[float]]]], columns: int = 3) -> bytes:
    """Draw reliability diagrams, of accuracy against confidence, and return the PNG.

    Args:
        diagrams: For each panel, its title, and the count, mean confidence and accuracy of each of B bins, [3, B].
        columns: The most panels in a row.
    """
    lines = max(title.count("\n") + 1 for title, _ in diagrams)
    margins = Margins(left=0.55, top=0.2 + 0.18 * lines, legend=0.3 if len(diagrams) > 1 else 0.5)
    picture = Picture()
    with picture.drawing(len(diagrams), columns, margins=margins) as panels:
        for axes, (title, bins) in zip(panels, diagrams, strict=True):
            rows, confidence, accuracy = np.array(bins)
            centres = (np.arange(len(rows)) + 0.5) / len(rows)
            used = rows > 0
            axes.bar(centres, rows / rows.sum(), 0.9 / len(rows), color="#DDDDDD", label="share of images")
            axes.plot([0, 1], [0, 1], "--", color=GREY, lw=1, label="honest")
            # Wilson's interval, which stays wide for a bin of few rows that are all right or all wrong.
            n = rows[used]
            p = accuracy[used]
            middle = (n * p + 1.92) / (n + 3.84)
            half = 1.96 * np.sqrt(n * p * (1 - p) + 0.96) / (n + 3.84)
            axes.vlines(confidence[used], middle - half, middle + half, color=BLUE, alpha=0.4)
            axes.plot(confidence[used], p, "o", color=BLUE, ms=4, clip_on=False, label="measured, 95% range")
            axes.set(title=title, xlabel="confidence", ylabel="accuracy", xlim=(0, 1), ylim=(0, 1))
        _legend_below(panels[0], 3 if len(diagrams) > 1 else 2)
    return picture.png


def histograms(curves: Mapping[str, Any], outliers: str | None = None) -> bytes:
    """Draw histograms of confidence and of any uncertainty for two groups of images, and return the PNG.

    Args:
        curves: A test's arrays by name, with histograms such as `confidence_right` and `confidence_wrong`.
        outliers: The name of an outlier set, such as `ood/noise`, to compare with all test images. With None, right
            answers are compared with wrong ones.
    """
    names = [name for name in _SPREADS if f"{name}_right" in curves]
    picture = Picture()
    with picture.drawing(len(names), margins=Margins(legend=0.3 if len(names) > 1 else 0.5)) as panels:
        for axes, name in zip(panels, names, strict=True):
            right, wrong = (np.array(curves[f"{name}_{kind}"]) for kind in ("right", "wrong"))
            groups = {"right answers": right, "wrong answers": wrong}
            if outliers is not None:
                groups = {"test images": right + wrong, "outliers": np.array(curves[f"{outliers}/{name}"])}
            for (label, counts), colour in zip(groups.items(), (BLUE, ORANGE), strict=True):
                shares = counts / max(1, counts.sum())
                edges = np.linspace(0, 1, len(counts) + 1)
                axes.stairs(shares, edges, fill=True, alpha=0.5, color=colour, label=f"{label} ({counts.sum():,})")
            axes.set(xlabel=_SPREADS[name], ylabel="share of the group", xlim=(0, 1))
        _legend_below(panels[0], len(names))
    return picture.png


def risk_coverage(coverage: Sequence[float], risk: Sequence[float], chosen: tuple[float, float] | None) -> bytes:
    """Draw the error rate against the share of images that are answered, and return the PNG.

    Args:
        coverage: The shares of images that are answered, taking the most confident first.
        risk: The error rate among the answers at each share.
        chosen: The coverage and the risk of the model's own rule for abstaining, or None.
    """
    picture = Picture()
    with picture.drawing(1, size=(4.6, 2.7), margins=Margins(left=0.8, right=0.25)) as (axes,):
        axes.plot(coverage, risk, clip_on=False, label="most confident first")
        if chosen is not None:
            axes.plot(*chosen, "o", color=ORANGE, clip_on=False, label="the model's abstaining")
        top = max(0.01, *risk, chosen[1] if chosen else 0)
        axes.set(xlabel="images answered", ylabel="errors among them", xlim=(0, 1), ylim=(0, 1.05 * top))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(PercentFormatter(1))
        _legend_below(axes, 2)
    return picture.png


def learning_curve(points: Sequence[Sequence[float]], saved: tuple[float, float]) -> bytes:
    """Draw the accuracy against the number of labelled images in a class, and return the PNG.

    Args:
        points: For each refit, the number of images in a class, the accuracy, and the two ends of its interval.
        saved: The ends of the interval for the saved model, which has all the images.
    """
    shots, accuracy, low, high = np.array(points).T
    picture = Picture()
    with picture.drawing(1, size=(4.6, 2.7), margins=Margins(left=0.8, right=0.25)) as (axes,):
        axes.axhspan(*saved, color=ORANGE, alpha=0.2, lw=0, label="with all of them")
        axes.vlines(shots, low, high, color=BLUE, alpha=0.4)
        axes.plot(shots, accuracy, "o-", ms=4, clip_on=False, label="refitted on fewer")
        axes.set(xlabel="labelled images a class", ylabel="accuracy", xscale="log", ylim=(None, 1))
        axes.set_xticks(shots, [f"{count:g}" for count in shots])
        axes.minorticks_off()
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        _legend_below(axes, 2)
    return picture.png


def anomaly_scores(scores: Mapping[str, Sequence[float] | None], threshold: float) -> bytes:
    """Draw a detector's scores as rows of dots, and return the PNG.

    Args:
        scores: The scores of each of three kinds of image, by name. A kind without any gets no row.
        threshold: The score above which an image is flagged.
    """
    rows = [
        (name, own, colour) for (name, own), colour in zip(scores.items(), (GREY, BLUE, ORANGE), strict=True) if own
    ]
    picture = Picture()
    with picture.drawing(1, size=(6.4, 1.1 + 0.5 * len(rows)), margins=Margins(left=1.3)) as (axes,):
        for number, (_, own, colour) in enumerate(rows):
            jitter = np.random.default_rng(0).uniform(-0.25, 0.25, len(own))
            axes.plot(own, number + jitter, "o", ms=3.5, alpha=0.6, color=colour)
        axes.axvline(threshold, color="k", ls="--", lw=1, label="threshold")
        axes.set(xlabel="score", xlim=(0, None), ylim=(len(rows) - 0.5, -0.5))
        axes.set_yticks(range(len(rows)), [name for name, _, _ in rows])
        _legend_below(axes, 1)
    return picture.png


def data_url(png: bytes) -> str:
    """Return a figure's `png` as a data URL, for a page that holds its own pictures."""
    return "data:image/png;base64," + base64.b64encode(png).decode()


def kernel_matrix(matrix: np.ndarray) -> bytes:
    """Draw a kernel matrix as a heat map, and return the PNG.

    Args:
        matrix: The kernel between M images, [M, M]. The colours span only the entries off the diagonal, which are far
            smaller than those on it.
    """
    low, high = np.percentile(matrix[~np.eye(len(matrix), dtype=bool)] if len(matrix) > 1 else matrix, [1, 99])
    margins = Margins(left=0.02, right=0.35, bottom=0.1, top=0.15, legend=0)
    picture = Picture()
    with picture.drawing(1, size=(2.9, 2.3), margins=margins) as (axes,):
        axes.figure.colorbar(axes.imshow(matrix, vmin=low, vmax=high, interpolation="nearest"), extend="max")
        axes.set_axis_off()
    return picture.png


def accuracy_by_shots(data_sets: Mapping[str, Mapping[str, Sequence[tuple[int, float, float]]]]) -> bytes:
    """Draw the accuracy against the number of shots, with a panel for each data set, and return the PNG.

    Args:
        data_sets: By data set and then by a line's label, its points: shots, mean accuracy and standard deviation.
    """
    labels = list(dict.fromkeys(label for lines in data_sets.values() for label in lines))
    picture = Picture()
    with picture.drawing(len(data_sets), size=(4.4, 3.2 + 0.2 * len(labels))) as panels:
        handles: dict[str, Any] = {}
        for axes, (title, lines) in zip(panels, data_sets.items(), strict=True):
            for label, points in lines.items():
                number = labels.index(label)
                style: dict[str, Any] = {
                    "color": f"C{number % 7}",
                    "marker": "os^D"[number // 7 % 4],
                    "ms": 4,
                    "capsize": 2,
                }
                handles[label] = axes.errorbar(*np.array(sorted(points)).T, **style)
            ticks = sorted({point[0] for points in lines.values() for point in points})
            axes.set(title=title, xlabel="shots", ylabel="accuracy", xscale="log")
            axes.set_xticks(ticks, [str(tick) for tick in ticks])
            axes.minorticks_off()
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        panels[0].figure.legend(handles.values(), handles.keys(), loc="outside lower left")
    return picture.png


def _legend_below(axes: Axes, columns: int) -> None:
    axes.figure.legend(*axes.get_legend_handles_labels(), loc="lower center", ncols=columns)
