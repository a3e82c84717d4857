"""`vktrain`, which first prints what rank 0 gathers and reduces between two updates. `engines.py bytes` launches it.

It needs only the command line of the vktrain on PYTHONPATH, which may be an old one.
"""

import json
import os
import runpy
import sys
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_post_hook

from vktrain import cli

traffic = runpy.run_path(str(Path(__file__).resolve().parents[1] / "tests/support/traffic.py"))["Traffic"]()
updates: list[int] = []


def after_update(*_: object) -> None:
    updates.append(len(traffic.collectives))
    if len(updates) == 2 and os.environ["RANK"] == "0":
        sent = {"gather": 0.0, "reduce": 0.0}
        for collective in traffic.collectives[updates[0] :]:
            sent[collective.kind] += collective.sent_bytes
        print(json.dumps([cli.__file__, *sent.values()]), file=sys.__stdout__, flush=True)


register_optimizer_step_post_hook(after_update)
with traffic:
    cli.main()
