"""The offload's host side: what it sends to a chip, how often, and that no weight there is ever stale."""

import copy
from collections import Counter

import pytest
import torch
import torch.nn.functional as F

from tests.backend.test_emulated import exactly_rounded, linear_and_gradients
from tests.harness import column, train
from vktrain.backend import FP32, NumberFormat
from vktrain_offload.ops import InvariantOffloadOps, OffloadOps


class HalfChip:
    """Takes FP16, as an ATOM does, and keeps a list of what it was sent."""

    format, dtype, weight_bytes = NumberFormat(5, 9), torch.float16, 1 << 20

    def __init__(self):
        self.sent = []

    def upload(self, matrix, is_finite):
        assert matrix.is_contiguous() and matrix.dtype == self.dtype and is_finite == matrix.isfinite().all()
        self.sent.append(matrix)
        return matrix

    def multiply(self, a_MK, b_KN):
        return (a_MK.float() @ b_KN.float()).half()

    def uploads_of(self, *shape):
        return sum(matrix.shape == shape for matrix in self.sent)


@pytest.fixture
def operands():
    """An input, a weight and an output's gradient. Only the weight is padded to 128 x 192."""
    torch.manual_seed(0)
    return torch.randn(20, 150), torch.randn(100, 150), torch.randn(20, 100)


def assert_right(got, *operands):
    for result, exact in zip(got, linear_and_gradients(F.linear, *(t.double() for t in operands)), strict=True):
        assert (result - exact).norm() <= 2**-9 * exact.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_an_operand_is_rounded_once_to_the_chips_mantissa_with_ties_to_even(dtype):
    torch.manual_seed(0)
    # Each row's norm is between 64 and 128, so its scale is 1. In FP16, half of the values are ties.
    x, chip = (torch.randn(64, 64).sign() * (8 + 7 * torch.rand(64, 64))).to(dtype), HalfChip()
    OffloadOps(chip).linear(x, torch.ones(100, 64, dtype=dtype))
    assert chip.sent[1].tolist() == [[exactly_rounded(v, chip.format, "nearest") for v in row] for row in x.tolist()]


@pytest.mark.parametrize("size", [1e-28, 1e-20, 1, 1e25])
def test_rows_whose_squares_are_beyond_fp32_keep_their_precision(operands, size):
    x, weight, dy = operands
    dy[3] = 0
    assert_right(linear_and_gradients(OffloadOps(HalfChip()).linear, x, weight, dy * size), x, weight, dy * size)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_matrix_of_several_bands_is_right_in_every_layout(dtype):
    torch.manual_seed(0)
    x, weight = torch.rand(700, 300) * torch.logspace(-9, 9, 700)[:, None], torch.rand(200, 300)
    x, weight = x.to(dtype), weight.to(dtype)
    for laid_out in (x, x.T.contiguous().T, x.repeat_interleave(2, dim=1)[:, ::2]):
        got = OffloadOps(HalfChip()).linear(laid_out, weight)
        torch.testing.assert_close(got.double(), x.double() @ weight.double().T, rtol=2**-7, atol=0)


@pytest.mark.parametrize("ops", [OffloadOps, InvariantOffloadOps])
def test_a_weight_is_sent_once_for_all_passes_and_all_its_copies(operands, ops):
    linear = ops(chip := HalfChip()).linear
    for _ in range(3):
        assert_right(linear_and_gradients(linear, *operands), *operands)
    assert chip.uploads_of(128, 192) == 1


@pytest.mark.parametrize("axis", [0, 1])
def test_a_weight_with_one_tiny_line_is_scaled_for_each_direction(operands, axis):
    x, weight, dy = (t.abs() for t in operands)
    weight.select(axis, 5).mul_(1e-12)
    linear = OffloadOps(chip := HalfChip()).linear
    exact = linear_and_gradients(F.linear, x.double(), weight.double(), dy.double())
    for _ in range(2):
        got = linear_and_gradients(linear, x, weight, dy)
        torch.testing.assert_close([t.double() for t in got], exact, rtol=2**-8, atol=0)
    assert chip.uploads_of(128, 192) == 2


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.data[-1, -1].add_(50),
        lambda w: w.data.copy_(w.data.flip(0)),
        lambda w: w.detach().numpy().__imul__(-1),
        lambda w: setattr(w, "data", w.data.T.contiguous().view(100, 150)),
    ],
)
def test_a_write_that_autograd_does_not_see_reaches_the_chip(operands, write):
    (x, weight, _), linear = operands, OffloadOps(HalfChip()).linear
    linear(x, weight)
    version = weight._version
    write(weight)
    assert weight._version == version
    assert (linear(x, weight) - x @ weight.T).norm() <= 2**-9 * (x @ weight.T).norm()


def test_a_sharded_engine_can_free_a_weight_and_gather_another_into_its_place(operands):
    (x, weight, _), linear = operands, OffloadOps(HalfChip()).linear
    before, storage, negated = linear(x, weight), weight.untyped_storage(), -weight
    storage.resize_(0)
    storage.resize_(weight.nbytes)
    weight.data.copy_(negated)
    assert torch.equal(linear(x, weight), -before)


def test_a_square_weight_is_not_taken_for_its_transpose():
    torch.manual_seed(0)
    x, weight, linear = torch.rand(3, 64), torch.rand(64, 64), OffloadOps(HalfChip()).linear
    for each in (weight, weight.T, weight.T.contiguous()):
        torch.testing.assert_close(linear(x, each), x @ each.T, rtol=2**-9, atol=0)


def test_weights_leave_the_chip_when_it_is_full_or_after_an_update_and_reruns_send_their_own(operands):
    (x, weight, _), chip = operands, HalfChip()
    chip.weight_bytes = 2 * 128 * 192 * 2
    ops, counts = OffloadOps(chip), []
    for factor in (1, 2, 1, 3, 1, 2):
        ops.linear(x, factor * weight)
        counts.append(chip.uploads_of(128, 192))
    assert counts == [1, 2, 2, 3, 3, 4]
    rerun = copy.deepcopy(ops)
    rerun.linear(x, weight)
    assert (chip.uploads_of(128, 192), rerun.chip.uploads_of(128, 192)) == (4, 5)
    torch.optim.SGD([torch.zeros(1)]).step()
    ops.linear(x, weight)
    assert chip.uploads_of(128, 192) == 5


@pytest.mark.parametrize("ops", [OffloadOps, InvariantOffloadOps])
def test_a_plugins_chip_with_only_mm_gets_fresh_contiguous_fp32_operands(ops):
    class Plugin:
        format, counts = FP32, Counter()

        def mm(self, a_MK, b_KN):
            assert all(t.is_contiguous() and t.dtype == torch.float32 and not t.shape[1] % 64 for t in (a_MK, b_KN))
            result_MN = a_MK @ b_KN
            b_KN.zero_()
            return result_MN

    torch.manual_seed(0)
    operands = torch.randn(130, 50), torch.randn(70, 50), torch.randn(130, 70)
    assert_right(linear_and_gradients(ops(Plugin()).linear, *operands), *operands)


def test_the_result_may_be_changed_in_place(operands):
    x, weight, _ = operands
    OffloadOps(HalfChip()).linear(x.requires_grad_()[None], weight).mul_(2).sum().backward()
    torch.testing.assert_close(x.grad, 2 * weight.sum(0).expand_as(x), rtol=2**-8, atol=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [["precision=bf16"], ["precision=fp32", "engine=fsdp"]])
def test_keeping_weights_changes_no_bit_of_a_run_that_evaluates_and_resumes(settings, tmp_path, monkeypatch):
    settings = ["backend=emulated", "model.layers=1", "steps=3", "micro_batch_size=2", "eval.every=1", *settings]
    train(tmp_path / "kept", *settings, "stop_at=2")
    kept = train(tmp_path / "kept", *settings)
    monkeypatch.setattr("vktrain_offload.weights._hash", lambda weight: object())
    sent_anew = train(tmp_path / "anew", *settings)
    assert column(tmp_path / "kept", "loss") == column(tmp_path / "anew", "loss")
    assert kept.eval_loss == sent_anew.eval_loss
