"""The recurrences of well-known models, each in its own conventions.

Shapes use B for the batch, T for the length, H for the value heads, and K and V for the sizes of
keys and values. Hq and Hk are the query and key heads, shared as in
:func:`linattn.linear_attention`; :func:`rwkv7` shares none. N counts the sequences: B, or those
packed by ``cu_seqlens``.

The diagonal scans, :func:`gated_scan`, :func:`rwkv4` and :func:`selective_scan`, have C channels in
place of heads, no ``scale``, and states of their own shapes. All but :func:`ssd` and
:func:`selective_scan`, which use Mamba's names, have these arguments:

- ``scale``: a float that multiplies the query. None is ``K ** -0.5``.
- ``initial_state``: S before the first token, ``[N, H, K, V]``. None is zeros.
  :func:`mamba3` and :func:`mlstm` have a tuple in its place.
- ``output_final_state``: whether to return S after the last token.
- ``key_padding_mask``: bool ``[B, T]``, True for the tokens to ignore. Whatever such a token holds,
  it leaves the state alone, and its output and gradients are 0.
- ``cu_seqlens``: int32 or int64 ``[N + 1]``, the offsets of sequences packed into a batch of one.

They return the output in v's dtype, and the final state or None. Floating dtypes may be mixed. The
state is float32, or float64 if q, k or v is.

Each ``<name>_step`` takes any number of tokens, updates ``state`` in place and returns the output.
It is not differentiable, and its state may also be bfloat16 or float16 in place of float32. It has
the keywords of :func:`linattn.decode_step` for a pool of states: ``slots``, ``cu_seqlens``,
``read_slots``, ``snapshot_at``, ``snapshot_slots``, ``accepted`` and ``dry_run``.
"""

from linattn._ops.mamba3_states import Mamba3State
from linattn._ops.states import MLSTMState
from linattn._pickles import publish
from linattn.models._decayed import gla, gla_step, retention, retention_step
from linattn.models._delta import gated_delta_rule, gated_delta_rule_step, kda, kda_step
from linattn.models._delta_product import gated_delta_product, gated_delta_product_step
from linattn.models._mamba3 import mamba3, mamba3_step
from linattn.models._mlstm import mlstm, mlstm_step
from linattn.models._rwkv6 import rwkv6, rwkv6_step
from linattn.models._rwkv7 import rwkv7, rwkv7_step
from linattn.models._scans import (
    gated_scan,
    gated_scan_step,
    rwkv4,
    rwkv4_step,
    selective_scan,
    selective_scan_step,
)
from linattn.models._ssd import ssd, ssd_step
from linattn.models._two_keys import gdn2, gdn2_step

__all__ = [
    "MLSTMState",
    "Mamba3State",
    "gated_delta_product",
    "gated_delta_product_step",
    "gated_delta_rule",
    "gated_delta_rule_step",
    "gated_scan",
    "gated_scan_step",
    "gdn2",
    "gdn2_step",
    "gla",
    "gla_step",
    "kda",
    "kda_step",
    "mamba3",
    "mamba3_step",
    "mlstm",
    "mlstm_step",
    "retention",
    "retention_step",
    "rwkv4",
    "rwkv4_step",
    "rwkv6",
    "rwkv6_step",
    "rwkv7",
    "rwkv7_step",
    "selective_scan",
    "selective_scan_step",
    "ssd",
    "ssd_step",
]

publish(__name__)
