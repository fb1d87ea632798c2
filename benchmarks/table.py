"""Run the speed scripts, and write their rows into the manual.

`python -m benchmarks.table` runs them all, and `python -m benchmarks.table NAME ...` only those
named, keeping the last results of the others.
"""

import json
import os
import platform
import subprocess
import sys

from benchmarks.harness import RESULTS, ROOT, Row

PAGE = ROOT / "docs" / "speed.md"
MARK = "<!-- The rest of this page is written by `make bench`. -->"


def seconds(value):
    return "" if value is None else f"{value:.2g}" if value < 10 else f"{value:.0f}"


def line(row):
    ratio = row.ratio or (row.peer_seconds and row.peer_seconds / row.seconds)
    if row.target is None:
        target, met = "", None
    elif ratio:
        target, met = f"{row.target:g} x", ratio >= row.target
    else:
        target, met = f"under {row.target:g} s", row.seconds <= row.target
    shown = "" if not ratio else f"{ratio:.2g}" if ratio < 10 else f"{ratio:,.0f}"
    workload = row.workload + (f"<br>*{row.note}*" if row.note else "")
    peer = f"{row.peer} {seconds(row.peer_seconds)}".strip()
    verdict = target + ", **missed**" * (met is not None and not met)
    cells = workload, seconds(row.seconds), peer, shown, verdict
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def section(script):
    rows, skipped = [], []
    for file in sorted(RESULTS.glob(f"{script}.*.json"), key=os.path.getmtime):
        content = json.loads(file.read_text())
        if isinstance(content, str):
            skipped.append(f"Skipped {file.stem}, as {content}.")
        else:
            rows += [Row(**row) for row in content]
    head = ["| Workload | Seconds | Peer, seconds | Ratio | Target |", "|---|---|---|---|---|"]
    title = f"## {script.replace('_', ' ').capitalize()}"
    return "\n".join([title, "", *(head if rows else []), *map(line, rows), "", *skipped]).rstrip()


def main():
    scripts = sorted(file.stem for file in (ROOT / "benchmarks" / "speed").glob("*.py"))
    failed = []
    for script in sys.argv[1:] or scripts:
        for old in RESULTS.glob(f"{script}.*.json"):
            old.unlink()
        if subprocess.run([sys.executable, "-m", f"benchmarks.speed.{script}"]).returncode:
            failed.append(script)
    if failed:
        sys.exit(f"The table was not written, as these failed: {', '.join(failed)}.")
    write(scripts)


def write(scripts):
    machine = f"{os.cpu_count()} {platform.machine()} cores, {platform.system()}"
    measured = f"Measured on {machine}, Python {platform.python_version()}."
    introduction = PAGE.read_text().partition(MARK)[0]
    PAGE.write_text("\n\n".join([introduction + MARK, measured, *map(section, scripts)]) + "\n")


if __name__ == "__main__":
    main()
