"""ONNX Runtime's linear attention on the CPU."""

import os
from collections.abc import Callable

import torch
from torch import Tensor


def linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: Tensor | None = None,
    *,
    in_place: bool = False,
    **gates: Tensor,
) -> Callable[[], Tensor]:
    """``com.microsoft.LinearAttention``, which has no feature map and no normaliser.

    Its inputs are laid out as it wants them, and its results allocated, before any timing.
    ``gates`` are ``decay`` and ``beta``, as linattn takes them. ``in_place`` binds the new
    state to the memory of ``state``.
    """
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnx
    import onnxruntime

    batch, heads, length, dim = query.shape
    tokens = {"query": query, "key": key, "value": value}
    inputs = {name: x.transpose(1, 2).flatten(2).contiguous() for name, x in tokens.items()}
    if state is not None:
        inputs["past_state"] = state
    inputs |= {name: x.transpose(1, 2).flatten(2).contiguous() for name, x in gates.items()}
    slots = [*tokens, "past_state", *gates]
    results = {
        "output": torch.empty(batch, length, heads * dim),
        "present_state": inputs["past_state"] if in_place else torch.empty(batch, heads, dim, dim),
    }
    node = onnx.helper.make_node(
        "LinearAttention",
        [name if name in inputs else "" for name in slots],
        list(results),
        domain="com.microsoft",
        q_num_heads=heads,
        kv_num_heads=heads,
        scale=dim**-0.5,
        update_rule=["linear", "gated", "gated_delta"][len(gates)],
    )
    declared_inputs, declared_results = (
        [
            onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, x.shape)
            for name, x in tensors.items()
        ]
        for tensors in (inputs, results)
    )
    model = onnx.helper.make_model(
        onnx.helper.make_graph([node], "attention", declared_inputs, declared_results),
        opset_imports=[onnx.helper.make_opsetid(*at) for at in (("", 21), ("com.microsoft", 1))],
        ir_version=10,
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    binding = session.io_binding()
    for bind, tensors in (
        (binding.bind_ortvalue_input, inputs),
        (binding.bind_ortvalue_output, results),
    ):
        for name, x in tensors.items():
            bind(name, onnxruntime.OrtValue.ortvalue_from_numpy(x.numpy()))
    out = results["output"].unflatten(2, (heads, dim)).transpose(1, 2)

    def call(_bound: object = (inputs, results)) -> Tensor:  # the binding owns no memory
        session.run_with_iobinding(binding)
        return out

    return call
