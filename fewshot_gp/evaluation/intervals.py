"""A 90% interval for each accuracy of a test, and each class's recall."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from fewshot_gp.calibration.intervals import balanced, of_share

_NINETY = 1.645 / 1.96


class Recall(NamedTuple):
    label: int
    right: int
    rows: int
    low: float
    high: float


def recalls(curves: Mapping[str, Any], independent: float = 1.0) -> list[Recall]:
    """Of each class that was tested, the worst first. `independent` is the share of the rows that count."""
    rows, right = Counter[int](), Counter[int]()
    for label, predicted, count in curves.get("confusion", []):
        rows[int(label)] += int(count)
        right[int(label)] += int(count) * (label == predicted)
    found = [Recall(label, right[label], n, *of_share(right[label] / n, independent * n)) for label, n in rows.items()]
    return sorted(found, key=lambda x: (x.right / x.rows, x.label))


def intervals(metrics: Mapping[str, float], curves: Mapping[str, Any], independent: float = 1.0) -> dict[str, float]:
    """`NAME_low` and `NAME_high` for each accuracy. Those of `accuracy` are for any `balanced_accuracy`."""
    if "accuracy" not in metrics:
        return {}
    rows, found, more = independent * sum(curves["reliability"][0]), {}, {}
    counts = {"accuracy": rows, "zero_shot_accuracy": rows, "accuracy_answered": rows * (1 - metrics["abstained"])}
    for stage in (key.removesuffix("/matched") for key in metrics if key.endswith("/matched")):
        counts[f"{stage}/accuracy"] = metrics[f"{stage}/matched"] * sum(curves[f"{stage}/confidence"])
    for name, value in ((name, metrics[name]) for name in counts if name in metrics):
        found[name] = of_share(value, counts[name])
        if half := _NINETY * metrics.get("accuracy_ci95", 0):  # An episode's queries are not independent.
            found[name] = max(0, value - half), min(1, value + half)
    if classes := recalls(curves):
        more["balanced_accuracy"], worth = balanced([x.right for x in classes], [x.rows for x in classes])
        found["accuracy"] = of_share(more["balanced_accuracy"], independent * worth)
    return more | {
        f"{name}_{end}": x for name, ends in found.items() for end, x in zip(("low", "high"), ends, strict=True)
    }
