"""Times `vktrain compare`, from start to exit, on two made-up logs in each text format.

python benchmarks/logs.py [--steps 1000000]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

# A header, and a line with places for the step, the loss and the gradient norm.
FORMATS = {
    "columns": ("", "{0} {1}\n"),
    "CSV": ("step,loss,grad_norm,lr\n", "{0},{1},{2},0.0003\n"),
    "JSON Lines": ("", '{{"step": {0}, "loss": {1}, "grad_norm": {2}, "lr": 0.0003}}\n'),
    "console": ("", "[rank0] INFO step: {0}  loss: {1:.5f}  grad_norm: {2:.4f}  memory: 1.25GiB  tps: 3,705\n"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    steps = np.arange(1, parser.parse_args().steps + 1)
    random = np.random.default_rng(0)
    loss = 2 + 8 / steps**0.3 + random.normal(0, 0.05, len(steps))
    sides = {"candidate": loss + random.normal(0, 0.002, len(steps)), "reference": loss}
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, side) for side in sides]
        for name, (header, line) in FORMATS.items():
            for path, values in zip(paths, sides.values(), strict=True):
                path.write_text(
                    header + "".join(map(line.format, steps.tolist(), values.tolist(), (values / 3).tolist()))
                )
            start = time.perf_counter()
            command = [sys.executable, "-m", "vktrain", "compare", "--json", *map(str, paths)]
            result = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
            seconds, megabytes = time.perf_counter() - start, paths[0].stat().st_size / 1e6
            points = result["trajectory"]["points"]
            print(f"{name:<11}{points:>10,} steps  {megabytes:4.0f} MB a side  {seconds:5.1f} s  {result['verdict']}")


if __name__ == "__main__":
    main()
