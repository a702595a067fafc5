"""The matmul operators: one grouped GEMM with different row sources and epilogues."""

from array import array

import numpy as np

from moefuse.graph_ops import TensorSpec
from moefuse.graph_ops.dtypes import FLOAT32, INT8, DType
from moefuse.graph_ops.matmul import group_ends
from moefuse.graph_ops.routing import routed_slots
from moefuse.graph_ops.swiglu import clamp_bound

from .gemm import Gemm, GemmShape, WeightLayout
from .jobs import SCATTER, SPLIT_K, STORE, SWIGLU, Epilogue
from .launch import Kernel, Setting, address_of, array_at, contiguous_strides, list_reader, transpose_into, zero_rows
from .scatter import scattering
from .tiles import CHUNK


def _dtype(spec: TensorSpec | None) -> DType | None:
    return spec.dtype if spec else None


def weight_layout(setting: Setting, name: str = "weight", transposed: bool = False) -> WeightLayout:
    expert_stride, *strides = setting.matrix_strides(name)
    k_stride, n_stride = reversed(strides) if transposed else strides
    k_contiguous = k_stride == getattr(setting.call.args, name).dtype.size
    return WeightLayout(k_contiguous, expert_stride, n_stride if k_contiguous else k_stride)


def _shape(setting: Setting, slots: int | None = None) -> GemmShape:
    args, (out_rows, columns) = setting.call.args, setting.call.outputs[0].shape
    return GemmShape(args.weight.shape[0], out_rows if slots is None else slots, args.x.shape[1], columns, out_rows)


def _gemm(setting: Setting, layout: WeightLayout, epilogue: Epilogue, **options: float) -> Gemm:
    return Gemm(
        setting.target, setting.threads, setting.call.args.x.dtype, _shape(setting), layout, epilogue, **options
    )


def grouped_matmul(setting: Setting) -> Kernel:
    call, args = setting.call, setting.call.args
    layout = weight_layout(setting, transposed=args.transpose_weight)
    gemm = _gemm(setting, layout, Epilogue(STORE, args.x.dtype, _dtype(args.bias)))
    read = list_reader(args.group_list)

    def run(x: int, weight: int, bias: int, group_list: int, y: int) -> None:
        gemm(group_ends(call, read(group_list)), x, weight, y, bias)

    return run


def grouped_matmul_split_k(setting: Setting) -> Kernel:
    call, args, (out,) = setting.call, setting.call.args, setting.call.outputs
    groups, rows, columns = out.shape
    shape = GemmShape(groups, rows, args.x.shape[0], columns, rows)
    layout = WeightLayout(False, 0, columns * args.x.dtype.size)
    gemm = Gemm(setting.target, setting.threads, args.x.dtype, shape, layout, Epilogue(SPLIT_K, out.dtype))
    read = list_reader(args.group_list)

    def run(x: int, other: int, group_list: int, y: int) -> None:
        ends, by_row = group_ends(call, read(group_list)), array_at(x, args.x, as_bits=True)
        transposed = np.empty(by_row.shape[::-1], by_row.dtype)
        transpose_into(transposed, by_row)
        gemm(ends, transposed.ctypes.data, other, y)

    return run


def grouped_matmul_swiglu_quant(setting: Setting) -> Kernel:
    call, args, (y_spec, scale_spec) = setting.call, setting.call.args, setting.call.outputs
    epilogue = Epilogue(SWIGLU, INT8, scale=FLOAT32, row_scale=True)
    gemm = _gemm(setting, weight_layout(setting), epilogue, clamp=clamp_bound(args))
    read, rows = list_reader(args.group_list), y_spec.shape[0]

    def run(x: int, weight: int, weight_scale: int, x_scale: int, group_list: int, y: int, y_scale: int) -> None:
        ends = group_ends(call, read(group_list))
        gemm(ends, x, weight, y, 0, weight_scale, x_scale, y_scale)
        zero_rows(y, y_spec, rows, ends[-1])
        zero_rows(y_scale, scale_spec, rows, ends[-1])

    return run


def npu_quant_gmm(setting: Setting) -> Kernel:
    call, args, (out,) = setting.call, setting.call.args, setting.call.outputs
    per_token = args.per_token_scale is not None
    epilogue = Epilogue(STORE, out.dtype, _dtype(args.bias), args.scale.dtype, per_token, args.act_type)
    gemm, read = _gemm(setting, weight_layout(setting), epilogue), list_reader(args.group_list)

    def run(x: int, weight: int, scale: int, _: int, token_scale: int, bias: int, group_list: int, y: int) -> None:
        ends = group_ends(call, read(group_list))
        gemm(ends, x, weight, y, bias, scale, token_scale)
        zero_rows(y, out, out.shape[0], ends[-1])

    return run


def grouped_matmul_with_routing(setting: Setting) -> Kernel:
    call, args, (out,) = setting.call, setting.call.args, setting.call.outputs
    if args.weight_format == "nz":
        expert_stride, chunk_stride = contiguous_strides(args.weight.shape)[:2]
        layout = WeightLayout(args.transpose_b, expert_stride, CHUNK, chunk_stride, chunked=True)
    else:
        layout = weight_layout(setting, transposed=args.transpose_b)
    up = args.mode == "up"
    epilogue = Epilogue(STORE if up else SCATTER, out.dtype, scale=_dtype(args.scale), row_scale=args.scale is not None)
    shape, read = _shape(setting, args.indices.shape[0]), list_reader(args.ecounts)
    gemm = _gemm(setting, layout, epilogue).run if up else scattering(setting, args.x.dtype, shape, layout, epilogue)

    def run(x: int, weight: int, ecounts: int, indices: int, scale: int, scale2: int, y: int) -> None:
        slots = routed_slots(call, read(ecounts), array_at(indices, args.indices).astype(np.int64))
        sources, targets = (0 if rows is None else rows.ctypes.data for rows in (slots.sources, slots.targets))
        ends = array("q", slots.ends)
        gemm(address_of(ends), x, weight, y, 0, scale, scale2, 0, sources, targets)
        if up:
            zero_rows(y, out, out.shape[0], slots.ends[-1])

    return run
