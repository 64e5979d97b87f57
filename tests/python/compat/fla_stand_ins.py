"""linattn.compat.fla, and in plain torch whatever else flash-linear-attention's layers import."""

import itertools

import torch
from fla_source import parts, plain, with_imports_changed
from torch.nn import functional

from linattn.compat.fla import *  # noqa: F403

# The tested layers never call these.
attn_decoding_one_step = naive_recurrent_precond_gated_delta_rule = None
parallel_attn = unpad_input = None

_rotation = parts("modules/rotary/ops.py", "rotary_embedding_ref", "rotate_half")
_group_norm = parts("modules/norm/layernorm.py", "GroupNormRef", "group_norm_ref")
_mixing = parts("ops/rwkv7/fused_addcmul.py", "naive_addcmul_rwkv7")
_key_update = parts("ops/rwkv7/fused_k_update.py", "k_update_ref")


def rotary_embedding(x, cos, sin, interleaved, seqlen_offsets, cu_seqlens, chunk_indices=None):
    offsets = [0, x.size(1)] if cu_seqlens is None else cu_seqlens.tolist()
    positions = torch.cat([torch.arange(end - first) for first, end in itertools.pairwise(offsets)])
    positions += seqlen_offsets
    return _rotation.rotary_embedding_ref(x, cos[positions], sin[positions], interleaved)


def fused_k_rwkv7(k, a, ka, cu_seqlens=None):
    return _key_update.k_update_ref(k, a, ka)


def prepare_lens_from_mask(mask):
    return mask.sum(-1)


def layer_norm(x, weight, bias):
    return functional.layer_norm(x, x.shape[-1:], weight, bias)


def checkpoint(function):
    return function


GroupNorm = _group_norm.GroupNormRef
RotaryEmbedding = parts(
    "modules/rotary/ops.py", "RotaryEmbedding", rotary_embedding=rotary_embedding
).RotaryEmbedding
fused_addcmul_rwkv7 = _mixing.naive_addcmul_rwkv7
gate_output_correction = plain("rwkv7/naive.py", "naive_gate_output_correction")
token_shift = parts("modules/token_shift/naive.py", "naive_token_shift").naive_token_shift

# These two files import what is above.
LoRA = with_imports_changed("layers/rwkv6.py", __name__).LoRA
_feature_maps = vars(with_imports_changed("modules/feature_map.py", __name__))
globals().update({name: x for name, x in _feature_maps.items() if name.endswith("FeatureMap")})
