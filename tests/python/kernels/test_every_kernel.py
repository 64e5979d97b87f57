"""Small calls that launch every instance of every CUDA kernel, for compute-sanitizer to watch.

They run no reference, whose launches the sanitizer would have to follow too.
"""

import itertools
import re
from pathlib import Path

import pytest
import torch
from contract import BF16, F16, F32, F64

import linattn
from linattn._ops.convolution import step_on_last_inputs
from linattn.check import _operators as operators
from linattn.check._cases import packed
from linattn.check._measure import Case, run_kernels


def cases(names, *dtypes_and_sizes, length=100):
    """Two packed sequences of one head, for each operator and each pair of dtype and size."""
    return [
        Case(getattr(operators, name), dtype, size, length, heads=1, variant=packed)
        for name in names.split()
        for dtype, size in dtypes_and_sizes
    ]


def decay_on_shared_keys(draw):
    bare = {"feature_map": "identity", "normalize": False}
    operator = operators.attention(draw, draw.decays(draw.heads), **bare)
    shared = {name: draw.tokens(1, draw.size) for name in ("query", "key")}
    return operator._replace(tokens=operator.tokens | shared)


def convolution_on_last_inputs(draw):
    """Its step runs on states that keep W inputs, as other packages' do."""

    def step(state, tokens, weights, slots):
        longer = torch.nn.functional.pad(state, (1, 0))
        return step_on_last_inputs(tokens["x"], *weights.values(), longer, "silu", slots=slots)

    return operators.causal_conv1d(draw)._replace(step=step)


# The gated sweeps have an instance for each dtype and for 64, 128 and 256 channels.
GATED_WIDTHS = [(BF16, 64), (BF16, 128), (BF16, 256), (F16, 24), (F16, 72), (F16, 200)]
TENSOR_CORE_WIDTHS = [(BF16, 48), (BF16, 128), (F16, 64), (F16, 72)]
PROMPT = 20  # a step of this many tokens takes the chunked kernels
SPLIT = 300  # two sequences of this length are split into segments

CASES = [
    # fused
    *cases("linear_attention", *TENSOR_CORE_WIDTHS, length=SPLIT),
    # gated, on raw operands
    *cases("retention gated_delta_rule", *GATED_WIDTHS),
    *cases("ssd", (BF16, 64), (F16, 64)),
    # A block sums the gradients of the two heads that share a key.
    *(
        Case(operator, dtype, size, length=70, heads=2)
        for operator in (decay_on_shared_keys, operators.gated_delta_rule)
        for dtype, size in [(BF16, 8), (BF16, 72), (F16, 8), (F16, 72)]
    ),
    # gated, on computed operands. A normalised forward pass takes the additive rule's sweep.
    *cases("gla kda rwkv7 attention_with_token_decay", *GATED_WIDTHS),
    *cases("gated_delta_rule attention_with_channel_decay", (BF16, 153), (F16, 20)),
    # gated and split, with both forms of a transition
    Case(operators.gated_delta_rule, BF16, 128, length=1100, heads=1, batch=1),
    Case(operators.gla, BF16, 32, length=1100, heads=1, batch=1),
    # general, with its arrays in shared memory and in the workspace
    *cases("attention_with_channel_decay", (F32, 20), (F64, 5), length=SPLIT),
    *cases("linear_attention", (F32, 200), (F16, 264), length=30),
    *cases("kda rwkv7", (F32, 24), (F32, 200), (F64, 5), length=30),
    *cases("ssd", (F32, 24), (F32, 200), (F64, 5), length=SPLIT),
    # RWKV-6's shift
    *cases("rwkv6", (BF16, 64), (F64, 5)),
    # the gradients of raw gates
    *cases("kda_on_raw_gates", (BF16, 64), (F32, 24), (F64, 5)),
    # non-causal: fused, gated and general
    Case(operators.non_causal_attention, BF16, 64, length=70, batch=1),
    Case(operators.non_causal_attention, BF16, 153, length=70, batch=1),
    Case(operators.non_causal_attention, F32, 20, length=70, batch=1),
    # the window, on tensor cores and in general
    *cases("windowed_attention", *TENSOR_CORE_WIDTHS, length=200),
    *cases("windowed_attention", (BF16, 20), (F32, 136), (F64, 5)),
    # the convolution, with four channels to a thread and with one
    *cases("causal_conv1d", (F32, 8), (BF16, 132), (F16, 8)),
    *cases("causal_conv1d", (F32, 5), (BF16, 5), (F16, 5), (F64, 5)),
    Case(convolution_on_last_inputs, BF16, 8, length=30),
    # the norm: in registers, too wide for them, and one channel at a time
    *(
        Case(operators.gated_rms_norm, dtype, size, length=5)
        for dtype, size in [(BF16, 64), (F16, 520), (F32, 4104), (BF16, 5), (F64, 5)]
    ),
    # the mLSTM's gates and divisor
    *cases("mlstm", (BF16, 64), (F32, 5), (F64, 5)),
    # the diagonal scans, which a GPU splits at this length
    *cases("selective_scan gated_scan rwkv4", (BF16, 132), (F64, 5)),
]


def with_values_first(state):
    """The same state, with each [K, V] matrix stored as [V, K]."""
    if isinstance(state, linattn.WindowState):
        return state
    return operators.map_state(lambda x: x.mT.contiguous().mT if x.dim() == 4 else x, state)


def launch(case, device):
    """Every result of a forward pass, a backward pass, and steps on each layout of the state."""
    operator = case.draw()
    run = run_kernels(operator, torch.device(device))
    results = [run.out, *run.gradients.values()]
    if operator.step is not None:
        weights = {name: x.to(device) for name, x in operator.weights.items()}
        slots = torch.arange(case.batch).flip(0).to(device)
        state = operators.map_state(torch.Tensor.detach, run.state)
        for pool, length in itertools.product((state, with_values_first(state)), (1, PROMPT)):
            tokens = {name: x[:, :length].to(device) for name, x in operator.tokens.items()}
            results.append(operator.step(pool, tokens, weights, slots=slots))
            results += operators.state_parts(pool)
    return results


@pytest.mark.beyond_emulation
@pytest.mark.parametrize("case", CASES, ids=lambda case: re.sub(r"\W+", "-", str(case)))
def test_a_call_gives_finite_results(device, case):
    assert all(x.cpu().isfinite().all() for x in launch(case, device))


def kernels_in(library):
    """The names under which a library registers its kernels with the CUDA runtime."""
    names = re.findall(rb"(?<=\0)_ZN7linattn4cuda\w+_kernel\w+(?=\0)", library.read_bytes())
    demangled = {torch._C._demangle(name.decode()) for name in names}
    return {x for x in demangled if re.search(r"_kernel[<(]", x)}  # and not only its file's name


def test_the_calls_launch_every_kernel_of_the_library(device):
    if device != "cuda":
        pytest.skip("needs a GPU")
    built = kernels_in(Path(linattn.cmake_prefix_path, "lib", "liblinattn.so"))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for case in CASES:
            launch(case, device)
    assert built
    missing = built - {event.name for event in profile.events()}
    assert not missing, "\n".join(sorted(missing))
