"""Counts what the shadow asks of an accelerator and of its host, on the tests' stand-in for a device.

    python benchmarks/scale.py [host] [plan]

host  The host's share of the arithmetic in a two-step run.
plan  The counts behind `train --dry-run --chip`, beside those of real replays.

These are counts, not times, so they are the same on every machine. The exit code is 1 if one misses its target.
"""

import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.harness import ROOT, python
from vktrain.backend import Ops
from vktrain.config.recipe import load_config
from vktrain.train.estimate import estimate_run
from vktrain.train.memory_plan import Devices

MOST_HOST_SHARE, MOST_MISS = 0.02, 1.5
WIDE = "model=46m model.layers=2 seq_len=512 batch_size=16"
#: The proportions and keys of qwen3_8b, at an eighth of its width and of its sequence.
LIKE_QWEN3_8B = (
    "model.layers=4 model.width=512 model.heads=8 model.kv_heads=2 model.ffn=1536 model.qk_norm=true model.tied=false "
    "model.vocab_size=18992 seq_len=512 batch_size=4 micro_batch_size=2 activation_checkpointing=true"
)
COMMON = ["backend=ascend", "precision=bf16", "data.eval_windows=2"]


def metered(settings: str) -> list[dict[str, Any]]:
    """The counts of the first two steps, without the shadow and with it."""
    paths = [ROOT, *(ROOT / "tests/backend/standins" / folder for folder in ("ascend", "common"))]
    with tempfile.TemporaryDirectory() as out:
        runs = [
            [*COMMON, *settings.split(), "stop_at=2", f"shadow={mode}", f"out={out}/{mode}"] for mode in ("off", "step")
        ]
        env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
        done = python(ROOT / "tests/metered_run.py", json.dumps(runs), env=env, timeout=None)
    return json.loads(done.stdout) if done.returncode == 0 else sys.exit(done.stderr)


def report_host() -> bool:
    off, on = metered(WIDE)
    share = on["host_flops"] / off["device_flops"]
    print(f"Training: {off['device_flops']:.3g} FLOPs. The host: {on['host_flops']:.3g}, or {share:.2%}.")
    print(f"Verdict: {on['verdict']}")
    return share <= MOST_HOST_SHARE and on["verdict"] == "pass"


def report_plan() -> bool:
    off, on = metered(LIKE_QWEN3_8B)
    estimate = estimate_run(
        load_config([*COMMON, *LIKE_QWEN3_8B.split()]), Devices(1, None, 1), Ops.logits_per_chunk, None
    )
    cost, memory = estimate.replay, estimate.memory_by_shadow_mode

    def added(count: str) -> float:
        return on[count] - off[count]

    pairs = {
        "FP32 matmul FLOPs": (cost.reference_flops, added("fp32_matmul_flops")),
        "BF16 matmul FLOPs": (cost.rerun_flops, added("half_matmul_flops")),
        "Bytes of elementwise kernels": (cost.elementwise_bytes, added("elementwise_bytes")),
        "Bytes copied to the host": (cost.downloaded_bytes, added("downloaded_bytes")),
        "Peak bytes on the device": (memory["step"].device_bytes - memory["off"].device_bytes, added("device_peak")),
        "Peak bytes on the host": (memory["step"].host_bytes - memory["off"].host_bytes, added("host_peak")),
    }
    print("| The opening replays add | Planned | Counted | Ratio |\n|---|---|---|---|")
    for name, (planned, counted) in pairs.items():
        print(f"| {name} | {planned:.3g} | {counted:.3g} | {planned / counted:.2f} |")
    print(f"\nVerdict: {on['verdict']}")
    return all(counted <= MOST_MISS * planned for planned, counted in pairs.values()) and on["verdict"] == "pass"


if __name__ == "__main__":
    parts = {"host": report_host, "plan": report_plan}
    results = [parts[part]() for part in sys.argv[1:] or parts]
    sys.exit(0 if all(results) else 1)
