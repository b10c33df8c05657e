"""The status that every view of the labelling page shows: the counts, the classes, the accuracy and the notices."""

from collections import Counter
from typing import Any

from fewshot_gp.api.shares import Shares
from fewshot_gp.labelling.results import Results
from fewshot_gp.labelling.session import Session
from fewshot_gp.labelling.state import Record

_CURVE_POINTS = 200


def status_of(session: Session, results: Results) -> dict[str, Any]:
    """Return the state of the labelling as a JSON-serialisable dictionary.

    `step` changes whenever the labels do, `photos` whenever the folder does, and `fits` whenever the model does.
    `sequence` rises with each call, so that the browser can ignore a response that arrives out of order.
    """
    with session.lock:
        session.look_at_file()
        now = session.snapshot
        fitter = session.fitter
        counts = Counter(now.record(photo).label for photo in now.labelled)
        curve = session.store.curve
        return {
            "sequence": next(session.sequence),
            "step": now.step,
            "photos": now.catalogue.number,
            "fits": fitter.fits,
            "classes": [{"name": name, "digit": digit, "count": counts[name]} for name, digit in now.classes.items()],
            "shares": _shares(fitter.estimate.shares),
            "total": len(now.catalogue.photos),
            "labelled": len(now.labelled),
            "skipped": len(now.skipped),
            "replaced": len(now.replaced),
            "unmatched": len(now.unmatched),
            "left_out": len(now.catalogue.left_out),
            "calibrated": len({*counts, *now.earlier_names.values()}) == len(now.classes) > 1,
            "interval": fitter.estimate.interval,
            "stopped_helping": fitter.estimate.stopped_helping,
            "is_current": fitter.estimate.inputs is fitter.wanted,
            "failure": fitter.failure,
            "curve": curve[:: -(1 + len(curve) // _CURVE_POINTS)][::-1],
            "file_problem": session.file_problem,
            "folder_problem": session.folder_problem,
            "notices": [
                {"id": notice.id, "text": notice.text, "step": notice.step, "has_overruled": bool(notice.overruled)}
                for notice in session.notices.current()
            ],
            "saved": results.saved(),
        }


def _shares(found: Shares | None) -> list[dict[str, Any]]:
    if found is None:
        return []
    columns = zip(found.classes, found.shares.tolist(), found.low.tolist(), found.high.tolist(), strict=True)
    return [{"name": name, "share": share, "low": low, "high": high} for name, share, low, high in columns]


def why_unmatched(session: Session, record: Record) -> str:
    """Return why a row of the label file has no photo in the pile."""
    if not (session.store.file.path.parent / record.path).is_file():
        return "There is no such file."
    if session.store.is_own(record.path):
        return "The file is unreadable or left out."
    return "The file lies outside this pile."
