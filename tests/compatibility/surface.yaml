# The public names, which docs/compatibility.md promises. A release may add to these lists, and removes nothing.
# twin, verify and bench take the keys of train, and compare those of eval. With --json, train prints summary.json,
# verify prints verify.json, and twin prints what compare does.
vktrain: [Shadow, ShadowCallback, __version__]
vktrain.Shadow: ["Shadow(model, optimizer, every=100, reference=None, out=None, budget=0.05, on_fail='warn')",
  findings, reason, step(), unchecked, verdict]
vktrain.ShadowCallback: ["ShadowCallback(every=100, reference=None, out=None, budget=0.05, on_fail='warn')",
  findings, reason, unchecked, verdict]
vktrain.backend: [BF16, DTYPES, FP16, FP32, Accumulator, Backend, ChipSpec, InvariantOps, Memory, NumberFormat,
  OpFormats, Ops, VktrainError, fits_grouped_mm, grouped_linear_by, integer_matmul]
vktrain.backend.Accumulator: ['Accumulator(mantissa_bits, terms=None)', mantissa_bits, terms]
vktrain.backend.Backend: ['attention_kernel(q, k, segments)', chips, compile(block), compile_pays_from_flops, counters(), deterministic_by_default,
  device, download(tensor), 'formats(op, dtype)', full_precision(), fused_optimizer, invariant_ops(),
  memory(), name, ops(), options, peak_flops(precision), precisions(), priority, process_group, provenance(),
  quantized_kernel(recipe), spares_memory, stage(tensor), 'start(local_rank, deterministic)', synchronize(),
  tested_on, why_no_compiler(), why_unusable()]
vktrain.backend.ChipSpec: ['ChipSpec(memory_bytes, peak_flops, fp32_flops, bandwidth, compiles=True, lacks=())',
  bandwidth, compiles, fp32_flops, lacks, memory_bytes, peak_flops]
vktrain.backend.InvariantOps: []
vktrain.backend.Memory: ['Memory(peak_bytes, free_bytes)', free_bytes, peak_bytes]
vktrain.backend.NumberFormat: ['NumberFormat(exponent_bits, mantissa_bits, subnormals=True)', exponent_bits,
  mantissa_bits, subnormals]
vktrain.backend.OpFormats: ['OpFormats(operands, result, accumulator=None)', accumulator, operands, result]
vktrain.backend.Ops: ['add_bias(x, bias)', 'attention(q, k, v, segments=None)', 'embedding(ids, weight)',
  'grouped_linear(x, weight, ends)', 'linear(x, weight)', 'linear_logprobs(x, weight, targets)', logits_per_chunk,
  'quantize(x, numbers, scaling)', 'rms_norm(x, weight, eps)', 'rope(x, cos, sin)',
  'router_softmax(logits, balancing)', 'scaled_matmul(a, a_scales, b, b_scales, dtype)',
  'sliding_window_attention(q, k, v, segments, window)', 'swiglu(gate, up)', 'token_logprobs(logits, targets)',
  'top_k(scores, k)', vocabulary_multiple]
vktrain.backend.VktrainError: []
vktrain_ascend: [AscendBackend, AscendOps]
vktrain_cpu: [CpuBackend, CpuOps]
vktrain_cuda: [CudaBackend, CudaOps]
vktrain_emulated: [EmulatedBackend]
vktrain_offload: [Chip, OffloadBackend]
vktrain_offload.Chip: [counts, format, 'mm(a_MK, b_KN)']
vktrain_offload.OffloadBackend: [chip]
vktrain_rebellions: [RebellionsBackend]
options of vktrain: [--version]
vktrain train: ['[RECIPE] [KEY=VALUE]...', --dry-run, --ranks, --chip, --json]
vktrain watch: ['[KEY=VALUE]... SCRIPT [ARGUMENT]...']
vktrain twin: ['[RECIPE] [KEY=VALUE]...', --seeds, --reference, --margin, --require, --json]
vktrain compare: [CANDIDATE, REFERENCE, '[KEY=VALUE]...', --margin, --require, --rescore, --bundle, --report,
  --column, --json]
vktrain eval: [MODEL, '[KEY=VALUE]...', --json]
vktrain verify: ['[RECIPE] [KEY=VALUE]...', --require, --dry-run, --json]
vktrain replay: [CAPSULE, '[KEY=VALUE]...', --synthetic, --json]
vktrain bench: ['[RECIPE] [KEY=VALUE]...', --ranks, --rounds, --steps-per-round, --peak-tflops, --profile,
  --json]
vktrain export: [RUN, DIR, --json]
vktrain generate: [MODEL, PROMPT, '[KEY=VALUE]...', --json]
vktrain report: [RUN, --out, --json]
vktrain backends: [--json]
vktrain data prepare: ['SOURCE... [KEY=VALUE]...', --out, --json]
vktrain data audit: ['TRAIN EVAL [KEY=VALUE]...', --json]
vktrain data tokenizer: ['SOURCE... [KEY=VALUE]...', --out, --vocab-size, --json]
options of backend=ascend: []
options of backend=cpu: []
options of backend=cuda: [attention=auto|cudnn|flash|efficient|flex|math]
options of backend=emulated: [format, rounding=nearest|away|truncate, flush_to_zero=auto|true|false, accumulator,
  chip=a100|h100|b200]
options of backend=rebellions: []
names for data=: [stdlib]
names for engine=: [accelerate, ddp, fsdp, zero1, zero2, zero3]
names for model=: [325m, 46m, llama_1b, qwen3_30b_a3b, qwen3_8b, tiny]
names for optimizer=: [adamw, muon]
names for shadow=: ['off', step, twin]
names for fault=: [backward_shrink, backward_clip, gradient_underflow, truncating_matmul, narrow_accumulator,
  attention_dq_zero, attention_stale_stats, attention_strided_grad, attention_batch_only, attention_not_causal,
  attention_unscaled, norm_backward, logprob_first_weight, rope_bf16_angles, compiled_stale_grad, bit_flip,
  untied_head, mean_of_means, stale_gradients, labels_shifted_twice, divided_twice, small_tensor_reduce, bf16_reduce,
  unsynced_accumulation, clip_on_one_rank, bf16_masters, detached_optimizer, transposed_update,
  muon_not_orthogonalized, muon_partly_reduced, muon_update_clipped, muon_per_micro_batch, muon_fused_whole,
  muon_by_shard, scaled_matmul_shrink, fp8_gradient_format, stale_quantized_weight, scales_wrong_axis,
  truncating_cast, narrow_scaled_accumulator, router_gradient_lost, balancing_gradient_lost,
  balancing_gradient_scaled, uninitialized_rows, wrong_expert, clip_without_experts]
recipes: [llama_1b, quickstart, qwen3_30b_a3b, qwen3_8b, twin_tinystories, verify_qwen3_8b, vkore_325m, vkore_46m]
presets of the launchers: [ascend910bx8, b200x8, cpu, h100x8, rebellionsx32]
environment variables: [VKTRAIN_CACHE, VKTRAIN_TRACEBACK]
train --dry-run --json: [config, parameters, active_parameters, tokens, epochs, ranks, memory_per_rank_bytes,
  eager_because, notes, chip, fits, memory_by_shadow_mode, checkpoint_bytes, replay, seconds, advice]
verify --dry-run --json: [config, parameters, shape, device_bytes, host_bytes]
backends of backends --json: [name, package, usable, reason, tested_on]
keys of train: [out, branch_from, seed, steps, stop_at, seq_len, batch_size, micro_batch_size, backend,
  precision=auto|bf16|fp16|fp32|fp8|fp8_rowwise|mxfp8|int8, base_precision=auto|bf16|fp16|fp32, compile=auto|true|false,
  deterministic=auto|true|false, exact, activation_checkpointing=auto|true|false, timeout, fault, model, data, optimizer,
  engine, shadow, checkpoint, eval, track]
keys of train, under model: [layers, width, heads, kv_heads, head_size, ffn, vocab_size, qk_norm, tied, rope_theta,
  norm_eps, init_std, init, init_revision, init_sha256, mask_documents, end_of_document, qkv_bias, sliding_window,
  full_attention_layers, rope_scaling=linear|llama3|yarn, rope_factor, rope_original_length, rope_low_freq_factor,
  rope_high_freq_factor, rope_beta_fast, rope_beta_slow, rope_truncate, rope_attention_factor, experts,
  experts_per_token, expert_ffn, dense_layers, normalize_gates, balancing_weight]
keys of train, under data: [train, eval, weights, tokenizer, text_field, on_bad=error|skip, eval_windows,
  cache, max_tokens=auto|all, workers]
keys of train, under optimizer: [lr, beta1, beta2, eps, weight_decay, clip, warmup_steps, decay=cosine|linear|constant,
  name=adamw|muon, momentum, muon_lr_factor, decay_steps, final_lr_share]
keys of train, under engine: [name=ddp|fsdp|zero1|zero2|zero3|accelerate, keep_gathered=auto|true|false,
  reduce_once=auto|true|false, shard_ranks=auto]
keys of train, under shadow: [mode=off|step|twin, every, budget, device, paged=auto|true|false, twin_steps,
  on_fail=warn|stop]
keys of train, under checkpoint: [every, keep, keep_every]
keys of train, under eval: [every]
keys of train, under track: [wandb, tensorboard]
keys of eval: [backend, precision=auto|bf16|fp16|fp32, seq_len, micro_batch_size, data]
keys of eval, under data: [train, eval, weights, tokenizer, text_field, on_bad=error|skip, eval_windows,
  cache, max_tokens=auto|all, workers]
keys of watch: [out, every, budget, on_fail=warn|stop]
keys of generate: [max_new_tokens, temperature, seed, backend, precision=auto|bf16|fp16|fp32, exact, data]
keys of generate, under data: [tokenizer]
keys of replay: [backend, fault, compile=auto|true|false, exact=auto|true|false]
run.json: [config, hashes, starts, audit, edited, order, parent, hub]
run.json, under hashes: [initial_weights, train_tokens, eval_windows, tokenizer]
run.json, under starts: [after_step, world_size, changed, provenance, engine]
run.json, under order: [seed, seq_len, batch_size, sources, after_step, position]
run.json, under order.sources: [sha256, weight, stream, taken]
run.json, under parent: [run, step, checkpoint_sha256, devices, verdict=pass|fail|inconclusive|unchecked, tokens,
  is_checked, fault, findings, caveats]
run.json, under parent.findings: [step, check, op, direction=forward|backward, where, rank, message, capsule,
  last_right_step]
run.json, under audit: [checked, seen]
run.json, under hub: [kind=model|dataset, name, revision, commit, patterns, files]
eval.json: [step, losses, twin]
eval.json, under twin: [step, losses, twin_losses]
summary.json: [status=finished|interrupted|failed, steps, world_size, engine, backend, parameters, out, precision,
  compiled, loss, eval_loss, tokens_per_s, weights_sha256, fault, error, diverged_at, signal, counters, shadow,
  skipped_steps, eval_loss_by_source, quantization, expert_load]
summary.json, under shadow: [verdict=pass|fail|inconclusive|unchecked, reason, checks, overhead, pearson,
  findings, notes, coverage, contract_sha256, twin, depths]
summary.json, under shadow.findings: [step, check, op, direction=forward|backward, where, rank, message,
  capsule, last_right_step]
summary.json, under shadow.depths: [steps, invariants, spot_checks, replays, longest_without_replay, called_replays,
  highest_invariant_score]
summary.json, under quantization: [base_precision, emulated, kernel, step, products]
summary.json, under quantization.products: [layer, weight, product=out|dx|dweight, error, saturated, vanished]
summary.json, under shadow.coverage: [rounds, first_step, last_step, ranks, checked, unchecked]
summary.json, under shadow.twin: [steps, mean_gap, max_gap, eval_loss, windows, difference, se, seconds,
  routing_differs]
compare --json: [verdict=not-twins|different|inconclusive|consistent|equivalent, headline, reason, remedies,
  kind=runs|models|logs, candidate, reference, checks, trajectory, grad_norm, paired, notes, margin, limits,
  trajectory_seed, pairs, equivalence, differences, scored_on, summary, largest_loss_gap, largest_grad_norm_gap]
compare --json, under largest_loss_gap: [gap, step, seed]
compare --json, under largest_grad_norm_gap: [gap, step, seed]
compare --json, under candidate: [path, device, shadow=pass|fail|inconclusive|unchecked, eval_loss, tokens_per_s,
  runs, unmatched_seeds, log]
compare --json, under candidate.runs: [path, seed, status, steps, device, shadow=pass|fail|inconclusive|unchecked,
  shadow_reason, eval_loss, tokens_per_s, weights_sha256, provenance, parameters, tokens, backends,
  steps_before_shadow, diverged_at]
compare --json, under candidate.log: [path, format, column, step_column, grad_norm_column, points, first_step,
  last_step]
compare --json, under reference: [path, device, shadow=pass|fail|inconclusive|unchecked, eval_loss, tokens_per_s,
  runs, unmatched_seeds, log]
compare --json, under reference.runs: [path, seed, status, steps, device, shadow=pass|fail|inconclusive|unchecked,
  shadow_reason, eval_loss, tokens_per_s, weights_sha256, provenance, parameters, tokens, backends,
  steps_before_shadow, diverged_at]
compare --json, under reference.log: [path, format, column, step_column, grad_norm_column, points, first_step,
  last_step]
compare --json, under checks: [twin, unseen, paired, rerunnable, seeds]
compare --json, under checks.twin: [status=pass|fail|unknown, reason]
compare --json, under checks.unseen: [status=pass|fail|unknown, reason]
compare --json, under checks.paired: [status=pass|fail|unknown, reason]
compare --json, under checks.rerunnable: [status=pass|fail|unknown, reason]
compare --json, under checks.seeds: [status=pass|fail|unknown, reason]
compare --json, under trajectory: [points, pearson, first_gap, mean_gap, max_gap, first_step, last_step,
  max_gap_step, parts_at, rejoins_at, points_beyond, first_beyond_step, nonfinite_points, first_nonfinite_step]
compare --json, under grad_norm: [points, pearson, first_gap, mean_gap, max_gap, first_step, last_step,
  max_gap_step, parts_at, rejoins_at, points_beyond, first_beyond_step, nonfinite_points, first_nonfinite_step]
compare --json, under paired: [windows, difference, se, unpaired_se, within_two_se]
compare --json, under limits: [name, gap, relative_gap, absolute_limit, relative_limit, met]
compare --json, under pairs: [seed, candidate_loss, reference_loss, paired, trajectory, grad_norm]
compare --json, under pairs.paired: [windows, difference, se, unpaired_se, within_two_se]
compare --json, under pairs.trajectory: [points, pearson, first_gap, mean_gap, max_gap, first_step, last_step,
  max_gap_step, parts_at, rejoins_at, points_beyond, first_beyond_step, nonfinite_points, first_nonfinite_step]
compare --json, under pairs.grad_norm: [points, pearson, first_gap, mean_gap, max_gap, first_step, last_step,
  max_gap_step, parts_at, rejoins_at, points_beyond, first_beyond_step, nonfinite_points, first_nonfinite_step]
compare --json, under equivalence: [seeds, difference, se, low, high, p, candidate_spread, reference_spread,
  seeds_needed]
compare --json, under differences: [key, candidate, reference, breaks_twin]
verify.json: [verdict=pass|fail|inconclusive, reason, backend, precision, exact, fault, invariance_required,
  rows, parameter_gradients, aggregates, swaps, notes, weights, contract_sha256, provenance, config, out, trials,
  largest_shape]
verify.json, under rows: [op, judgment=forward_accuracy|gradient_accuracy|forward_invariance|gradient_invariance,
  cell, status=pass|fail|n/a, implementation, detail, gates, displaced, accuracy, difference, capsule]
verify.json, under rows.accuracy: [score, error, control_error, fixed_limit, within_fixed_limit, control_within_fixed_limit]
verify.json, under parameter_gradients: [name, status=pass|fail|n/a, accuracy]
verify.json, under parameter_gradients.accuracy: [score, error, control_error, fixed_limit, within_fixed_limit,
  control_within_fixed_limit]
verify.json, under aggregates: [cell, tokens, max_abs_dlogp, approx_kl0, clipfrac0, within_fixed_limits]
verify.json, under swaps: [op, replaced, status=pass|fail|n/a, accuracy]
verify.json, under swaps.accuracy: [score, error, control_error, fixed_limit, within_fixed_limit, control_within_fixed_limit]
verify.json, under weights: [source, revision, sha256]
verify.json, under trials: [part, shape, why_not, calls]
verify.json, under trials.shape: [sequences, seq_len, vocabulary, documents]
verify.json, under largest_shape: [sequences, seq_len, vocabulary, documents]
eval --json: [model, step, loss, se, bits_per_byte, windows, seq_len, windows_sha256, audit, device, recorded_loss,
  reproduced, edits, losses]
eval --json, under audit: [checked, seen]
replay --json: [verdict=pass|fail|inconclusive|unchecked, messages, backend, fault, implementation, same_bits,
  origin, notice, observations, contract_sha256, synthetic]
replay --json, under origin: [step, rank, message, backend, fault, provenance, synthetic, exact, cell]
replay --json, under observations: [check, op, direction=forward|backward, where, tensor, figures, call,
  rank, weight, step, terms, says]
replay --json, under observations.figures: [standing=measured|broken|unjudged, elements, dtype, error,
  control_error, peak, control_peak, slope, control_slope, slope_noise, norm]
rows of bench --json: [backend, precision, engine, compiled, world_size, tokens_per_s, tokens_per_s_min,
  tokens_per_s_max, mfu, matmul_share, peak_memory_bytes, compile_s, step_s, verdict=pass|fail|inconclusive|unchecked,
  reason, trace, mfu_torchtitan, peak_flops, peak_precision, attention]
data prepare --json: [out, documents, tokens, skipped, sha256]
data audit --json: [seen_fraction, seen_windows, windows, window_tokens, covered_fraction]
data tokenizer --json: [out, vocab_size, sha256]
export --json: [out, step, architecture, parameters, files, verdict=pass|fail|inconclusive|unchecked,
  weights_sha256, sha256]
generate --json: [prompt, text, tokens, logprobs, stopped_by=end_of_document|max_new_tokens, backend,
  precision]
