"""The blocks, exported to ONNX and run in ONNX Runtime, with standard operators and its own."""

import copy
import os
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn

import linattn
from harness.bench import Bench
from harness.problem import BOUNDS, Check, Contender
from harness.tables import Ratio, Rows, Table, grid, milliseconds

# By name: the block for an embedding's size, that size, and the least gain.
BLOCKS: dict[str, tuple[Callable[[int], nn.Module], int, float | None]] = {
    "GatedDeltaNet": (lambda e: linattn.nn.GatedDeltaNet(e, 16, head_dim=e // 8), 1024, 1.8),
    "Mamba2": (linattn.nn.Mamba2, 768, None),
}


def in_onnx_runtime(
    block: nn.Module, x: Tensor, runtime: Literal["onnxruntime"] | None
) -> Callable[[], Tensor]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    table = linattn.onnx.translations(runtime=runtime)
    program = torch.onnx.export(
        block, (x,), opset_version=27, custom_translation_table=table, verbose=False
    )
    assert program is not None
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)
    return lambda: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


def on_cpu(bench: Bench, name: str) -> Rows:
    make, size, goal = BLOCKS[name]
    x = torch.randn(bench.shape((1, 1024, size), (1, 20, 64)))
    block = make(x.size(2)).eval().requires_grad_(False)
    check = Check(copy.deepcopy(block).double()(x.double()), BOUNDS[torch.float32])
    times = bench.time(
        {
            "standard": Contender(in_onnx_runtime(block, x, None), check),
            '`runtime="onnxruntime"`': Contender(in_onnx_runtime(block, x, "onnxruntime"), check),
            "in PyTorch": Contender(lambda: block(x), check),
        }
    )
    standard, own, _ = times.values()
    yield {
        "block": f"`{name}`",
        **{column: milliseconds(seconds) for column, seconds in times.items()},
        "faster than standard": Ratio(standard / own, at_least=goal),
    }


TABLES = [Table("onnx", "cpu", "Exported blocks on 1,024 tokens, ms", on_cpu, grid(BLOCKS))]
