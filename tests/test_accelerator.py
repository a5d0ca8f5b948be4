import json
import subprocess
import sys
from pathlib import Path


def test_the_accelerator_benchmark_runs_scaled_down(tmp_path):
    script, out = Path(__file__).parents[1] / "benchmarks" / "accelerator.py", tmp_path / "results.json"
    subprocess.run([sys.executable, script, "--small", "--out", out], check=True, timeout=600)
    results = json.loads(out.read_text())
    assert results["certificates"]["passed"]
    assert [row["learners"] for row in results["training"]] == [1, 2]
    assert "h=1" in results["table10"]["result"]
    assert results["versions"]["jax"]
