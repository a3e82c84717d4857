"""Qwen3-MoE: Qwen3 with a mixture of experts in place of the feed-forward network."""
