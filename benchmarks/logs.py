"""`read_log` against `pandas.read_csv` on the same file: python benchmarks/logs.py [rows]

Each reading has a process of its own. Memory is its peak beyond that of the imports, which needs Linux.
"""

import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

TURNS = 3
LOGS = {
    "episode, return": ("episode,return\n", "{0},{1:.4f}\n", ""),
    "with a phase": ("episode,phase,return\n", "{0},{2},{1:.4f}\n", ""),
    "a monitor file": ('#{"t_start": 1.0}\nr,l,t\n', "{1:.6f},200,{0}.25\n", ""),
    "a bare list": ("", "{1}\n", ""),
    "with a footer": ("episode,return\n", "{0},{1:.4f}\n", "# stopped\nTotal,1.5\n"),
}


def peak_megabytes():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3


def read(reader, path):
    import pandas

    from phasejax.analysis import read_log

    warnings.simplefilter("ignore")
    with open(path) as file:
        comments = int(file.read(1) == "#")
    imports, start = peak_megabytes(), time.process_time()
    rows = len(read_log(path).returns if reader == "ours" else pandas.read_csv(path, skiprows=comments))
    print(json.dumps([time.process_time() - start, peak_megabytes() - imports, rows]))


def cost(reader, path, rows):
    done = subprocess.run([sys.executable, __file__, reader, path], check=True, capture_output=True)
    seconds, megabytes, read = json.loads(done.stdout)
    assert abs(read - rows) <= 2 * (reader == "pandas")
    return seconds, megabytes


def compare(rows):
    returns = np.random.default_rng(0).normal(100, 30, rows).tolist()
    print(f"{rows:,} rows: median processor time and peak memory of {TURNS} turns, ours against pandas")
    with tempfile.TemporaryDirectory() as folder:
        for name, (header, row, footer) in LOGS.items():
            with open(path := f"{folder}/log.csv", "w") as file:
                file.write(header)
                file.writelines(
                    row.format(at, value, "AB"[2 * at // rows]) for at, value in enumerate(returns)
                )
                file.write(footer)
            turns = [(*cost("ours", path, rows), *cost("pandas", path, rows)) for _ in range(TURNS)]
            seconds, memory, their_seconds, their_memory = map(statistics.median, zip(*turns, strict=True))
            print(
                f"  {name:<16} {seconds:.2f} s against {their_seconds:.2f} ({seconds / their_seconds:.1f}x); "
                f"{memory:.0f} MB against {their_memory:.0f} ({memory / their_memory:.1f}x)",
                flush=True,
            )


if __name__ == "__main__":
    if len(sys.argv) == 3:
        read(*sys.argv[1:])
    else:
        compare(int(float(sys.argv[1])) if sys.argv[1:] else 10**7)
