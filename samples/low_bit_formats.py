"""Quantises one SwiGLU activation to each low-bit format, and prints what each costs in bytes and in error."""

import torch
from torch.nn import functional

import moefuse.torch as moe

FORMATS = {
    "block FP8 e4m3": (292, 0),
    "block FP8 e5m2": (291, 0),
    "MX FP8 e4m3": (292, 1),
    "MX FP4 e2m1": (296, 1),
    "MX FP4 e1m2": (297, 1),
    "HiFloat8 dynamic": (290, 3),
}

x = torch.randn(256, 2048, generator=torch.Generator().manual_seed(0)).bfloat16()
gate, up = x.float().chunk(2, -1)
exact = functional.silu(gate) * up

for name, (dst_type, mode) in FORMATS.items():
    y, y_scale, _ = moe.swiglu_group_quant(x, dst_type=dst_type, quant_mode=mode, round_scale=mode == 1)
    error = (moe.dequantize(y, y_scale, dst_type=dst_type, quant_mode=mode) - exact).norm() / exact.norm()
    print(f"{name:17} {8 * (y.nbytes + y_scale.nbytes) / exact.numel():.2f} bits a value, relative error {error:.1%}")
