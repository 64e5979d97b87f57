"""Which translation each operator gets, and what all of them refuse."""

from collections.abc import Callable
from functools import cache
from typing import Any, NoReturn

import torch
from onnxscript import evaluator, ir
from onnxscript.onnx_opset import opset27 as op
from onnxscript.version_converter import _version_converter

from linattn._core.tables import Table, bind, name_of, read_tables
from linattn._core.torch_private import functionalizing_mode
from linattn.onnx._attention import attention, gated_attention, weighted_attention
from linattn.onnx._checks import defer_refusal, nan_if_refused
from linattn.onnx._conv import convolution
from linattn.onnx._norm import gated_rms_norm
from linattn.onnx._rwkv6 import rwkv6
from linattn.onnx._scans import gated_scan, selective_scan, ssd
from linattn.onnx._values import Value, float32, refuse, targeting

_TRANSLATIONS: dict[str, Callable[..., tuple[Value, ...]]] = {
    "linear_attention": attention,
    "gated_attention": gated_attention,
    "weighted_attention": weighted_attention,
    "causal_conv1d": convolution,
    "gated_rms_norm": gated_rms_norm,
    "gated_scan": gated_scan,
    "selective_scan": selective_scan,
    "rwkv6": rwkv6,
    "ssd": ssd,
}
_REASONS = {
    "rwkv7": "its LinearAttention reads and erases along the key alone",
    "rwkv4": "it has no scan with a running maximum",
    "mlstm_gates": "it has no scan with a running maximum",
    "mlstm_divisor": "it has no scan with a running maximum, for the mLSTM's gates",
    "windowed_attention": "it has no operator for the window",
}


def make_table(runtime: str | None) -> dict[Any, Callable[..., Any]]:
    # torch writes opset 18, and has onnxscript convert that. Asked for more than its limit, 25 in
    # onnxscript 0.7, it leaves newer operators in a model of opset 18, which no runtime loads.
    # Opsets 26 and 27 only add to 25, so its converter is right for them as it is.
    limit = max(_version_converter.SUPPORTED_MAX_ONNX_OPSET, op.version)
    _version_converter.SUPPORTED_MAX_ONNX_OPSET = limit

    _refuse_steps()
    ops = torch.ops.linattn
    operators = {
        form: _translation(table, form, runtime)
        for table in read_tables("linattn")
        for form in (table.plain, table.with_state)
        if form is not None
    }

    def refuse_if(condition: Value, message: str) -> tuple[()]:
        defer_refusal(condition, message, check=ops._refuse_if.default, operators=operators)
        return ()

    return operators | {
        ops._padding_from_additive.default: _padding_from_additive,
        ops._check_causal_mask.default: _check_causal_mask,
        ops._refuse_if.default: refuse_if,
    }


def _translation(table: Table, form: Any, runtime: str | None) -> Callable[..., Any]:
    name = name_of(table.plain)
    # A translation serves both forms, and takes nothing that only a step or the private pair has.
    taken = bind(table.plain, ()) | bind(table.with_state or table.plain, ())
    initial = {row.name: row.initial_value for row in table.arguments if row.name in taken}

    def translate(*values: Any) -> Any:
        if name in _REASONS:
            refuse(name_of(form), _REASONS[name])
        _check_opset()
        arguments = initial | bind(form, values)
        if arguments.pop("cu_seqlens", None) is not None:
            refuse(f"cu_seqlens of {name}", "pad the sequences, and give a key_padding_mask")
        for argument, x in arguments.items():
            if isinstance(x, ir.Value) and x.dtype == ir.DataType.DOUBLE:
                refuse(f"{name} in float64, the dtype of {argument}", "export in float32")
        tensors = [x for x in values if isinstance(x, ir.Value)]
        with targeting(runtime):
            results = nan_if_refused(_TRANSLATIONS[name](**arguments), tensors)
        return results[0] if form is table.plain else tuple(results)

    return translate


@cache
def _refuse_steps() -> None:
    """No table can do this. The exporter first wraps an operator that writes to its arguments in
    one that returns copies, and fails on that with a ``KeyError``."""

    def functionalize(mode: Any, step: Any, *call: Any) -> Any:
        if torch.onnx.is_in_onnx_export():
            refuse(
                f"{name_of(step)}, which updates a state in place",
                "export the call that returns a new state, such as a layer's step",
            )
        return mode.__torch_dispatch__(step, *call)

    for table in read_tables("linattn"):
        if table.step is not None:
            torch.library.register_torch_dispatch(table.step, functionalizing_mode(), functionalize)


def _check_opset() -> None:
    version = evaluator.default().opset.version
    if not op.version <= version <= _version_converter.SUPPORTED_MAX_ONNX_OPSET:
        raise ValueError(f"linattn: export with opset_version={op.version}, got {version}")


def _padding_from_additive(mask: Value) -> Value:
    """The layer itself gives NaN for a mask that the operator would refuse."""
    return op.Not(op.Equal(float32(mask), 0.0))


def _check_causal_mask(*_: Value) -> NoReturn:
    refuse("the check of attn_mask", "pass is_causal=True")
