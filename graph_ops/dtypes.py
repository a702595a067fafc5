"""Element types, and the numbers that torch_npu, GE and ACL know them by."""

from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class DType:
    name: str
    bits: int
    ge: int  # ge::DataType, as attributes carry it. Tensor descriptors in a GE protobuf number types differently.
    acl: int
    storage: str = ""  # set where torch has no such type and holds the bytes in another

    @property
    def torch_name(self) -> str:
        return self.storage or self.name

    @property
    def size(self) -> int:
        """Bytes of one stored element."""
        return max(self.bits // 8, 1)

    def __repr__(self) -> str:
        return self.name


FLOAT32 = DType("float32", 32, ge=0, acl=0)
FLOAT16 = DType("float16", 16, ge=1, acl=1)
BFLOAT16 = DType("bfloat16", 16, ge=27, acl=27)
INT8 = DType("int8", 8, ge=2, acl=2)
UINT8 = DType("uint8", 8, ge=4, acl=4)
INT32 = DType("int32", 32, ge=3, acl=3)
INT64 = DType("int64", 64, ge=9, acl=9)
HIFLOAT8 = DType("hifloat8", 8, ge=34, acl=34, storage="uint8")
E5M2 = DType("float8_e5m2", 8, ge=35, acl=35)
E4M3 = DType("float8_e4m3fn", 8, ge=36, acl=36)
E8M0 = DType("float8_e8m0fnu", 8, ge=37, acl=37)
E2M1 = DType("float4_e2m1", 4, ge=40, acl=40, storage="uint8")
E1M2 = DType("float4_e1m2", 4, ge=41, acl=41, storage="uint8")

FLOATS = (FLOAT16, BFLOAT16, FLOAT32)
INDICES = (INT32, INT64)
DTYPES = (*FLOATS, *INDICES, INT8, UINT8, HIFLOAT8, E5M2, E4M3, E8M0, E2M1, E1M2)
CONSTANT_NAMES = {dtype: name for name, dtype in list(globals().items()) if isinstance(dtype, DType)}  # also in C++
NO_DTYPE = -1  # in place of a GE number
BY_GE_NUMBER = {dtype.ge: dtype for dtype in DTYPES}

# 23 and 24 are torch's own scalar type numbers; the others are torch_npu's.
DST_TYPES = {23: E5M2, 24: E4M3, 290: HIFLOAT8, 291: E5M2, 292: E4M3, 296: E2M1, 297: E1M2}
DST_CODES = {dtype: code for code, dtype in DST_TYPES.items()}
