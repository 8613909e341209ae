"""A report as text: a row for each figure, and a column for each thing compared."""

import itertools
from collections.abc import Mapping, Sequence

from ..documents.markup.escaping import printable
from .report import Report, Run, Together


def shown(value: float | None, pattern: str, unit: float = 1) -> str:
    return "-" if value is None else pattern.format(value / unit)


def table(title: str, columns: Sequence[tuple[str, Mapping[str, str]]]) -> str:
    """Each column is a heading and its figures. A row that no column has a value for is left out."""
    rows = [[title, *(heading for heading, _ in columns)]]
    for label in columns[0][1]:
        if set(cells := [figures[label] for _, figures in columns]) != {"-"}:
            rows.append([f"  {label}", *cells])
    rows = [[" ".join(printable(cell).splitlines()) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows
    )


def as_text(report: Report) -> str:
    overall = {
        "load (s)": shown(report.load_seconds, "{:.2f}"),
        "first request (s)": shown(report.first_request_seconds, "{:.2f}"),
        "peak host memory (GB)": shown(report.peak_host_bytes, "{:.2f}", 1e9),
        "peak GPU memory (GB)": shown(report.peak_device_bytes, "{:.2f}", 1e9),
        "copy rate (GB/s)": shown(report.copy_bytes_per_second, "{:.1f}", 1e9),
        "weights a step (MB)": shown(report.step_weight_bytes, "{:.1f}", 1e6),
        "cache a token (kB)": shown(report.cache_bytes_per_token, "{:.1f}", 1e3),
        "repeats": str(report.repeats),
    }
    parts = [table(f"{report.recipe} ({report.dtype}) on {report.device}", [(report.hardware, overall)])]
    parts[0] += f"\nKernels: {report.kernels}, since {printable(report.kernels_reason)}."
    for name, runs in itertools.groupby(report.runs, lambda run: run.file):
        parts.append(table(name, [(run.speculation, _run(run)) for run in runs]))
    if report.together:
        columns = [(each.speculation, _together(each, report)) for each in report.together]
        parts.append(table("All images at once", columns))
    return "\n\n".join(parts)


def _run(run: Run) -> dict[str, str]:
    names = {"first_token": "time to first token", "total": "whole request"}
    return {
        "prompt tokens": str(run.prompt_tokens),
        "new tokens": f"{run.tokens} ({run.finish_reason})",
        **{
            f"{names.get(name, name)} (ms)": shown(value, "{:.1f}", 1e-3)
            for name, value in run.seconds.items()
        },
        "tokens a second": shown(run.tokens_per_second, "{:.1f}"),
        "tokens a target pass": shown(run.tokens_per_pass, "{:.2f}"),
        "drafts accepted": f"{run.accepted} of {run.drafted}" if run.drafted else "-",
        "fraction of the floor": shown(run.floor_fraction, "{:.0%}"),
        "character error rate": shown(run.error_rate, "{:.2%}"),
        "fingerprint": run.fingerprint + ("" if run.repeatable else " (varies)"),
    }


def _together(together: Together, report: Report) -> dict[str, str]:
    return {
        "lanes": str(together.lanes),
        "new tokens": str(together.tokens),
        "at once (ms)": shown(together.seconds, "{:.1f}", 1e-3),
        "one by one (ms)": shown(together.seconds_alone, "{:.1f}", 1e-3),
        "decode steps at once": str(together.decode_steps),
        "decode steps one by one": str(together.decode_steps_alone),
        "same tokens": "yes" if together.same_tokens else "no",
        "character error rate, one by one": shown(report.error_rates.get(together.speculation), "{:.2%}"),
    }
