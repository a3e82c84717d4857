# Every limit and sample size behind a verdict of the shadow, `verify`, `replay` or `bench`.
# docs/shadow.md explains the statistics.
#
# Limits come from the number formats and from healthy runs, never from a fault. "Seen" is the highest value in
# runs of `benchmarks/detection.py healthy --first-seed 100`, and in two layers of the 46M shape, on a CPU.
format: 1
sha256: bd2cb39f48f94b99074eb0892c13fbb2b58a170cdcba76416f99f80d30392f88

alarm:
  value: 2.0
  reason: >-
    The product of a series' scores that makes a finding. One check must be at twice its limit, or three in a row
    at 1.26 times. Limits lie above every healthy value seen, so chance needs far more than a tail event.
slope_standard_errors:
  value: 5.0
  reason: A run judges millions of slopes, so noise is allowed five standard errors on top of the bias limit.
few_elements:
  value: 4.0
  reason: >-
    The ratio of two errors over n elements varies by about 1 / sqrt(n), and in a scalar the control's error can
    be near zero by luck. Limits widen by this over sqrt(n): 5 times for a scalar, 3% for 16,384 elements.
uninformative_error:
  value: 0.25
  reason: Beside a control that is off by a quarter, the limits would admit almost anything. It earns no pass.
logit_margin:
  value: 4.0
  reason: >-
    A kernel may hold the softmax's normaliser in FP32 at the size of the largest logit. The control errs by one
    FP32 step at that size plus this margin, which stands for the logarithm of the sum.
noise_roundings:
  value: 8.0
  reason: >-
    A gradient that cancels to nothing may differ from the reference by this many roundings of the largest gradient
    that was computed with it.
spot_alarm:
  value: 8.0
  reason: >-
    A spot check has few elements, and there is one at most steps. Up to this score it only calls a replay, and from
    here on it is a finding even if no replay repeats it.
shrink_per_term:
  value: 3.7e-9
  reason: >-
    2^-28. Tensor cores cut their running sums toward zero, so a 16-bit matmul may be too small by this much for each
    term of its sums. Behind a term that dominates, an A100 loses 2.6e-9 and an H100 2.0e-9. It is never too large.
shrink_spread:
  value: 2.0
  reason: >-
    A sum loses bits only after its largest term, which may come first or last. So an element may lose twice the mean.
iteration_error:
  value: 0.02
  reason: >-
    The least error of a step that was iterated in 16 bits: that of a Gaussian matrix, whose singular values are alike.
near_tie:
  value: 4.0e-6
  reason: >-
    A quantizer may divide by its scale or multiply by the reciprocal, and take a logarithm in FP32. Within this
    relative distance of a tie, 32 roundings of FP32, a value or a scale may go either way.
short_sum_error:
  value: 0.25
  reason: >-
    The relative error of a sum in a declared short accumulator, in its steps, over the root of the terms. A model of
    Hopper's FP8 tensor core gives 0.1 for 128 Gaussian terms, and up to 0.23 for heavy-tailed ones.
short_sum_shrink:
  value: 0.2
  reason: >-
    Each term of such a sum is cut toward zero, by half a step of the sum so far. This is the steps that the result loses
    for each term, if all have one sign (seen 0.04 for 128 terms, and 0.14 for 4,096).
short_sum_peak:
  value: 8.0
  reason: >-
    How much of one element's error the wiring's replay puts down to such a sum, as a multiple of its typical error.
    The largest of a billion normal deviates is about 6, and these errors have somewhat heavier tails.

# The least relative error that a control is credited with, by the dtype of its result.
floors:
  float64:
    value: 1.0e-12
    reason: About 10,000 roundings' worth.
  float32:
    value: 1.0e-5
    reason: >-
      Summing 65,536 terms one by one errs by about this much, and any order of summation is honest. TF32 errs
      30 times more.
  float16:
    value: 1.2e-4
    reason: A quarter of the format's largest rounding error, 2^-11. A typical one is 0.4 of it.
  bfloat16:
    value: 1.0e-3
    reason: A quarter of the format's largest rounding error, 2^-8.

# As multiples of the control's error: `size` for the L2 error, `peak` for the worst element, `bias` for the slope.
# An op names its entry where it is registered. An entry for one update rule or direction replaces that of its
# check. `floor` raises the floors above.
limits:
  op:
    size: 3
    peak: 25
    bias: 0.9
    reason: >-
      Unfused code rounds each intermediate (size seen 2.0), and where terms cancel, one element shows that far
      more (peak seen 10). Multiplying by a factor near 1 rounds back to the old value, which is a real bias.
  op.linear:
    size: 1.5
    peak: 4
    bias: 0.2
    reason: >-
      Exact products, summed in FP32 and rounded once, give the control's error (seen 1.0) and no slope. One
      more rounding gives 1.41.
  op.quantize:
    size: 1
    peak: 1
    bias: 1
    reason: Near-ties aside, a quantizer has no freedom, so its error is zero. These are multiples of FP32's floor.
  op.rms_norm:
    size: 6
    peak: 25
    bias: 1.5
    reason: >-
      Unfused code rounds each term of the weight's gradient, a short vector of sums that cancel (size seen 3.8).
  op.attention:
    size: 6
    peak: 12
    bias: 0.75
    reason: >-
      The control rounds wherever two matmuls or a fused kernel would. torch's fused CPU kernel also adds up its
      tiles of dk and dv in 16 bits (size seen 4.1 and peak 6.8, at 512 tokens and four queries to a key).
  block:
    size: 3.5
    peak: 8
    bias: 1.2
    reason: >-
      The errors of a dozen ops pass through one another, and a compiler drops some roundings (size seen 2.0,
      peak 3.9). Errors that enter before the softmax scale whole rows, so slopes are noisier than in an op.
  step:
    size: 5
    peak: 10
    bias: 4
    floor: 1.0e-4
    reason: >-
      Rounding compounds chaotically through a network, and scales whole gradients (size seen 2.5, peak 4.5).
      Off the host, an FP32 run's control is its reference, so the floor must cover FP32's own error (seen 7e-6).
  step.forward:
    size: 0.25
    peak: 0.25
    bias: 0.25
    reason: >-
      The loss is a scalar, so this is 1.25 times the control's error on a typical token. Errors of either sign
      cancel in the mean, which left at most 0.45 of that.
  step.accumulation:
    size: 2
    peak: 4
    bias: 1
    reason: The sum over micro-batches on a single rank, which has the limits of `reduce`.
  invariants:
    size: 1
    peak: 1
    bias: 1
    reason: Only a gross value is entered, against half of what is gross there. The section `invariants` has the limits.
  evaluation:
    size: 5
    peak: 10
    bias: 4
    floor: 1.0e-4
    reason: A forward pass through the whole network, so it has the limits of the step.
  reduce:
    size: 2
    peak: 4
    bias: 1
    reason: Sums in FP32, in any order, stay far below the floor (seen 1e-7).
  update:
    size: 2
    peak: 4
    bias: 1
    floor: 1.0e-4
    reason: >-
      The change of a weight has the error of one FP32 rounding of that weight (seen 1.0). A kernel may hold its
      betas in FP32, which moves 1 - 0.999 by 1.3e-5.
  update.clip:
    size: 2
    peak: 4
    bias: 1
    floor: 1.0e-5
    reason: The gradient's norm is one number, from FP32 sums that are taken in a tree or row by row.
  update.newton_schulz:
    size: 2
    peak: 4
    bias: 0.25
    floor: 1.0e-3
    reason: >-
      Muon's step. The control rounds more often than a fused iteration does (size seen 0.9, peak 1.6), and its errors
      have almost no slope (seen 0.08). The floor is for FP32, whose roundings the iteration multiplies by up to 485.
  replicas:
    size: 1
    peak: 1
    bias: 1
    reason: Replicas are compared by hash, so any difference is a finding and these numbers play no part.

# For `vktrain.Shadow`, `vktrain.ShadowCallback` and `vktrain watch` only.
external:
  typical_rounding:
    value: 0.5
    reason: >-
      A typical rounding error, as a share of the largest. Those of a reduce-scatter's steps add up as a random walk.
  perturbation_pairs:
    value: 4
    reason: >-
      How many perturbations of a non-smooth op's input are tried before a call is blamed. Each comes with its
      opposite, so that one of the two points across a near jump.
  fp32_perturbation:
    value: 4
    reason: >-
      The size of such a perturbation in FP32, in roundings. A sum in FP32 gathers several, where a 16-bit result
      has about one.
  updates_to_wait:
    value: 4
    reason: >-
      A result that is still zero after this many checked updates does no work. Each layer that starts at zero holds
      up the gradient for one update, and adaLN-Zero has two in a row.
  max_static_steps:
    value: 4
    reason: >-
      Comparisons of zero with zero end only once the weights move. After more checks in a row than this in which
      none moved, the next waits for its usual turn.
  memory_share:
    value: 0.2
    reason: >-
      Recorded calls, recorded weights and one replay each get this share of the host's available memory, and the
      rest is margin.
  free_layouts:
    value: 12
    reason: >-
      A micro-batch of a new layout is replayed at once. Batches of varying length have dozens, so after this many
      that waits for the budget.
  gradient_elements:
    value: 4194304
    reason: >-
      The most that is kept of the gradient of a module's own weight. Of a 4,096 x 14,336 matrix that is every 14th
      column, so a wrong tile of 16 still shows.
  most_skips:
    value: 24
    reason: >-
      A scaler halves its scale at each skipped step, so after this many in a row it has gone from 2^16 to far below 1.
      The overflow is then no scale's doing.
  near_tie:
    value: 0.06
    reason: >-
      As a share of the scores' RMS. A replay follows the device's choice of an expert if that scores within this of its
      own. That is 16 roundings of BF16, which the layers before a router may have gathered.
  loss_calls:
    value: 2000
    reason: The most torch calls between the model's output and the backward pass that are traced as its loss.
  least_clip_threshold:
    value: 0.05
    reason: >-
      Nobody means to clip the unscaled gradient below this, unless the threshold was evidently multiplied by the
      scale.
  least_telling_scale:
    value: 256
    reason: >-
      A factor of one over a smaller loss scale than this could as well be a division by micro-batches or tokens.
  factor_roundings:
    value: 10
    reason: >-
      Two factors are the same within this many roundings, or errors of the control. In FP32 that is 1e-4.
  collective_elements:
    value: 256
    reason: >-
      Enough elements to tell one message from another, and to show a wrong sum.
  state_elements:
    value: 256
    reason: >-
      State that is reset or zeroed shows in any few elements. These stay on the device until the next round.
  whole_update_on_host:
    value: 1048576
    reason: >-
      The largest weight that the host replays whole, in about a second for Newton-Schulz. Others stay on their
      device.
  whole_update_elements:
    value: 67108864
    reason: >-
      The largest weight that is replayed whole at all. That takes about ten FP32 copies of it.

# How much evidence the checks gather.
sampling:
  follow_ups:
    value: 4
    reason: A borderline result is checked again at once this many times. Five scores of 1.15 reach the alarm.
  alike_calls:
    value: 3
    reason: A head in chunks makes hundreds of calls with the same shapes and strides. Its own result covers the rest.
  replay_elements:
    value: 131072
    reason: The elements of each parameter whose sum and update a full replay checks. In a small model that is all.
  host_slice:
    value: 16
    reason: The side of a tile that the host computes again. Three tiles of each linear are under 1% of its work.
  host_always_flops:
    value: 3.0e+7
    reason: A call as small as this costs the host less than its slices would.
  host_most_flops:
    value: 2.0e+11
    reason: A few seconds of one core. Of a larger call that exceeds a limit, the host confirms only the worst rows.
  spot_tokens:
    value: 512
    reason: Three spot checks in four take only a prefix of a longer sequence, of at least this many tokens.
  spot_elements:
    value: 4096
    reason: The elements of a parameter whose sum and update a spot check takes.
  spot_whole_elements:
    value: 262144
    reason: Up to this size, a whole call is replayed in less time than its slices are.
  spot_slice:
    value: 128
    reason: The side of a spot check's tile. Its 16,384 elements widen the limits by only 3%.
  product_slice:
    value: 64
    reason: The side of the tile of a quantized product that every step checks. It shows a 0.5% shrink in BF16.
  product_layers:
    value: 2
    reason: The layers in which a step checks such tiles, each of one linear. A linear's take some 300 small kernels.
  shard_elements:
    value: 4096
    reason: A smaller shard is judged with the whole tensor, since its control's error can be near zero by chance.
  evaluation_windows:
    value: 2
    reason: What each rank scores again. Some kernels are wrong only from two sequences on.
  bench_steps:
    value: 5
    reason: The most steps that `bench` checks while its verdict is inconclusive, which is one and its follow-ups.
  verify_draws:
    value: 5
    reason: The most draws of inputs for a borderline row, which is one and its follow-ups.
  verify_tokens:
    value: 512
    reason: The tokens of the whole-model check, which the host replays for every block. It takes two sequences at least.
  verify_vocabulary:
    value: 4099
    reason: >-
      The most for a single op, since each call makes a gradient of the whole table. It is a prime, so it fills no
      tile evenly. The model's own rows meet the real vocabulary.
  verify_fp16_loss_scale:
    value: 256.0
    reason: Large enough for few gradients to underflow, and too small for any to overflow.

# When each depth is due, and how `shadow.budget` thins that.
schedule:
  spot_flops:
    value: 1.0e+11
    reason: A rank trains about this much between two spot checks, so a real recipe has one at every step.
  most_spot_interval:
    value: 8
    reason: However small the model, until the clock thins them.
  replay_interval:
    value: 100
    reason: A full replay is due this often, and runs if the budget has room for it.
  wiring_interval:
    value: 1000
    reason: Only the wiring's replay sees what goes wrong between blocks, so it waits no longer, whatever the budget.
  spot_share:
    value: 0.25
    reason: The share of the budget beyond which spot checks are thinned. Forced replays do not count against it.
  longest_wait:
    value: 96
    reason: They take more, up to the whole budget, if a block would otherwise wait longer than this many steps.
  free_spot_seconds:
    value: 0.3
    reason: Nobody notices this much, so a run of a few seconds is not thinned at all.
  spent_share:
    value: 0.75
    reason: Stalls and cold caches cost a little that no clock sees, so part of the budget is left unspent.
  least_recording_bytes:
    value: 536870912
    reason: >-
      One step records as many blocks as fit in twice the model's size, or in this much if that is more, and in half
      of the free memory. The other blocks wait for the next step.

# In units of the format's rounding error, times what healthy replays have shown to be usual for that invariant.
invariants:
  peak_per_rms:
    value: 4.0
    reason: The largest of some thousand normal deviates. The worst channel counts as this much less than the RMS.
  suspicious:
    value: 5.0
    reason: A value that calls a replay. That costs only time, so it may lie within the healthy range.
  noisy:
    value: 2.5
    reason: The identity between q and k is typically 3 where the others are 1, so its unit is this much larger.
  most_imbalance:
    value: 100.0
    reason: >-
      A difference is measured against both sides' sums of squares, but against no more than this multiple of the
      smaller. Healthy sides are alike, and one huge wrong element inflates only its own.
  recent_decay:
    value: 0.95
    reason: What is recent is the highest value so far, lowered by this at each step, as AdamW's second moment forgets.
  recent_share:
    value: 0.1
    reason: A step's sums of squares count as at least this share of the recent ones.
  above_recent:
    value: 4.0
    reason: >-
      A gross value must also be this many times the recent ones. Where a model saturates or has learnt its text by
      heart, values are high and erratic for many steps, and corruption comes out of the blue.
  gross:
    value: 20.0
    reason: A value that is a finding unless a replay explains it (seen 9.4, at a learning rate of 0.01).
  slope_drift:
    value: 1.0
    reason: The slope between the two sides that a step may have without adding to their running sum.
  slope_alarm:
    value: 8.0
    reason: The running sum of slopes that calls a replay. A 1% shrink in BF16 reaches it in about two steps.
  most_usual:
    value: 4.0
    reason: How far clean replays alone may raise what is usual, so that a fault which they miss cannot become usual.
  usual_per_control_error:
    value: 4.0
    reason: >-
      It may rise further, to this multiple of the control's error in the block's backward pass, or for a noisy identity
      in any of its ops. A value below that is no finding.
  forgetting:
    value: 0.995
    reason: What is usual falls back by this factor at each step.
  recipe_units:
    value: {fp8: 0.035, fp8_rowwise: 0.024, mxfp8: 0.024, int8: 0.016}
    reason: >-
      The unit of a quantized layer, in place of its dtype's rounding. With these the noisiest identity, that of up and
      down, is typically 1.1, as it is in BF16 (at widths 64 and 512).
