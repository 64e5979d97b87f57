"""The recurrences of flash-linear-attention, and what its layers import, on linattn's operators.

All that ``fla`` spreads over its submodules is here in one. Tokens are ``[B, T, heads, D]``. The
``chunk_``, ``fused_chunk_``, ``fused_recurrent_`` and ``parallel_`` forms of a recurrence run the
same kernels, are all differentiable, and leave ``initial_state`` as it was.

q and k have heads of size K, and v and the output of size V. Unless a function says otherwise, it
returns the output and the ``[N, H, K, V]`` state, which is None without ``output_final_state``.

- ``state_v_first``, or ``transpose_state_layout``: states are ``[N, H, V, K]``.
- ``use_gate_in_kernel``: g goes through :func:`fused_kda_gate` first.
- ``use_beta_sigmoid_in_kernel``: beta goes through a sigmoid, doubled by ``allow_neg_eigval``.
- Options that only tune flash-linear-attention's kernels, such as ``chunk_size``, have no effect.
  Any other that linattn lacks raises ``NotImplementedError``.
"""

from linattn._pickles import publish
from linattn.compat.fla._activations import (
    ACT2FN,
    elu_p1,
    fast_gelu_impl,
    logsigmoid,
    sigmoid,
    sqrelu,
    swiglu,
    swish,
)
from linattn.compat.fla._cache import (
    Cache,
    get_layer_cache,
    require_cache_layer_idx,
    update_layer_cache,
)
from linattn.compat.fla._call import fused_kda_gate
from linattn.compat.fla._conv import causal_conv1d, causal_conv1d_update
from linattn.compat.fla._decayed import (
    chunk_gla,
    chunk_lightning_attn,
    chunk_retention,
    chunk_simple_gla,
    fused_chunk_gla,
    fused_chunk_simple_gla,
    fused_recurrent_gla,
    fused_recurrent_lightning_attn,
    fused_recurrent_retention,
    fused_recurrent_simple_gla,
    parallel_retention,
    parallel_simple_gla,
)
from linattn.compat.fla._delta import (
    chunk_delta_rule,
    chunk_gated_delta_product,
    chunk_gated_delta_rule,
    chunk_kda,
    fused_recurrent_delta_rule,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_kda,
)
from linattn.compat.fla._lightnet import chunk_lightnet
from linattn.compat.fla._linear import (
    chunk_linear_attn,
    fused_recurrent_linear_attn,
    parallel_based,
    parallel_rebased,
)
from linattn.compat.fla._norm_modules import (
    FusedRMSNormGated,
    FusedRMSNormSwishGate,
    L2Norm,
    RMSNorm,
    RMSNormGated,
)
from linattn.compat.fla._norms import (
    l2norm,
    rms_norm,
    rms_norm_gated,
    rms_norm_linear,
    rms_norm_swish_gate_linear,
    rmsnorm_fn,
)
from linattn.compat.fla._preconditioned import (
    chunk_precond_gated_delta_rule,
    chunk_precond_kda,
    fused_recurrent_precond_gated_delta_rule,
    fused_recurrent_precond_kda,
)
from linattn.compat.fla._rwkv import (
    chunk_dplr_delta_rule,
    chunk_iplr_delta_rule,
    chunk_rwkv6,
    chunk_rwkv7,
    fused_mul_recurrent_rwkv7,
    fused_recurrent_dplr_delta_rule,
    fused_recurrent_hgrn,
    fused_recurrent_rwkv4,
    fused_recurrent_rwkv6,
    fused_recurrent_rwkv7,
)
from linattn.compat.fla._short_convolution import ShortConvolution
from linattn.compat.fla._two_keys import (
    chunk_comba,
    chunk_gdn2,
    fused_recurrent_comba,
    fused_recurrent_gdn2,
)
from linattn.compat.fla._unpadding import (
    get_unpad_data,
    get_unpad_indices_and_cu,
    index_first_axis,
    pad_input,
    repad_hidden_states,
    unpad_hidden_states,
)

# These need no signature of their own.
chunk_gdn = chunk_gated_delta_rule
chunk_hgrn = fused_recurrent_hgrn
fused_chunk_based = parallel_based
fused_chunk_delta_rule = chunk_delta_rule
fused_chunk_linear_attn = chunk_linear_attn
fused_chunk_retention = chunk_retention
fused_recurrent_gdn = fused_recurrent_gated_delta_rule
fused_recurrent_iplr_delta_rule = chunk_iplr_delta_rule
fused_recurrent_lightnet = chunk_lightnet
l2_norm = l2norm

__all__ = [
    "ACT2FN",
    "Cache",
    "FusedRMSNormGated",
    "FusedRMSNormSwishGate",
    "L2Norm",
    "RMSNorm",
    "RMSNormGated",
    "ShortConvolution",
    "causal_conv1d",
    "causal_conv1d_update",
    "chunk_comba",
    "chunk_delta_rule",
    "chunk_dplr_delta_rule",
    "chunk_gated_delta_product",
    "chunk_gated_delta_rule",
    "chunk_gdn",
    "chunk_gdn2",
    "chunk_gla",
    "chunk_hgrn",
    "chunk_iplr_delta_rule",
    "chunk_kda",
    "chunk_lightnet",
    "chunk_lightning_attn",
    "chunk_linear_attn",
    "chunk_precond_gated_delta_rule",
    "chunk_precond_kda",
    "chunk_retention",
    "chunk_rwkv6",
    "chunk_rwkv7",
    "chunk_simple_gla",
    "elu_p1",
    "fast_gelu_impl",
    "fused_chunk_based",
    "fused_chunk_delta_rule",
    "fused_chunk_gla",
    "fused_chunk_linear_attn",
    "fused_chunk_retention",
    "fused_chunk_simple_gla",
    "fused_kda_gate",
    "fused_mul_recurrent_rwkv7",
    "fused_recurrent_comba",
    "fused_recurrent_delta_rule",
    "fused_recurrent_dplr_delta_rule",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gdn",
    "fused_recurrent_gdn2",
    "fused_recurrent_gla",
    "fused_recurrent_hgrn",
    "fused_recurrent_iplr_delta_rule",
    "fused_recurrent_kda",
    "fused_recurrent_lightnet",
    "fused_recurrent_lightning_attn",
    "fused_recurrent_linear_attn",
    "fused_recurrent_precond_gated_delta_rule",
    "fused_recurrent_precond_kda",
    "fused_recurrent_retention",
    "fused_recurrent_rwkv4",
    "fused_recurrent_rwkv6",
    "fused_recurrent_rwkv7",
    "fused_recurrent_simple_gla",
    "get_layer_cache",
    "get_unpad_data",
    "get_unpad_indices_and_cu",
    "index_first_axis",
    "l2_norm",
    "l2norm",
    "logsigmoid",
    "pad_input",
    "parallel_based",
    "parallel_rebased",
    "parallel_retention",
    "parallel_simple_gla",
    "repad_hidden_states",
    "require_cache_layer_idx",
    "rms_norm",
    "rms_norm_gated",
    "rms_norm_linear",
    "rms_norm_swish_gate_linear",
    "rmsnorm_fn",
    "sigmoid",
    "sqrelu",
    "swiglu",
    "swish",
    "unpad_hidden_states",
    "update_layer_cache",
]

publish(__name__)
