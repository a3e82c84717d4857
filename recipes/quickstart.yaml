# A small byte-level model that learns real text on a laptop, twin included, in about two minutes.
defaults:
  - model: tiny
  - data: stdlib
  - optimizer: adamw
  - _self_

steps: 250
seq_len: 128
batch_size: 16
optimizer:
  # At 3e-3 rounding is amplified enough for honest twins to drift apart.
  lr: 1.0e-3
