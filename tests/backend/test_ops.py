import pytest
import torch

import vktrain_cpu.ops
from tests.support.meter import Meter
from vktrain.backend import Ops
from vktrain.numerics.ops import ReferenceOps
from vktrain_cpu import CpuOps
from vktrain_cuda import CudaOps

ALL_OPS = [Ops, CpuOps, CudaOps, ReferenceOps]


def attention_one_query_at_a_time(q, k, v, segments):
    (batch, heads, queries, size), keys = q.shape, k.shape[2]
    out = torch.zeros_like(q)
    for b in range(batch):
        for t in range(queries):
            own = keys - queries + t
            seen = [s for s in range(own + 1) if segments is None or segments[b, s] == segments[b, own]]
            for h in range(heads):
                shared = h * k.shape[1] // heads
                out[b, h, t] = (k[b, shared, seen] @ q[b, h, t] / size**0.5).softmax(0) @ v[b, shared, seen]
    return out


@pytest.mark.parametrize("ops", ALL_OPS)
@pytest.mark.parametrize(
    ("queries", "keys", "packed"), [(9, 9, False), (9, 9, True), (1, 9, False), (4, 9, True), (199, 199, False)]
)
def test_attention_is_causal_grouped_and_aligned_bottom_right(ops, queries, keys, packed):
    torch.manual_seed(0)
    q, k, v = torch.randn(2, 4, queries, 8), torch.randn(2, 2, keys, 8), torch.randn(2, 2, keys, 8)
    segments = torch.tensor([[-1, -1, 0, 0, 0, 0, 1, 1, 1], [0, 0, 0, 1, 1, 1, 1, -1, -1]]) if packed else None
    expected = attention_one_query_at_a_time(q.double(), k.double(), v.double(), segments)
    torch.testing.assert_close(ops().attention(q, k, v, segments), expected.float())


def test_documents_on_the_cpu_have_the_gradients_of_fp64_and_no_mask():
    torch.manual_seed(0)
    *operands, upstream = (torch.randn(2, 300, heads, 4).transpose(1, 2).requires_grad_() for heads in (4, 2, 2, 4))
    segments = torch.tensor([[-1] * 7 + [0] + [1] * 200 + [2] * 90 + [-1] * 2, [0] * 300])
    with Meter() as meter:
        got = CpuOps().attention(*operands, segments)
        ours = got, *torch.autograd.grad(got, operands, upstream)
    assert meter.peak["host"] < 2 * 300 * 300
    exact = ReferenceOps().attention(*(t.double() for t in operands), segments).float()
    torch.testing.assert_close(ours, (exact, *torch.autograd.grad(exact, operands, upstream)))


@pytest.mark.parametrize("ops", ALL_OPS)
def test_the_head_in_chunks_is_cross_entropy(ops, monkeypatch):
    monkeypatch.setattr(ops, "logits_per_chunk", 200)
    monkeypatch.setattr("vktrain.numerics.ops.elements_at_once", lambda device: 100)
    torch.manual_seed(0)
    x, weight, targets = torch.randn(3, 7, 16), torch.randn(50, 16), torch.randint(50, (3, 7))
    expected = -torch.nn.functional.cross_entropy((x.double() @ weight.double().T).mT, targets, reduction="none")
    torch.testing.assert_close(ops().linear_logprobs(x, weight, targets), expected.float())
    assert ops().linear_logprobs(x.bfloat16(), weight.bfloat16(), targets).dtype == torch.float32


@pytest.mark.parametrize("native", [{torch.float32}, {torch.float32, torch.bfloat16}])
def test_a_bf16_linear_is_rounded_once_with_or_without_instructions_for_it(native, monkeypatch):
    monkeypatch.setattr(vktrain_cpu.ops, "_NATIVE", native)
    torch.manual_seed(0)
    x, weight = torch.randn(32, 256).bfloat16(), torch.randn(24, 256).bfloat16()
    exact = (x.double() @ weight.double().T).bfloat16()
    assert (CpuOps().linear(x, weight) == exact).float().mean() > 0.99


@pytest.mark.parametrize("large", [0, 1 << 21])
@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        ("attention", [(2, 4, 131, 8), (2, 2, 131, 8), (2, 2, 131, 8)]),
        ("attention", [(1, 3, 257, 6)] * 3),
        ("rms_norm", [(2, 3, 5, 16), (16,)]),
        ("rope", [(2, 3, 5, 16), (5, 16), (5, 16)]),
        ("linear", [(2, 5, 16), (7, 16)]),
    ],
)
def test_the_cpu_kernels_have_the_gradients_of_the_formulas_in_fp64(op, shapes, large, monkeypatch):
    monkeypatch.setattr(vktrain_cpu.ops, "_LARGE", large)
    torch.manual_seed(0)
    operands, constants = [torch.randn(shape) for shape in shapes], [1e-5] * (op == "rms_norm")

    def results(ops, dtype):
        inputs = [operand.to(dtype).clone().requires_grad_() for operand in operands]
        out = getattr(ops, op)(*inputs, *constants)
        upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(dtype)
        return [tensor.float() for tensor in (out, *torch.autograd.grad(out, inputs, upstream))]

    torch.testing.assert_close(results(CpuOps(), torch.float32), results(ReferenceOps(), torch.float64))


def test_bf16_attention_with_instructions_for_it_is_within_its_roundings_of_fp64(monkeypatch):
    monkeypatch.setattr(vktrain_cpu.ops, "_NATIVE", {torch.float32, torch.bfloat16})
    torch.manual_seed(0)
    *operands, upstream = (torch.randn(1, heads, 128, 8).bfloat16().requires_grad_() for heads in (2, 1, 1, 2))
    got, exact = CpuOps().attention(*operands), ReferenceOps().attention(*(t.double() for t in operands))
    results = [(out, *torch.autograd.grad(out, operands, upstream.to(out.dtype))) for out in (got, exact)]
    for ours, expected in zip(*results, strict=True):
        assert (ours.double() - expected).norm() / expected.double().norm() < 2**-7


@pytest.mark.parametrize(("length", "is_kept"), [(256, True), (512, False)])
def test_the_cpu_keeps_the_probabilities_of_a_short_attention_only(length, is_kept):
    q, k, v = (torch.zeros(4, 16, length, 64, requires_grad=True) for _ in range(3))
    kept = {}
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.update({t.data_ptr(): t.numel()}), lambda t: t):
        CpuOps().attention(q, k, v)
    causal_half = 4 * 16 * length * length / 2
    assert (sum(kept.values()) >= 3 * q.numel() + causal_half) == is_kept
