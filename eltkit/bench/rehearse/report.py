"""A rehearsal's report as tables."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from eltkit.bench.phases import peaks_table
from eltkit.tables import table

REPORT = "gpu-rehearse.json"
STEP_COLUMNS = {
    "launches": ("launches", ",.0f"),
    "syncs": ("syncs", ".0f"),
    "collectives": ("collectives", ".0f"),
    "GB moved": ("gigabytes", ".1f"),
    "TFLOP": ("teraflops", ".1f"),
    "host ms": ("host_ms", ".0f"),
    "GPU ms": ("estimated_gpu_ms", ".0f"),
    "host / GPU": ("host_over_gpu", ".2f"),
}


def summary(report: Mapping[str, Any]) -> str:
    sections = []
    if steps := report.get("steps"):
        rows = [
            [kind, *(format(step[key], spec) for key, spec in STEP_COLUMNS.values())] for kind, step in steps.items()
        ]
        sections.append(table(["step", *STEP_COLUMNS], rows))
    sections.append(peaks_table(report["peak_memory_mb"]))
    if reserved := report.get("reserved_memory_mb"):
        sections.append(f"By the last step, torch's allocator had reserved {reserved / 1000:.2f} GB.")
    if evaluation := report.get("projected_evaluation"):
        seconds = {**evaluation["seconds"], "in all": evaluation["total_seconds"]}
        rows = [[part, f"{value:.0f}"] for part, value in seconds.items()]
        sections.append(table([f"evaluation of {evaluation['targets']:,} targets", "seconds"], rows))
    sections.append("Times on the GPU are estimates, and times on the host are CPU seconds of this machine.")
    return "\n\n".join(sections)
