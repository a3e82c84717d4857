# The shape of Qwen3-30B-A3B: 30,532,122,624 parameters, of which a token uses 3,353,032,704.
layers: 48
width: 2048
heads: 32
kv_heads: 4
head_size: 128
ffn: 6144
experts: 128
experts_per_token: 8
expert_ffn: 768
qk_norm: true
tied: false
vocab_size: 151936
rope_theta: 1000000.0
norm_eps: 1.0e-6
