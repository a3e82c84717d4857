"""The shadow in a loop of your own. With --faulty, the model's activation kernel has a backward that is 3% off.

python examples/own_loop.py [--faulty]
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import vktrain


class FaultyGelu(nn.Module):
    def forward(self, x):
        y = F.gelu(x)
        return 0.97 * y + 0.03 * y.detach()


def byte_model(activation):
    """Predicts a byte from the eight before it."""
    return nn.Sequential(nn.Embedding(256, 16), nn.Flatten(), nn.Linear(128, 64), activation, nn.Linear(64, 256))


torch.manual_seed(0)
windows = torch.tensor(list(Path(__file__).read_bytes())).unfold(0, 9, 1)
model = byte_model(FaultyGelu() if "--faulty" in sys.argv else nn.GELU())
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
shadow = vktrain.Shadow(model, optimizer, every=10, reference=byte_model(nn.GELU()))

for _ in range(30):
    with shadow.step():
        for batch in windows[torch.randint(len(windows), (2, 32))]:
            with torch.autocast("cpu", torch.bfloat16):
                loss = F.cross_entropy(model(batch[:, :-1]), batch[:, -1]) / 2
            loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    optimizer.zero_grad()

print(f"{shadow.verdict}: {shadow.reason}")
for part, why in shadow.unchecked.items():
    print(f"not checked: {part}: {why}")
sys.exit({"pass": 0, "fail": 1, "inconclusive": 3}[shadow.verdict])
