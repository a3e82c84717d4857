# Qwen3-30B-A3B from scratch on 100 billion tokens of FineWeb-Edu, sharded. It has been planned with --dry-run, never
# trained. Add model.init=Qwen/Qwen3-30B-A3B to start from the published weights.
#
# Published: the shape and tokenizer.
# Our choice: all else, such as data, context, batch, steps, optimizer, initial weights and engine.
defaults:
  - model: qwen3_30b_a3b
  - optimizer: adamw
  - _self_

steps: 23841
seq_len: 4096
batch_size: 1024
micro_batch_size: 2
engine:
  name: fsdp
data:
  train: hf://datasets/HuggingFaceFW/fineweb-edu/sample/100BT/*.parquet
  tokenizer: Qwen/Qwen3-30B-A3B
  eval_windows: 1024
optimizer:
  lr: 3.0e-4
