"""The signatures of mamba-ssm 2.3.2 and causal-conv1d 1.7.0, written out: both need CUDA."""

import inspect

from linattn.compat import causal_conv1d, mamba_ssm

THEIRS = {
    "selective_scan_fn": (
        "u, delta, A, B, C, D=None, z=None, delta_bias=None, delta_softplus=False, "
        "return_last_state=False"
    ),
    "mamba_inner_fn": (
        "xz, conv1d_weight, conv1d_bias, x_proj_weight, delta_proj_weight, out_proj_weight, "
        "out_proj_bias, A, B=None, C=None, D=None, delta_bias=None, B_proj_bias=None, "
        "C_proj_bias=None, delta_softplus=True, checkpoint_lvl=1, b_rms_weight=None, "
        "c_rms_weight=None, dt_rms_weight=None, b_c_dt_rms_eps=1e-06"
    ),
    "mamba_chunk_scan_combined": (
        "x, dt, A, B, C, chunk_size, D=None, z=None, dt_bias=None, initial_states=None, "
        "seq_idx=None, cu_seqlens=None, dt_softplus=False, dt_limit=(0.0, inf), "
        "return_final_states=False, return_varlen_states=False"
    ),
    "mamba_split_conv1d_scan_combined": (
        "zxbcdt, conv1d_weight, conv1d_bias, dt_bias, A, D, chunk_size, initial_states=None, "
        "seq_idx=None, dt_limit=(0.0, inf), return_final_states=False, activation='silu', "
        "rmsnorm_weight=None, rmsnorm_eps=1e-06, outproj_weight=None, outproj_bias=None, "
        "headdim=None, ngroups=1, norm_before_gate=True"
    ),
    "selective_state_update": (
        "state, x, dt, A, B, C, D=None, z=None, dt_bias=None, dt_softplus=False, "
        "state_batch_indices=None"
    ),
    "causal_conv1d_fn": (
        "x, weight, bias=None, seq_idx=None, initial_states=None, return_final_states=False, "
        "final_states_out=None, activation=None"
    ),
    "causal_conv1d_update": (
        "x, conv_state, weight, bias=None, activation=None, cache_seqlens=None, "
        "conv_state_indices=None"
    ),
    "causal_conv1d_varlen_states": "x, cu_seqlens, state_len",
}


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    assert all(x.kind is x.POSITIONAL_OR_KEYWORD for x in parameters)
    return ", ".join(str(x.replace(annotation=x.empty)) for x in parameters)


def test_the_names_orders_and_defaults_are_theirs():
    ours = {
        name: signature(getattr(module, name))
        for module in (mamba_ssm, causal_conv1d)
        for name in module.__all__
    }
    assert ours == THEIRS
