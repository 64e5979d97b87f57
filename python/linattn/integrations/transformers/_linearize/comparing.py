"""``linattn.parity.compare`` on each layer of a model."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from linattn import parity
from linattn._core.checks import describe
from linattn._pickles import pickled

from .converting import hybrids
from .observing import Observation, check_input_ids, observe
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
    for name in _SET_BY_THE_MODEL:
        if name in options:
            raise TypeError(f"linattn: {name} cannot be given, since the model sets it")
    converted = {} if options else hybrids(model)
    layers = {n: layer for n, layer in enumerate(survey(model)) if not converted or n in converted}
    check_input_ids(model, input_ids)
    is_token = None
    if attention_mask is not None:
        input_ids, is_token = _padding_last(input_ids, attention_mask)
    for index, layer in layers.items():
        if layer.sliding_window is not None and layer.sliding_window < input_ids.size(1):
            raise ValueError(
                f"linattn: input_ids must not be longer than layer {index}'s sliding_window, "
                f"{layer.sliding_window}, got {input_ids.size(1)} tokens"
            )
    reports = {}

    def measure(call: Observation) -> None:
        if (index := call.layer.layer_idx) not in layers:
            return
        padding = None
        if is_token is not None:
            call, padding = _padding_first(call, is_token.to(call.key.device))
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

    observe(model, input_ids, measure)
    return Reports(reports)


def _padding_last(input_ids: Tensor, mask: Any) -> tuple[Tensor, Tensor]:
    """The rows with their padding moved to the end, and where their tokens then are. A causal model
    needs no mask for such rows, and gives each token the position that it has alone."""
    if not isinstance(mask, Tensor) or mask.shape != input_ids.shape:
        raise ValueError(
            f"linattn: attention_mask must have shape {list(input_ids.shape)}, got {describe(mask)}"
        )
    if ((mask != 0) & (mask != 1)).any():
        raise ValueError("linattn: attention_mask must hold only 0 and 1; give each document a row")
    is_token, order = (mask.to(input_ids.device) != 0).sort(dim=1, descending=True, stable=True)
    return input_ids.gather(1, order), is_token


def _padding_first(call: Observation, is_token: Tensor) -> tuple[Observation, Tensor]:
    """Move each row's padding to its front, and return that padding too. There its queries see no
    key, so the report leaves them out."""
    is_token, order = is_token.sort(dim=1, stable=True)
    query, key, value = (
        x.take_along_dim(order[:, None, :, None], 2) for x in (call.query, call.key, call.value)
    )
    return call._replace(query=query, key=key, value=value), ~is_token
