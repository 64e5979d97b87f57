import math

import pytest
import torch
from contract import BF16, BOUNDS, F16, F32, F64, assert_within, random_mask, short, tokens
from matplotlib import pyplot
from torch.nn.functional import cosine_similarity, elu, scaled_dot_product_attention

import linattn
from linattn.feature_maps import Learned, RandomFeatures
from linattn.parity import compare

FIGURES = (
    "output_error",
    "cosine_similarity",
    "softmax_entropy",
    "linear_entropy",
    "top_key_agreement",
)


@pytest.mark.parametrize("is_causal", [True, False])
@pytest.mark.parametrize("block", [1, 1000, 1 << 22])
def test_the_figures_are_those_of_whole_matrices(device, is_causal, block, monkeypatch):
    monkeypatch.setattr(linattn.parity, "_BLOCK_WEIGHTS", block)
    query, key, value = tokens((2, 1, 37, 8), device, F64, heads=(2, 1))
    seen = torch.ones(37, 37, dtype=torch.bool, device=device)
    seen = seen.tril() if is_causal else seen
    softmax = (query @ key.mT / 8**0.5).masked_fill(~seen, -math.inf).softmax(-1)
    linear = (elu(query) + 1) @ (elu(key) + 1).mT * seen
    linear /= linear.sum(-1, keepdim=True)
    exact, ours = softmax @ value, linear @ value
    expected = [
        (ours - exact).norm(dim=(2, 3)).norm(dim=0) / exact.norm(dim=(2, 3)).norm(dim=0),
        cosine_similarity(ours, exact, dim=-1).mean((0, 2)),
        *(torch.special.entr(x).sum(-1).mean((0, 2)) for x in (softmax, linear)),
        (softmax.argmax(-1) == linear.argmax(-1)).double().mean((0, 2)),
    ]
    report = compare(query, key, value, is_causal=is_causal, eps=0.0)
    for name, figure in zip(FIGURES, expected, strict=True):
        assert_within(getattr(report, name), figure, 1e-10, name)
    assert_within(report.softmax_map, softmax[0], 1e-10)
    assert_within(report.linear_map, linear[0], 1e-10)
    assert report.drift.max() < 1e-13


def test_padding_and_packing_change_nothing():
    inputs = tokens((2, 2, 20, 8), "cpu", F64)
    plain = compare(*inputs, is_causal=True, feature_map=torch.sigmoid)
    padded = [
        torch.nn.functional.pad(x, (0, 0, 3, 0), value=fill)
        for x, fill in zip(inputs, (0, math.nan, math.nan), strict=True)
    ]
    packed = [torch.cat([*x[:, None], x[:1] * math.nan], 2) for x in padded]
    report = compare(
        *packed,
        is_causal=True,
        feature_map=torch.sigmoid,
        cu_seqlens=torch.tensor([0, 23, 23, 46]),
        key_padding_mask=(torch.arange(69) % 23 < 3)[None],
    )
    for name in FIGURES:
        assert_within(getattr(report, name), getattr(plain, name), 1e-10, name)
    assert report.drift.max() < 1e-13


def test_drift_exposes_a_map_that_looks_across_tokens():
    inputs = tokens((1, 1, 30, 8), "cpu")
    assert compare(*inputs, feature_map=lambda x: (x - x.sum(2, keepdim=True)).exp()).drift > 0.1


def test_cross_lengths_in_half_precision():
    inputs = tokens((1, 1, 30, 8), "cpu", BF16, query_length=7)
    exact = scaled_dot_product_attention(*(x.double() for x in inputs), scale=1.0)
    error = (linattn.linear_attention(*inputs) - exact).norm() / exact.norm()
    assert_within(compare(*inputs, softmax_scale=1.0).output_error[0], error, 1e-5)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=short)
@pytest.mark.parametrize("name", ["elu", "module", "random"])
def test_under_autocast(device, dtype, name):
    module = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Softplus())
    maps = {"elu": "elu", "module": module.to(device), "random": RandomFeatures(8, 16).to(device)}
    inputs = tokens((1, 2, 40, 8), device)
    plain = compare(*inputs, is_causal=True, feature_map=maps[name])
    with torch.autocast(device, dtype):
        report = compare(*inputs, is_causal=True, feature_map=maps[name])
    assert torch.equal(report.softmax_map, plain.softmax_map)
    for figure in ("output_error", "linear_entropy", "linear_map"):
        assert_within(getattr(report, figure), getattr(plain, figure), BOUNDS[dtype], figure)


@pytest.mark.parametrize("dtype", [F32, F16], ids=short)
def test_the_weights_of_tiny_features(device, dtype):
    phi = RandomFeatures(64, 256).to(device)
    inputs = [4 * x for x in tokens((1, 1, 30, 64), device, dtype)]
    weights = phi(inputs[0].double()) @ phi(inputs[1].double()).mT
    expected = weights[0] / weights[0].sum(-1, keepdim=True)
    assert_within(compare(*inputs, feature_map=phi).linear_map, expected, 1e-4)


def test_no_tensor_is_as_large_as_the_weights(monkeypatch):
    monkeypatch.setattr(linattn.parity, "_BLOCK_WEIGHTS", 1 << 16)
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        report = compare(*tokens((1, 1, 1000, 4), "cpu"))
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 1000 * 1000
    assert_within(report.linear_map.sum(-1), torch.ones(1, 256), 1e-5)


def test_it_prints_and_plots():
    report = compare(*tokens((1, 3, 20, 8), "cpu"))
    header, *heads, mean = str(report).splitlines()
    assert header.startswith("head  output error")
    assert heads[2].split()[:2] == ["2", f"{report.output_error[2]:.3f}"]
    assert mean.split()[:2] == ["mean", f"{report.output_error.mean():.3f}"]
    pyplot.switch_backend("agg")
    left, right, _ = report.plot(head=1).axes
    assert (left.get_title(), right.get_title()) == ("softmax, head 1", "linear, head 1")
    assert_within(torch.tensor(right.images[0].get_array()), report.linear_map[1], 1e-6)


def test_nothing_to_compare():
    with pytest.raises(ValueError, match="nothing to compare"):
        compare(*tokens((1, 1, 0, 8), "cpu"))


def test_gates_are_refused():
    x = torch.zeros(1, 2, 4, 8)
    with pytest.raises(ValueError, match="log_decay must be None"):
        compare(x, x, x, is_causal=True, log_decay=-x)


@pytest.mark.parametrize("feature_map", ["elu", None, Learned(2, 8, 6)], ids=["elu", "none", "map"])
def test_a_window_is_measured_by_its_own_weights(feature_map):
    query, key, _ = tokens((1, 2, 40, 8), "cpu", heads=(4, 2))
    mask = random_mask((1, 40), 0.2, "cpu")
    options = {"window": 5, "sinks": 2, "feature_map": feature_map, "softmax_scale": 0.5}
    options |= {"key_padding_mask": mask, "cu_seqlens": torch.tensor([0, 15, 40])}
    options["linear_log_weight"] = torch.tensor([-3.0, -1.0])
    one_hot = torch.eye(40).expand(1, 2, 40, 40)  # makes the outputs the weights
    report = compare(query, key, one_hot, is_causal=True, **options)
    ours = linattn.windowed_attention(query, key, one_hot, **options)[0]
    softmax = linattn.windowed_attention(query, key, one_hot, **options | {"window": 40})[0]
    assert_within(report.linear_map, ours, 1e-5)
    error = (ours - softmax).flatten(1).norm(dim=1) / softmax.flatten(1).norm(dim=1)
    assert_within(report.output_error, error, 1e-5)
    assert report.drift.max() < 1e-5


def test_a_whole_window_has_no_gap_and_a_window_must_be_causal():
    inputs = tokens((2, 2, 30, 8), "cpu")
    report = compare(*inputs, is_causal=True, window=30)
    assert report.output_error.max() < 1e-5
    assert report.top_key_agreement.min() == 1
    assert_within(report.linear_entropy, report.softmax_entropy, 1e-5)
    with pytest.raises(ValueError, match="window needs is_causal=True"):
        compare(*inputs, window=30)
