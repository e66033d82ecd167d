"""What `Deployment.to_dict` holds, as text for the terminal and as an HTML page."""

from collections.abc import Iterator
from dataclasses import replace

from branchify._utils.text import Table, counted, visible
from branchify.metrics.wording import TITLES, number, percent
from branchify.report import tables
from branchify.report.charts import Axis, Chart, Series
from branchify.report.page import rendered
from branchify.report.summary import promises, why_nothing_is_accepted
from branchify.report.tables import Document

_IN_PERCENT = ("accuracy", "agreement")
_FIRST_MODEL = "Your first model"


def summary_of(document: Document) -> str:
    calibration = document["calibration"]
    parts = [
        _candidates(document),
        visible(f"Chose {document['chosen']['name']}. {document['reason']}"),
        _beside_the_first(document),
        "\n".join(_promises(document)),
        tables.accepted_by_risk(calibration) if calibration else None,
        visible(f"Wrote {document['out']}, and the report {document['report']}"),
    ]
    return "\n\n".join(str(part) for part in parts if part)


def page_of(document: Document) -> bytes:
    calibration = document["calibration"]
    return rendered(
        "deployment.html",
        document=document,
        advice=why_nothing_is_accepted(calibration) if calibration else "",
        headlines=list(_headlines(document)),
        charts=[
            _against_time(document),
            *([_by_risk(calibration)] if calibration and calibration["accepted_by_risk"] else []),
        ],
        beside=_beside_the_first(document),
        candidates=_candidates(document),
        exits=_exits(document["chosen"]["early_exit"]),
        promises=list(_promises(document)),
        skipped=Table(
            ["Candidate", "Why it was left out"],
            [list(map(visible, row)) for row in document["skipped"].items()],
            text_columns=2,
        ),
    )


def _main_score(figures: Document) -> tuple[str, str]:
    """Its title, and its value as text."""
    name, value = next(iter(figures["scores"].items()))
    return TITLES[name], percent(value) if name in _IN_PERCENT else number(value)


def _cells(figures: Document) -> list[str]:
    time, size = f"{figures['time']:.2f}x", f"{figures['bytes'] / 1e6:.1f}"
    return [_main_score(figures)[1], time, f"{figures['milliseconds']:.2f}", size]


def _header(document: Document) -> list[str]:
    return [_main_score(document["chosen"])[0], "Time", "ms an image", "MB"]


def _candidates(document: Document) -> Table:
    def marks(candidate: Document) -> str:
        is_first, is_chosen = candidate == document["candidates"][0], candidate == document["chosen"]
        return ", ".join(["yours"] * is_first + ["chosen"] * is_chosen)

    ordered = sorted(document["candidates"], key=lambda candidate: candidate["time"])
    rows = [[visible(each["name"]), marks(each), *_cells(each)] for each in ordered]
    timing, title = document["timing"], f"On {counted(document['images']['choosing'], 'image')} that choose"
    note = (
        f"Timed in turns in ONNX Runtime on this CPU, with {counted(timing['threads'], 'thread')} and "
        f"batches of {timing['batch_size']}."
    )
    if document["follows"]:
        note += f" Without labels, the score is the agreement with: {visible(document['follows'])}."
    return Table([title, "", *_header(document)], rows, note, text_columns=2)


def _beside_the_first(document: Document) -> Table:
    rows = [["The file", *_cells(document["served"])], [_FIRST_MODEL, *_cells(document["first_model"])]]
    title = f"On {counted(document['images']['reporting'], 'other image')}"
    return Table([title, *_header(document)], rows, document["verdict"] or "")


def _promises(document: Document) -> Iterator[str]:
    calibration, served = document["calibration"], document["served"]
    if not calibration:
        yield "Early exit and calibration need one class an image, so the file gives the model's outputs."
        return
    if not calibration["risk"]:
        yield "It promises no risk, and accepts every image that is known."
    yield from promises(calibration)
    wrong = "" if served.get("risk") is None else f", and {percent(served['risk'])} of the accepted are wrong"
    yield (
        f"Of the {document['images']['reporting']:,} images that report, it accepts "
        f"{percent(served['accepted'])} and takes {percent(served['unknown'])} for unknown{wrong}."
    )


def _exits(fitted: Document | None) -> str:
    shares = zip(fitted["stages"], fitted["exits"], strict=True) if fitted else ()
    return ", ".join(f"{share:.0%} leave after {stage}" for stage, share in shares)


def _headlines(document: Document) -> Iterator[tuple[str, str, str]]:
    served, first = document["served"], document["first_model"]
    yield *_main_score(served), f"your first model: {_main_score(first)[1]}"
    yield (
        "Time",
        f"{served['time']:.2f}x",
        f"{served['milliseconds']:.2f} ms an image, against {first['milliseconds']:.2f}",
    )
    yield "Size", f"{served['bytes'] / 1e6:.1f} MB", f"your first model: {first['bytes'] / 1e6:.1f} MB"
    if calibration := document["calibration"]:
        risk = calibration["risk"]
        remark = f"with at most {100 * risk:g}% of them wrong" if risk else "as known, with no promised risk"
        yield "Accepted", percent(served["accepted"]), remark


def _against_time(document: Document) -> Chart:
    def series(name: str, candidates: list[Document]) -> Series:
        times, scores = (
            [c["time"] for c in candidates],
            [next(iter(c["scores"].values())) for c in candidates],
        )
        return Series(name, times, scores, "points", titles=[visible(c["name"]) for c in candidates])

    everyone, main = document["candidates"], next(iter(document["chosen"]["scores"]))
    shown = [
        replace(series("Float32", [each for each in everyone if not each["int8"]]), colour=1),
        replace(series("INT8", [each for each in everyone if each["int8"]]), colour=2),
        replace(series(_FIRST_MODEL, everyone[:1]), style="ring", colour=4),
        replace(series("Chosen", [document["chosen"]]), style="wide ring", colour=3),
    ]
    whole = series("", everyone)
    x = Axis.around("Time, as a multiple of your first model's", [0, *whole.x])
    y = Axis.around(TITLES[main], whole.y, main in _IN_PERCENT)
    caption = f"On the {document['images']['choosing']:,} images that choose. Point at a dot for its name."
    return Chart(f"{TITLES[main]} against time", caption, x, y, [each for each in shown if each.x])


def _by_risk(calibration: Document) -> Chart:
    risks, shares = ([row[key] for row in calibration["accepted_by_risk"]] for key in ("risk", "accepted"))
    series = [Series("With that risk", risks, shares, "marked")]
    if calibration["risk"]:
        series.append(Series("This file", [calibration["risk"]], [calibration["accepted"]], "wide ring", 3))
    x, y = Axis.around("Promised risk", [0, *risks], in_percent=True), Axis.of_shares("Images accepted")
    return Chart(
        "Accepted at each risk", f"On the {calibration['inputs']:,} images that calibrate.", x, y, series
    )
