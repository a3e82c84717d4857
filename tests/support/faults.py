"""The right answer for each injected fault."""

from vktrain.faults.injection import FAULTS

# Where each fault really is: the check that should lead, and for a kernel its op and direction.
TRUTH = {
    "backward_shrink": "op linear backward",
    "backward_clip": "op linear backward",
    "gradient_underflow": "op linear backward",
    "truncating_matmul": "op linear forward",
    "narrow_accumulator": "op linear forward",
    "attention_dq_zero": "op attention backward",
    "attention_stale_stats": "op attention backward",
    "attention_strided_grad": "op attention backward",
    "attention_batch_only": "op attention backward",
    "attention_not_causal": "op attention forward",
    "attention_unscaled": "op attention forward",
    "norm_backward": "op rms_norm backward",
    "logprob_first_weight": "op token_logprobs backward",
    **dict.fromkeys(["rope_bf16_angles", "compiled_stale_grad", "bit_flip"], "block"),
    **dict.fromkeys(["untied_head", "mean_of_means", "stale_gradients", "labels_shifted_twice"], "step"),
    **dict.fromkeys(["divided_twice", "small_tensor_reduce", "bf16_reduce", "unsynced_accumulation"], "reduce"),
    **dict.fromkeys(["clip_on_one_rank", "bf16_masters", "detached_optimizer", "transposed_update"], "update"),
    **dict.fromkeys(["muon_not_orthogonalized", "muon_partly_reduced"], "update newton_schulz"),
    **dict.fromkeys(["muon_fused_whole", "muon_by_shard"], "update newton_schulz"),
    **dict.fromkeys(["muon_update_clipped", "muon_per_micro_batch"], "update"),
    **dict.fromkeys(["scaled_matmul_shrink", "narrow_scaled_accumulator"], "op scaled_matmul forward"),
    "fp8_gradient_format": "op scaled_matmul backward",
    "stale_quantized_weight": "op quantize backward",
    **dict.fromkeys(["scales_wrong_axis", "truncating_cast"], "op quantize forward"),
    **dict.fromkeys(["router_gradient_lost", "balancing_gradient_lost"], "op router_softmax backward"),
    "balancing_gradient_scaled": "step backward",
    "uninitialized_rows": "op grouped_linear forward",
    "wrong_expert": "op top_k forward",
    "clip_without_experts": "update",
}

# For the backends of tests/plugins/faulty_kernels.py: the keys that each needs, the first step of the quickstart at
# which it changes a result (None for the first with a document boundary), and its truth.
PLUGIN_TRUTH = {
    "stale_weights_backward": ("precision=fp32", 2, "block backward"),
    "bucket_race": ("", 31, "invariants"),
    "packed_mask_ignored": ("model.mask_documents=true", None, "op attention forward"),
    "dy_overwritten": ("precision=fp32", 1, "op linear backward"),
    "last_column_low": ("precision=bf16", 1, "op linear forward"),
}


def in_bf16(fault):
    """The settings that inject a fault into a run in BF16. One that needs a recipe chooses its own."""
    return [
        f"fault={fault}",
        "base_precision=bf16",
        f"precision={'auto' if 'recipe' in FAULTS[fault].needs else 'bf16'}",
    ]


def cause(summary):
    first = summary.shadow.findings[0]
    return " ".join(filter(None, (first.check, first.op, first.direction)))
