"""``linattn.parity.compare`` on each layer of a model."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from linattn import parity
from linattn._pickles import pickled

from .converting import hybrids
from .observing import Observation, check_input_ids, input_device, observe
from .survey import survey

_SET_BY_THE_MODEL = ("is_causal", "softmax_scale", "key_padding_mask", "cu_seqlens")


@pickled
class Reports(Mapping[int, parity.Report]):
    """A report for each layer, by its index. Printed, it is a table of every head's error."""

    def __init__(self, reports: dict[int, parity.Report]) -> None:
        self._reports = reports

    def __getitem__(self, layer: int) -> parity.Report:
        return self._reports[layer]

    def __iter__(self) -> Iterator[int]:
        return iter(self._reports)

    def __len__(self) -> int:
        return len(self._reports)

    def __repr__(self) -> str:
        lines = ["layer   mean  output error of each head"]
        for layer, report in self.items():
            heads = " ".join(f"{x:.3f}" for x in report.output_error.tolist())
            lines.append(f"{layer:5}  {report.output_error.mean():.3f}  {heads}")
        return "\n".join(lines)


def compare(
    model: Any, input_ids: Tensor, attention_mask: Tensor | None, options: dict[str, Any]
) -> Reports:
    check_input_ids(input_ids)
    for name in _SET_BY_THE_MODEL:
        if name in options:
            raise TypeError(f"linattn: {name} cannot be given, since the model sets it")
    converted = {} if options else hybrids(model)
    layers = {n: layer for n, layer in enumerate(survey(model)) if not converted or n in converted}
    for index, layer in layers.items():
        if layer.sliding_window is not None and layer.sliding_window < input_ids.size(1):
            raise ValueError(
                f"linattn: input_ids must not be longer than layer {index}'s sliding_window, "
                f"{layer.sliding_window}, got {input_ids.size(1)} tokens"
            )
    if attention_mask is not None:
        if attention_mask.shape != input_ids.shape:
            raise ValueError(
                f"linattn: attention_mask must have shape {list(input_ids.shape)}, "
                f"got {list(attention_mask.shape)}"
            )
        attention_mask = attention_mask.to(input_device(model))
    reports = {}

    def measure(call: Observation) -> None:
        if (index := call.layer.layer_idx) not in layers:
            return
        padding = None
        if attention_mask is not None:
            call, padding = _padding_first(call, attention_mask.to(call.key.device) != 0)
        key, chosen = call.key, options
        if converted:
            key, chosen = converted[index].centre(key), converted[index].options()
        reports[index] = parity.compare(
            call.query,
            key,
            call.value,
            is_causal=True,
            softmax_scale=call.scale,
            key_padding_mask=padding,
            **chosen,
        )

    observe(model, input_ids, measure, attention_mask=attention_mask)
    return Reports(reports)


def _padding_first(call: Observation, is_token: Tensor) -> tuple[Observation, Tensor]:
    """Move each row's padding to its front, and return that padding too. There its queries see no
    key, so the report leaves them out."""
    is_token, order = is_token.sort(dim=1, stable=True)
    query, key, value = (
        x.take_along_dim(order[:, None, :, None], 2) for x in (call.query, call.key, call.value)
    )
    return call._replace(query=query, key=key, value=value), ~is_token
