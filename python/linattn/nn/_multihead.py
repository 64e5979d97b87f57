import copy
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout

from linattn._core.kinds import check_optional_tensors, check_tensors
from linattn._core.torch_private import allow_fused_softmax
from linattn._ops.attention import linear_attention
from linattn._ops.features import FeatureMap
from linattn._ops.linear import linear, project
from linattn.nn._options import WithOptions, merge_heads, split_heads
from linattn.nn._parameters import reset_submodules

Model = TypeVar("Model", bound=nn.Module)


class MultiheadLinearAttention(WithOptions, nn.MultiheadAttention):
    """``nn.MultiheadAttention``, with its arguments and ``state_dict``, on linear attention.

    :func:`linattn.linear_attention` takes the place of softmax between the projections, and the
    keyword-only options are its own. :meth:`forward` has the shapes. ``add_bias_kv`` and
    ``add_zero_attn`` are refused. ``dropout`` drops a key's weight for all of a head's queries at
    once, so each output is distributed as under torch's.
    """

    __constants__ = (*nn.MultiheadAttention.__constants__, *WithOptions.__constants__)  # type: ignore[assignment]

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        feature_map: FeatureMap = "elu",
        normalize: bool = True,
        eps: float = 1e-6,
        scale: float | None = None,
    ) -> None:
        super().__init__(
            embed_dim,
            num_heads,
            dropout,
            bias,
            add_bias_kv,
            add_zero_attn,
            kdim,
            vdim,
            batch_first,
            device,
            dtype,
        )
        _check_supported({"this layer": self})
        self._set_options(feature_map, normalize, eps, scale)
        allow_fused_softmax(self, False)

    def reset_parameters(self) -> None:
        """Draw every parameter anew, those of ``out_proj`` and the feature map too."""
        reset_submodules(self)
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        allow_fused_softmax(self, self.in_proj_weight is not None)
        super()._reset_parameters()
        allow_fused_softmax(self, False)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Return the output, and None for the weights, which are never formed.

        Args:
            query: ``[Tq, B, E]``, or ``[B, Tq, E]`` with ``batch_first``, or ``[Tq, E]`` unbatched.
                The output has its shape.
            key, value: ``[T, B, kdim]`` and ``[T, B, vdim]``, in the query's layout.
            key_padding_mask: ``[B, T]``, or ``[T]`` unbatched. True or -inf for the keys to ignore.
            need_weights, average_attn_weights: without effect.
            attn_mask: ``[T, T]`` or ``[B·num_heads, T, T]``. It must be the causal mask, and is
                checked unless ``is_causal`` is True.
            is_causal: whether a query sees only keys up to its own position. Needs Tq = T.
        """
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            check_tensors(query=query, key=key, value=value)
            check_optional_tensors(key_padding_mask=key_padding_mask, attn_mask=attn_mask)
        if query.is_nested or key.is_nested or value.is_nested:
            raise TypeError(
                "linattn: nested tensors are not supported; pad them and pass key_padding_mask. "
                "linattn.nn.convert stops nn.TransformerEncoder from making them"
            )
        batched = query.dim() == 3
        if query.dim() not in [2, 3] or key.dim() != query.dim() or value.dim() != query.dim():
            raise ValueError(
                "linattn: query, key and value must all have 2 or all have 3 dimensions, "
                f"got {query.dim()}, {key.dim()} and {value.dim()}"
            )
        q, k, v = self._project(query, 0), self._project(key, 1), self._project(value, 2)
        ignored: Tensor | None = None
        additive: Tensor | None = None
        if key_padding_mask is not None:
            ignored = key_padding_mask if batched else key_padding_mask.unsqueeze(0)
            if ignored.is_floating_point():
                additive = ignored.detach()
                if additive.is_cpu:
                    ignored = torch.ops.linattn._padding_from_additive(additive)
                else:  # an error would have to wait for the device
                    ignored = additive != 0
        if attn_mask is not None and not is_causal:
            # The check returns False. That joins the padding, so that no compiler drops the check.
            none = torch.ops.linattn._check_causal_mask(attn_mask.detach(), q.size(2), k.size(2))
            ignored = none.expand(k.size(0), k.size(2)) if ignored is None else ignored | none
        dtype = q.dtype
        q, k, v, feature_map, eps = self._operands(q, k, v, self.normalize, ignored, None)
        if self.training and self.dropout > 0:  # after the normaliser, as torch drops weights
            v = v * dropout(torch.ones_like(v[..., :1]), float(self.dropout))
        out = linear_attention(
            q,
            k,
            v,
            is_causal=is_causal or attn_mask is not None,
            feature_map=feature_map,
            normalize=self.normalize,
            eps=eps,
            scale=self.scale,
            key_padding_mask=ignored,
        )
        out = merge_heads(out.to(dtype))
        if additive is not None:  # on a GPU and in ONNX, NaN takes the error's place
            is_read = ((additive == 0) | (additive < -1000)).all(1)
            out = out.where(is_read[:, None, None], float("nan"))
        if not batched:
            out = out.squeeze(0)
        elif not self.batch_first:
            out = out.transpose(0, 1)
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            return self.out_proj(out), None
        else:  # TorchScript cannot pass a module to a function
            return project(self.out_proj, out), None

    def _project(self, x: Tensor, which: int) -> Tensor:
        if self.in_proj_weight is None:
            weight = [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight][which]
        else:
            weight = self.in_proj_weight.chunk(3)[which]
        bias = None if self.in_proj_bias is None else self.in_proj_bias.chunk(3)[which]
        x = linear(x, weight, bias)
        if x.dim() == 2:
            x = x.unsqueeze(0)
        elif not self.batch_first:
            x = x.transpose(0, 1)
        return split_heads(x, self.head_dim)


def _check_supported(layers: dict[str, nn.MultiheadAttention]) -> None:
    for name, layer in layers.items():
        for option, used in (
            ("add_bias_kv", layer.bias_k is not None),
            ("add_zero_attn", layer.add_zero_attn),
        ):
            if used:
                raise ValueError(f"linattn: {option} is not supported, but {name} has it")


def convert(
    model: Model,
    *,
    feature_map: FeatureMap = "elu",
    normalize: bool = True,
    eps: float = 1e-6,
    scale: float | None = None,
) -> Model:
    """Turn every ``nn.MultiheadAttention`` in ``model`` into a :class:`MultiheadLinearAttention`.

    It works in place and returns the model. Parameters and hooks stay the same objects, so an
    optimiser goes on working. Each layer gets its own copy of a feature map that is a module. If
    any layer cannot be converted, or could not run with these options, none is converted.
    """
    found = {
        name or "the model": x
        for name, x in model.named_modules()
        if isinstance(x, nn.MultiheadAttention)
    }
    if not found:
        raise ValueError(f"linattn: found no nn.MultiheadAttention in {type(model).__name__}")
    layers = {name: x for name, x in found.items() if not isinstance(x, MultiheadLinearAttention)}
    for name, layer in layers.items():
        if type(layer) is not nn.MultiheadAttention:
            raise TypeError(
                f"linattn: cannot convert {name}, since {type(layer).__name__} is a subclass of "
                "nn.MultiheadAttention"
            )
    options = WithOptions()
    options._set_options(feature_map, normalize, eps, scale)
    maps = {layer: _copy_for(layer, feature_map) for layer in layers.values()}
    for name, layer in layers.items():
        _check_first_call(name, layer, maps[layer], options)
    _check_supported(layers)

    for layer, layer_map in maps.items():  # nothing below can fail
        layer.__class__ = MultiheadLinearAttention
        allow_fused_softmax(layer, False)
        MultiheadLinearAttention._set_options(layer, layer_map, normalize, eps, scale)  # type: ignore[arg-type]
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder):  # it would trade the mask for nested tensors
            module.enable_nested_tensor = module.use_nested_tensor = False
    return model


def _copy_for(layer: nn.MultiheadAttention, feature_map: FeatureMap) -> FeatureMap:
    if not isinstance(feature_map, nn.Module):
        return feature_map
    return copy.deepcopy(feature_map).to(layer.out_proj.weight).train(layer.training)


@torch.no_grad()
def _check_first_call(
    name: str, layer: nn.MultiheadAttention, feature_map: FeatureMap, options: WithOptions
) -> None:
    """Raise what the converted layer's first call would, by a call on one token's shapes.

    A plain function is not tried: it may hold tensors for a device that the model is not on yet.
    """
    value = features = layer.out_proj.weight.new_zeros(1, layer.num_heads, 1, layer.head_dim)
    if isinstance(feature_map, nn.Module):
        try:
            features = copy.deepcopy(feature_map).eval()(value)
        except (RuntimeError, ValueError) as error:
            raise ValueError(
                f"linattn: feature_map does not take {name}'s {layer.num_heads} heads of size "
                f"{layer.head_dim}: {error}"
            ) from error
    features = features.to("meta")
    fused = feature_map if isinstance(feature_map, str) else "identity"
    torch.ops.linattn.linear_attention(
        features,
        features,
        value.to("meta", features.dtype),
        False,
        fused,
        options.normalize,
        options.eps,
        options.scale,
    )
