"""FRACTAL_NZ, the tiled layout in which Ascend keeps int8 weights."""

from .definition import Attr, Call, Input, Operator, TensorSpec, differs
from .dtypes import INT8

NZ_ROWS, NZ_COLUMNS = 16, 32


def nz_shape(experts: int, rows: int, columns: int) -> tuple[int, int, int, int]:
    """Element (e, r, c) lies at [e, c // 32, r, c % 32]."""
    return experts, (columns + NZ_COLUMNS - 1) // NZ_COLUMNS, (rows + NZ_ROWS - 1) // NZ_ROWS * NZ_ROWS, NZ_COLUMNS


def check_nz_shape(call: Call, logical: tuple[int, int, int]) -> None:
    experts, chunks, rows, _ = wanted = nz_shape(*logical)
    tiled = (experts, chunks, rows // NZ_ROWS, NZ_ROWS, NZ_COLUMNS)
    if differs(call.args.weight, wanted) and differs(call.args.weight, tiled):
        call.refuse_shape(
            "weight",
            f"{list(wanted)}, the FRACTAL_NZ form of {list(logical)}: "
            "[E, ceil(columns / 32), rows rounded up to 16, 32], as to_fractal_nz returns it",
        )


def _to_fractal_nz(call: Call) -> tuple[TensorSpec, ...]:
    call.dtypes()
    return (TensorSpec(nz_shape(*call.dims("weight", "E", "rows", "columns")), INT8),)


def _from_fractal_nz(call: Call) -> tuple[TensorSpec, ...]:
    args, shape = call.args, call.args.weight.shape
    call.dtypes()
    if len(shape) not in (4, 5):
        call.refuse_shape("weight", "FRACTAL_NZ: [E, ceil(columns / 32), rows rounded up to 16, 32]")
    for name in ("rows", "columns"):
        if getattr(args, name) < -1:
            call.refuse(name, f"is {getattr(args, name)}", "the size before padding, or -1 to keep the padding")
    padded_rows = shape[2] * (NZ_ROWS if len(shape) == 5 else 1)
    rows = padded_rows if args.rows == -1 else args.rows
    columns = shape[1] * NZ_COLUMNS if args.columns == -1 else args.columns
    check_nz_shape(call, (shape[0], rows, columns))
    return (TensorSpec((shape[0], rows, columns), INT8),)


TO_FRACTAL_NZ = Operator(
    "to_fractal_nz",
    "MoefuseToFractalNz",
    inputs=(Input("weight"),),
    attrs=(),
    outputs=("y",),
    dtype_table=({"weight": [INT8]},),
    rule=_to_fractal_nz,
)

FROM_FRACTAL_NZ = Operator(
    "from_fractal_nz",
    "MoefuseFromFractalNz",
    inputs=(Input("weight"),),
    attrs=(Attr("rows", int, -1), Attr("columns", int, -1)),
    outputs=("y",),
    dtype_table=({"weight": [INT8]},),
    rule=_from_fractal_nz,
)
