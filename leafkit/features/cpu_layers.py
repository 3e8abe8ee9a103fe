"""Transformer layers for inference on one thread of an x86 processor, on oneDNN's kernels."""

import math
from itertools import product
from typing import Any

import numpy as np
import torch

from leafkit.features._kernels.activations import apply_softmax, dequantize_rows, quantize_rows

_TYPICAL_TOKEN_COUNT = 256  # a hint for oneDNN's choice of weight layout
_MAX_SCORE_COUNT = 2**21  # attention scores that are held at once, so that they stay in cache
_MAX_WEIGHT_CODE = 127


class PackedLinear:
    """An affine layer whose weights are converted to oneDNN's layout once, and not in each call.

    Parameters
    ----------
    weight : float32 Tensor of shape (n_outputs, n_inputs)
    bias : float32 Tensor of shape (n_outputs,)
    dtype : torch.dtype
        Of the multiplication and its result.
    """

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor, dtype: torch.dtype) -> None:
        self.weight = torch.ops.mkldnn._reorder_linear_weight(
            weight.to(dtype), _TYPICAL_TOKEN_COUNT
        )
        self.bias = bias.to(dtype)

    def __call__(self, rows: torch.Tensor, has_gelu: bool = False) -> torch.Tensor:
        """Map (n_rows, n_inputs) to (n_rows, n_outputs), and apply GELU if `has_gelu`."""
        rows, activation = rows.to(self.bias.dtype), "gelu" if has_gelu else "none"
        return torch.ops.mkldnn._linear_pointwise(
            rows, self.weight, self.bias, activation, [], "none"
        )


class QuantizedLinear:
    """An affine layer in 8-bit integers, with a scale for each output and for each input row.

    Parameters
    ----------
    weight : float32 Tensor of shape (n_outputs, n_inputs)
    bias : float32 Tensor of shape (n_outputs,)
    """

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor) -> None:
        self.steps = weight.abs().amax(1).clamp(torch.finfo().tiny) / _MAX_WEIGHT_CODE
        codes = (weight / self.steps[:, None]).round().to(torch.int8)
        self.weight = torch.ops.onednn.qlinear_prepack(codes, [_TYPICAL_TOKEN_COUNT, len(codes.T)])
        self.zero_points = torch.zeros(len(codes), dtype=torch.int64)
        self.sums, self.bias = (codes.sum(1) * self.steps).numpy(), bias.numpy()

    def __call__(self, rows: torch.Tensor, has_gelu: bool = False) -> torch.Tensor:
        """Map (n_rows, n_inputs) to float32 (n_rows, n_outputs), and apply GELU if `has_gelu`."""
        codes, ranges = np.empty(rows.shape, np.uint8), np.empty((len(rows), 2), np.float32)
        quantize_rows(rows.float().contiguous().numpy(), codes, ranges)
        unscaled = (1.0, 0)  # scale and zero point, of the input and of the output
        products = torch.ops.onednn.qlinear_pointwise(
            *(torch.from_numpy(codes), *unscaled, self.weight, self.steps, self.zero_points, None),
            *(*unscaled, torch.float32, "none", [], ""),
        )
        dequantize_rows(products.numpy(), ranges, self.sums, self.bias, has_gelu)
        return products


def compute_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """Return `softmax(ln(2) * query @ key.mT) @ value`.

    Parameters
    ----------
    query, key, value : float32 or bfloat16 Tensor of shape (n_heads, n_tokens, head_size)

    Returns
    -------
    Tensor of shape (n_heads, n_tokens, head_size)
    """
    if query.dtype != torch.bfloat16:
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(query[None], key[None], value[None], scale=math.log(2))[0]
    query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
    # Centring changes no softmax. It makes the mean score 0, where bfloat16 is most precise.
    key = (key - key.mean(1, keepdim=True)).mT
    head_count, token_count, _ = query.shape
    row_step = math.ceil(token_count / math.ceil(token_count**2 / _MAX_SCORE_COUNT))
    head_step = max(1, _MAX_SCORE_COUNT // token_count**2)
    output = torch.empty_like(query)
    for head, row in product(range(0, head_count, head_step), range(0, token_count, row_step)):
        heads, rows = slice(head, head + head_step), slice(row, row + row_step)
        scores = query[heads, rows] @ key[heads]
        apply_softmax(scores.view(torch.int16).flatten(0, 1).numpy())
        torch.bmm(scores, value[heads], out=output[heads, rows])
    return output


class FusedBlock:
    """A `Dinov2Layer` with its scales folded into four affine layers.

    Parameters
    ----------
    layer : transformers.models.dinov2.modeling_dinov2.Dinov2Layer
        In float32, with biases and a GELU perceptron.
    dtype : torch.dtype
        Of the matrix products. Normalisation and the residual sums are in float32.
    is_quantized : bool
        Whether the affine layers use 8-bit integers instead of `dtype`.
    """

    @torch.no_grad()
    def __init__(self, layer: Any, dtype: torch.dtype, is_quantized: bool = False) -> None:
        def fuse_layers(*pairs: tuple[Any, Any]) -> PackedLinear | QuantizedLinear:
            weight = torch.cat([(linear.weight.T * scale).T for linear, scale in pairs])
            bias = torch.cat([linear.bias * scale for linear, scale in pairs])
            if is_quantized:
                return QuantizedLinear(weight, bias)
            return PackedLinear(weight, bias, dtype)

        attention, self.norm1, self.norm2 = layer.attention, layer.norm1, layer.norm2
        self.head_count, self.dtype = attention.num_attention_heads, dtype
        self.project_input = fuse_layers(
            (attention.q_proj, attention.scaling / math.log(2)),
            (attention.k_proj, 1),
            (attention.v_proj, 1),
        )
        self.project_output = fuse_layers((attention.o_proj, layer.layer_scale1.lambda1))
        self.expand = fuse_layers((layer.mlp.fc1, 1))
        self.contract = fuse_layers((layer.mlp.fc2, layer.layer_scale2.lambda1))

    def __call__(self, tokens: torch.Tensor) -> torch.Tensor:
        """Map float32 tokens of shape (n_tokens, hidden_size) to those of the next layer."""
        projections = self.project_input(self.norm1(tokens)).to(self.dtype)
        heads = compute_attention(
            *projections.unflatten(1, (3, self.head_count, -1)).permute(1, 2, 0, 3)
        )
        tokens = tokens + self.project_output(heads.transpose(0, 1).flatten(1))
        return tokens.add_(self.contract(self.expand(self.norm2(tokens), has_gelu=True)))
