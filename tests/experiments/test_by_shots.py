"""The table of methods by shots."""

import csv
import json
import random
import re
import shutil
import subprocess
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from fewshot_gp.experiments.by_shots import paired
from fewshot_gp.experiments.names import METHOD_NAMES
from fewshot_gp.methods import METHODS
from fewshot_gp.report import main


def run(title, method, shots, seed, accuracy, encoders=("clip_rn50",), **settings):
    folder = Path("runs", str(len(list(Path().glob("runs/*")))))
    folder.mkdir(parents=True)
    identity = {"method": method, "seed": seed, "data.dataset": title, "data.shots": shots, "data.encoders": encoders}
    task = {"dataset": title, "title": title, "shots": shots, "encoders": encoders}
    for name, content in {
        "run": {"format_version": 1, "identity": identity | settings, "task": task, "departures": []},
        "metrics": dict.fromkeys(
            ("accuracy", "ece", "ece_raw", "nll", "brier", "set_coverage", "set_size", "fit_seconds"), accuracy
        ),
        "curves": {"format_version": 1, "reliability": [[1], [0.5], [0.5]]},
    }.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def report(*args, name="by_shots"):
    main(["runs", *args])
    rows = csv.DictReader(Path(f"report/{name}.csv").read_text(encoding="utf-8-sig").splitlines())
    return {(row["data"], row["method"]): row for row in rows}


@pytest.fixture(autouse=True)
def _no_figures(monkeypatch):
    monkeypatch.setattr("fewshot_gp.experiments.report._figures", lambda *_: {})


def test_cells_means_and_intervals_are_those_of_the_runs():
    values = np.random.default_rng(0).uniform(0.5, 0.9, (2, 2, 2, 3))
    titles, methods, shots = ["A", "B"], ["tip_adapter_f", "gp_ensemble"], [2, 16]
    for d, m, k, seed in product(*map(range, values.shape)):
        run(titles[d], methods[m], shots[k], seed, values[d, m, k, seed])
    figures, gaps = report(), report("--against", "Tip-Adapter-F", name="paired")
    assert list(figures["A", "GP ensemble"])[2:] == ["networks", "2-shot", "2-shot_std", "16-shot", "16-shot_std"]
    for title, own in zip([*titles, "Mean of 2 data sets"], [*values, values.mean(0)], strict=True):
        for k, count in enumerate(shots):
            cell = [float(figures[title, "GP ensemble"][f"{count}-shot{end}"]) for end in ("", "_std")]
            assert cell == pytest.approx([own[1, k].mean(), own[1, k].std(ddof=1)])
            gap, half = (float(gaps[title, "GP ensemble"][f"{count}-shot{end}"]) for end in ("", "_ci95"))
            assert [gap - half, gap + half] == pytest.approx(stats.ttest_rel(*own[::-1, k]).confidence_interval())
    for metric, best in (("accuracy", np.max), ("ece", np.min)):
        main(["runs", "--table_metric", metric])
        bold = re.findall(r"\*\*([\d.]+) ±", Path("report/results.md").read_text())
        expected = best(np.stack([*values, values.mean(0)]).mean(-1), 1).ravel() * (100 if best is np.max else 1)
        assert sorted(map(float, bold)) == pytest.approx(sorted(expected), abs=0.006)
    assert not Path("report/paired.csv").exists()


def test_the_paired_interval_holds_the_true_gap_as_often_as_it_says():
    draw, held = random.Random(0), 0
    for _ in range(2000):
        other = {seed: draw.gauss(0, 5) for seed in range(3)}
        found = paired("nll", {seed: x + draw.gauss(1, 0.3) for seed, x in other.items()}, other)
        held += abs(found.mean - 1) <= found.spread
    assert held / 2000 == pytest.approx(0.95, abs=0.015)


def test_a_mean_or_a_pair_is_never_taken_over_unlike_runs():
    for title, seed in product("AB", (0, 1)):
        run(title, "gda", 1, seed, 0.5 + seed / 10)
    run("A", "gp_ensemble", 1, 1, 0.9)
    run("B", "gp_ensemble", 1, 1, 0.9, **{"model.recipe": "paper"})
    run("A", "coop", 1, 7, 0.9)
    assert [method for title, method in report() if title.startswith("Mean")] == ["GDA"]
    gaps = report("--against", "gda", name="paired")
    assert gaps.keys() == {("A", "GP ensemble"), ("B", "GP ensemble (paper's recipe)")}
    assert (float(gaps["A", "GP ensemble"]["1-shot"]), gaps["A", "GP ensemble"]["1-shot_ci95"]) == (
        pytest.approx(0.3),
        "",
    )


def test_rows_name_what_sets_them_apart_and_no_more():
    for shots, method in product((1, 2), ("gda", "coop", "outsider")):
        run("A", method, shots, 0, 0.5, **{"trainer.max_epochs": shots, "data.train_crops": 10 * (method == "coop")})
    run(
        "A",
        "gda",
        1,
        0,
        0.5,
        ("clip_rn50", "hf:facebook/dinov2-small"),
        **{"trainer.max_epochs": 1, "data.train_crops": 0},
    )
    main(["runs", "--rename", "outsider", "Ours"])
    assert re.findall(r"^\| (.*?) \| (CLIP.*?) \|", Path("report/results.md").read_text(), re.M) == [
        ("GDA", "CLIP RN50"),
        ("CoOp (train crops 10)", "CLIP RN50"),
        ("Ours", "CLIP RN50"),
        ("GDA", "CLIP RN50 + DINOv2-S"),
    ]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--against", "gda"], 'Several rows are called gda. Give one of "GDA on CLIP RN50"'),
        (["--against", "Tip"], "No row is called Tip"),
        (["--against", "GDA on other"], "No other method shares"),
        (["--rename", "GDa", "x"], "No row is called GDa"),
        (["--table_metric", "eec"], "No run has the metric eec"),
    ],
)
def test_a_bad_choice_is_explained_and_writes_nothing(args, message, capsys):
    run("A", "gda", 1, 0, 0.5)
    run("A", "gda", 2, 0, 0.5, ("other",))
    with pytest.raises(SystemExit, match="1"):
        main(["runs", *args])
    assert (message in capsys.readouterr().err, Path("report").exists()) == (True, False)


def test_every_method_has_a_printable_name():
    assert METHOD_NAMES.keys() == METHODS.keys()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex and booktabs")
@pytest.mark.parametrize("packages", [r"\usepackage{booktabs, graphicx}", ""])
def test_the_latex_compiles_whatever_the_names_and_however_many(packages):
    titles = [r"50% & $_\input{x} #1^~", "[é] 写真 ą 🐦", "*", *map(str, range(30))]
    for title, method, seed in product(titles, ("ens_lp_zero_shot", "[my_method]"), (0, 1)):
        run(title, method, 1, seed, 0.5 + seed / 10)
    main(["runs", *(f"absent_τ {'and long ' * 9}{n}" for n in range(40)), "--against", "Ens-LP†"])
    Path("paper.tex").write_text(
        rf"\documentclass{{article}}{packages}\begin{{document}}\input{{report/results}}\end{{document}}"
    )
    done = subprocess.run(["pdflatex", "-halt-on-error", "paper"], capture_output=True, input=b"", check=False)
    printed = done.stdout.decode(errors="replace")
    assert (done.returncode, "Float too large" in printed) == (0, False), printed[-1500:]
    assert not packages or "Overfull" not in printed
