"""The same results in plain torch."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from moefuse.graph_ops.formats import HIFLOAT8_KEY_SHIFT, hifloat8_codes

_BLOCK_VALUES = 1 << 20

Product = Callable[[Tensor, Tensor, list[int]], Tensor]


def _loop(multiply: Callable[[Tensor, Tensor], Tensor]) -> Product:
    def run(x: Tensor, weight: Tensor, ends: list[int]) -> Tensor:
        spans = enumerate(zip([0, *ends], ends, strict=False))
        return torch.cat([multiply(x[start:end], weight[expert]) for expert, (start, end) in spans if end > start])

    return run


def _float_mm(x: Tensor, weight: Tensor) -> Tensor:
    return x.float() @ weight.float()


def _blocked_float_mm(x: Tensor, weight: Tensor) -> Tensor:
    """Converts a cache-sized part of the weight at a time, which spares the page faults of a whole float copy."""
    depth, columns = weight.shape
    if weight.stride(0) == 1:
        return torch.cat([_float_mm(x, part) for part in weight.split(max(_BLOCK_VALUES // depth, 1), 1)], 1)
    sums, step = torch.zeros(len(x), columns), max(_BLOCK_VALUES // columns, 1)
    for left, right in zip(x.float().split(step, 1), weight.split(step), strict=True):
        sums.addmm_(left, right.float())
    return sums


def _grouped_mm(x: Tensor, weight: Tensor, ends: list[int]) -> Tensor:
    return torch._grouped_mm(x, weight, torch.tensor(ends, dtype=torch.int32))


def products(x: Tensor, weight: Tensor) -> dict[str, Product]:
    """Every way to multiply groups of rows by [E, K, N] weights like these."""
    native = torch._int_mm if x.dtype == torch.int8 else torch.mm
    found = {native.__name__: _loop(native)}
    if x.dtype != torch.float32:
        found["float mm"] = _loop(_float_mm)
        found["blocked float mm"] = _loop(_blocked_float_mm)
        found["inductor float mm"] = _loop(torch.compile(_float_mm))
    strides = (x.stride(0), max(weight.stride()[1:]))
    if x.is_floating_point() and all(stride * x.itemsize % 16 == 0 for stride in strides):
        found["_grouped_mm"] = _grouped_mm
    return found


def dequantised(sums: Tensor, scale: Tensor, owners: Tensor, row_scale: Tensor) -> Tensor:
    return sums.float() * scale[owners] * row_scale[:, None]


def to_int8(values: Tensor) -> tuple[Tensor, Tensor]:
    scale = values.abs().amax(-1).clamp_min(2.0**-126) / 127
    return (values / scale[:, None]).round().to(torch.int8), scale


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.float().chunk(2, -1)
    return functional.silu(gate) * up


def _block_fp8(x: Tensor) -> tuple[Tensor, ...]:
    blocks = swiglu(x).unflatten(-1, (-1, 128))
    largest = blocks.abs().amax(-1, keepdim=True).clamp_min(1e-4)
    return (blocks * (448 / largest)).to(torch.float8_e4m3fn).flatten(-2), largest / 448


def _mx(x: Tensor, fp4: bool) -> tuple[Tensor, ...]:
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx

    if fp4:
        rounded = swiglu(x).to(x.dtype)
        rounded = rounded.float() if x.dtype == torch.float16 else rounded  # which torchao does not take
        return to_mx(rounded, torch.float4_e2m1fn_x2, 32, ScaleCalculationMode.FLOOR)[::-1]
    return to_mx(swiglu(x), torch.float8_e4m3fn, 32, ScaleCalculationMode.RCEIL)[::-1]


_HIFLOAT8_CODES = torch.tensor(hifloat8_codes())


def _hifloat8(x: Tensor, dynamic: bool) -> tuple[Tensor, ...]:
    """torch has no HiFloat8, so this peer borrows moefuse's table."""
    values = swiglu(x)
    multiplier = 1 / (values.abs().amax().clamp_min(1e-8) / 15) if dynamic else torch.tensor(1.5)
    return _HIFLOAT8_CODES[(values * multiplier).view(torch.int32) >> HIFLOAT8_KEY_SHIFT], multiplier


SWIGLU: dict[str, Callable[[Tensor], tuple[Tensor, ...]]] = {
    "block-fp8": _block_fp8,
    "mx-fp8": lambda x: _mx(x, fp4=False),
    "mx-fp4": lambda x: _mx(x, fp4=True),
    "hifloat8-static": lambda x: _hifloat8(x, dynamic=False),
    "hifloat8-dynamic": lambda x: _hifloat8(x, dynamic=True),
}


def expert_layer(
    product: Product,
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    ids: Tensor,
    gates: Tensor,
    up_scale: Tensor | None,
    down_scale: Tensor | None,
) -> Tensor:
    owners, order = ids.flatten().sort()
    ends, tokens = owners.bincount(minlength=len(down)).cumsum(0).tolist(), order // ids.shape[1]
    if up_scale is None or down_scale is None:
        rows = product(swiglu(product(x[tokens], gate_up, ends)).to(x.dtype), down, ends)
    else:
        codes, scale = to_int8(x.float())
        codes, scale = to_int8(
            swiglu(dequantised(product(codes[tokens], gate_up, ends), up_scale, owners, scale[tokens]))
        )
        rows = dequantised(product(codes, down, ends), down_scale, owners, scale)
    return torch.zeros(x.shape).index_add_(0, tokens, rows * gates.flatten()[order, None]).to(x.dtype)


def prepacked_gemm(x: Tensor, weight: Tensor, ends: list[int]) -> Callable[[], list[Tensor]]:
    """oneDNN's int8 GEMM alone, on unsigned rows and weights packed beforehand, which is its fastest form."""
    parts = [
        (rows, matrix)
        for rows, matrix in zip(x.view(torch.uint8).tensor_split(ends[:-1]), weight, strict=True)
        if len(rows)
    ]
    packed = [(rows, torch.ops.onednn.qlinear_prepack(matrix.T.contiguous(), rows.shape)) for rows, matrix in parts]
    scales, zeros = torch.ones(weight.shape[2]), torch.zeros(weight.shape[2], dtype=torch.int64)
    linear, rest = torch.ops.onednn.qlinear_pointwise, (None, 1.0, 0, torch.float32, "none", (), "")
    return lambda: [linear(rows, 1.0, 0, matrix, scales, zeros, *rest) for rows, matrix in packed]


def _route(ids: Tensor, num_experts: int) -> tuple[Tensor, ...]:
    owners, order = ids.flatten().sort(stable=True)
    return owners.bincount(minlength=num_experts).cumsum(0).int(), (order // ids.shape[1]).int(), order.int()


def _quantize_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    scale = weight.abs().amax(1).float().clamp_min(2.0**-126) / 127
    return (weight / scale[:, None]).round().to(torch.int8), scale


HELPERS: dict[str, Callable[..., Tensor | tuple[Tensor, ...]]] = {
    "route": _route,
    "dynamic_quant": lambda x: to_int8(x.float()),
    "quantize_weight": _quantize_weight,
    "dequantize": lambda y, y_scale: (y.float().unflatten(-1, (-1, 128)) * y_scale[..., None]).flatten(-2),
    "to_fractal_nz": lambda weight: weight.unflatten(2, (-1, 32)).transpose(1, 2).contiguous(),
    "from_fractal_nz": lambda weight: weight.transpose(1, 2).flatten(2),
    "pack_quant_scale": lambda scale: scale.view(torch.int32).long() & 0xFFFFE000 | 1 << 46,
}
