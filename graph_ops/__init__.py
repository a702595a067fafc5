"""One definition per operator, free of any framework. Schemas, fake kernels and converters are made from these."""

from .definition import REQUIRED, Attr, Call, Input, Operator, TensorSpec
from .dtypes import DST_TYPES, DType
from .errors import ArgumentError, ArgumentTypeError
from .int8 import DYNAMIC_QUANT, PACK_QUANT_SCALE, QUANTIZE_WEIGHT
from .layer import MOE_FFN
from .layouts import FROM_FRACTAL_NZ, TO_FRACTAL_NZ
from .matmul import GROUPED_MATMUL, GROUPED_MATMUL_SPLIT_K, GROUPED_MATMUL_SWIGLU_QUANT, QUANT_GMM, QUANT_GMM_V2
from .routing import GROUPED_MATMUL_WITH_ROUTING, ROUTE
from .swiglu import DEQUANTIZE, SWIGLU_GROUP_QUANT

OPERATORS = (
    GROUPED_MATMUL,
    GROUPED_MATMUL_SPLIT_K,
    GROUPED_MATMUL_SWIGLU_QUANT,
    QUANT_GMM,
    QUANT_GMM_V2,
    SWIGLU_GROUP_QUANT,
    GROUPED_MATMUL_WITH_ROUTING,
    QUANTIZE_WEIGHT,
    DYNAMIC_QUANT,
    ROUTE,
    DEQUANTIZE,
    PACK_QUANT_SCALE,
    TO_FRACTAL_NZ,
    FROM_FRACTAL_NZ,
)
BY_NAME = {operator.name: operator for operator in (*OPERATORS, MOE_FFN)}

__all__ = [
    "BY_NAME",
    "DST_TYPES",
    "MOE_FFN",
    "OPERATORS",
    "REQUIRED",
    "ArgumentError",
    "ArgumentTypeError",
    "Attr",
    "Call",
    "DType",
    "Input",
    "Operator",
    "TensorSpec",
]
