"""The functions of the ``causal-conv1d`` package, on :func:`linattn.causal_conv1d`.

Tensors are channels first, ``[B, C, T]``. An output is a transposed view of ``[B, T, C]`` memory,
and an input that is such a view is not copied. ``weight`` is ``[C, W]``, ``bias`` is ``[C]``, and
``activation`` is None, ``"silu"`` or ``"swish"``.
"""

from torch import Tensor

from linattn._core.checks import check_given
from linattn._core.documents import end_to_end
from linattn.compat._checks import check_dims, check_indices
from linattn.compat._convolution import advance, convolve, last_inputs
from linattn.compat._seq_idx import find_sequences, for_first_sequences

__all__ = ["causal_conv1d_fn", "causal_conv1d_update", "causal_conv1d_varlen_states"]


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """:func:`linattn.causal_conv1d` on whole sequences, from ``[B, C, T]`` to ``[B, C, T]``.

    Args:
        seq_idx: ``[B, T]``. No tap crosses a change of number, and a negative number gives 0.
        initial_states: ``[B, C, W - 1]``, the inputs before each row's first token.
        return_final_states: whether to return the last W - 1 inputs too. Not with ``seq_idx``.
        final_states_out: where to write those.
    """
    check_dims("x", x, "B, C, T")
    check_dims("weight", weight, "C, W")
    kept = weight.size(1) - 1
    check_given(
        (*x.shape[:2], kept), initial_states=initial_states, final_states_out=final_states_out
    )
    if seq_idx is not None and return_final_states:
        raise NotImplementedError("linattn: return_final_states is not supported with seq_idx")
    x = x.mT
    sequences = find_sequences(seq_idx, x)
    if seq_idx is not None and sequences is not None:
        history = None if initial_states is None else for_first_sequences(initial_states, sequences)
        padding = end_to_end(seq_idx < 0)
        y = convolve(end_to_end(x), weight, bias, activation, history, sequences.offsets, padding)
        return y.view(x.shape).mT
    if final_states_out is not None and initial_states is not None:
        initial_states = initial_states.clone()  # they may be one tensor, and backward needs these
    y = convolve(x, weight, bias, activation, initial_states).mT
    if not return_final_states:
        return y
    final = last_inputs(x, initial_states, kept)
    return y, final if final_states_out is None else final_states_out.copy_(final)


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """Convolve new tokens, ``[B, C]`` or ``[B, C, T]``, and update ``conv_state`` in place.

    The output is like x, and is that of :func:`causal_conv1d_fn` after the state's inputs.

    Args:
        conv_state: ``[N, C, L]``, the last L inputs, where L is at least W - 1.
        cache_seqlens: ``[B]``. It makes each state a ring, written from this position on.
        conv_state_indices: ``[B]``, each sequence's row. A negative one skips it, and gives 0.
    """
    check_dims("x", x, "B, C", "B, C, T")
    if cache_seqlens is not None:
        check_indices("cache_seqlens", cache_seqlens, x.shape[:1], x.device)
    tokens = x.unsqueeze(1) if x.dim() == 2 else x.mT
    y = advance(tokens, weight, bias, activation, conv_state, conv_state_indices, cache_seqlens)
    return y.squeeze(1) if x.dim() == 2 else y.mT


def causal_conv1d_varlen_states(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    """``[N, C, state_len]``: the last inputs of the sequences packed into x, ``[T, C]``."""
    check_dims("x", x, "T, C")
    check_dims("cu_seqlens", cu_seqlens, "N + 1")
    check_indices("cu_seqlens", cu_seqlens, cu_seqlens.shape, x.device)
    return last_inputs(x[None], None, state_len, cu_seqlens)
