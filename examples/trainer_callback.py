"""The shadow in transformers' Trainer, on a tiny Llama that learns this file's bytes. It downloads nothing.

python examples/trainer_callback.py
"""

import sys
import tempfile
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

import vktrain

torch.manual_seed(0)
windows = torch.tensor(list(Path(__file__).read_bytes())).unfold(0, 32, 8)
config = LlamaConfig(vocab_size=256, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)
shadow = vktrain.ShadowCallback(every=10)

with tempfile.TemporaryDirectory() as folder:
    Trainer(
        model=LlamaForCausalLM(config),
        args=TrainingArguments(folder, max_steps=20, learning_rate=3e-3, save_strategy="no", report_to=[]),
        train_dataset=[{"input_ids": window, "labels": window} for window in windows],
        callbacks=[shadow],
    ).train()

print(f"{shadow.verdict}: {shadow.reason}")
for part, why in shadow.unchecked.items():
    print(f"not checked: {part}: {why}")
sys.exit({"pass": 0, "fail": 1, "inconclusive": 3}[shadow.verdict])
