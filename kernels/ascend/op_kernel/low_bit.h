// Encoding and decoding FP8, FP4, HiFloat8 and their scales. Only the 950 has these types.
#pragma once

#include "arithmetic.h"

namespace moefuse {

constexpr int32_t MANTISSA_BITS = 23, INF_BITS = 0x7F800000, NAN_BITS = 0x7FC00000;
constexpr int32_t HALF_OF_SMALLEST_BITS = 0x00400000;  // 2^-127
constexpr int32_t NAN_FIELD = 255;
constexpr float FLOAT32_TOP = 3.4028234663852886e38f;

// Leaves the largest magnitude of each block of buffer a in `dst`. Uses buffers b and c.
__aicore__ inline void BlockMaxima(VectorCore& core, const Floats& dst, const Extent& blocks, bool finiteOnly)
{
    int32_t count = blocks.Count();
    Floats magnitudes = core.b;
    Abs(magnitudes, core.a, count);
    if (finiteOnly) {
        LocalTensor<uint8_t> finite = As<uint8_t>(core.c);
        Compares(finite, magnitudes, FLOAT32_TOP, CMPMODE::LE, count);
        Select(magnitudes, finite, magnitudes, 0.0f, SELMODE::VSEL_TENSOR_SCALAR_MODE, count);
    }
    if (blocks.columns > LANES) {
        Max(core.c, magnitudes, magnitudes[LANES], LANES, blocks.rows, {1, 1, 1, 8, 16, 16});
        magnitudes = core.c;
    }
    int32_t length = Least(blocks.columns, LANES);
    RunMaxima(dst, magnitudes, blocks.rows, length, length);
}

// The exponent field of each value that is not negative, after adding `bias` to its bits. NaN counts as Inf.
__aicore__ inline void ExponentFields(const Floats& values, int32_t bias, int32_t count)
{
    Ints bits = As<int32_t>(values);
    Abs(values, values, count);  // a NaN may have any sign
    Mins(bits, bits, INF_BITS, count);
    Adds(bits, bits, bias, count);
    ShiftRight(bits, bits, MANTISSA_BITS, count);
}

__aicore__ inline void FieldsToPowers(const Floats& dst, const Ints& fields, int32_t count)
{
    ShiftLeft(As<uint32_t>(dst), As<uint32_t>(fields), static_cast<uint32_t>(MANTISSA_BITS), count);
}

__aicore__ inline void InversePowers(const Floats& dst, const Ints& fields, int32_t count)
{
    Muls(As<int32_t>(dst), fields, -1, count);
    Adds(As<int32_t>(dst), As<int32_t>(dst), 254, count);
    FieldsToPowers(dst, As<int32_t>(dst), count);
}

// `value` where a field is NAN_FIELD, else 0.
__aicore__ inline void WhereNanField(const Ints& dst, const Ints& fields, int32_t value, int32_t count)
{
    Adds(dst, fields, 1, count);
    ShiftRight(dst, dst, 8, count);
    Muls(dst, dst, value, count);
}

// Makes powers of two from FieldsToPowers right at both ends of E8M0's range.
__aicore__ inline void MendPowers(const Floats& powers, const Ints& fields, const Ints& spare, int32_t count)
{
    Maxs(As<int32_t>(powers), As<int32_t>(powers), HALF_OF_SMALLEST_BITS, count);
    WhereNanField(spare, fields, NAN_BITS, count);
    Max(As<int32_t>(powers), As<int32_t>(powers), spare, count);
}

// Scales the blocks of buffer a for FP8. Leaves their scales in line 0: float32, or for MX their fields as int32.
__aicore__ inline void ScaleForFp8(VectorCore& core, const Extent& blocks, const TilingData& tiling)
{
    int32_t count = blocks.rows;
    bool e4m3 = tiling.yType == E4M3;
    Floats scales = core.Line(0), multipliers = core.Line(1);
    Adds(core.a, core.a, 0.0f, blocks.Count());  // -0 becomes +0
    BlockMaxima(core, scales, blocks, tiling.quantMode == BLOCK_FP8);
    Maxs(scales, scales, FP8_AMAX_FLOOR, count);
    if (!tiling.roundScale) {
        DivideInto(multipliers, e4m3 ? E4M3_TOP : E5M2_TOP, scales, count);
    }
    Muls(scales, scales, e4m3 ? 1.0f / E4M3_TOP : 1.0f / E5M2_TOP, count);
    if (tiling.roundScale) {
        ExponentFields(scales, (1 << MANTISSA_BITS) - 1, count);
        InversePowers(multipliers, As<int32_t>(scales), count);
        if (tiling.quantMode == BLOCK_FP8) {
            FieldsToPowers(scales, As<int32_t>(scales), count);
        }
    }
    ByRow<Op::MULTIPLY>(core, core.a, multipliers, blocks);
}

// The same for FP4, which quantises the values as x's dtype holds them.
__aicore__ inline void ScaleForFp4(VectorCore& core, const Extent& blocks, const TilingData& tiling)
{
    int32_t count = blocks.rows, values = blocks.Count();
    if (tiling.xType == FLOAT16) {
        Cast(As<half>(core.b), core.a, RoundMode::CAST_RINT, values);
        Cast(core.a, As<half>(core.b), RoundMode::CAST_NONE, values);
    } else if (tiling.xType == BFLOAT16) {
        Cast(As<bfloat16_t>(core.b), core.a, RoundMode::CAST_RINT, values);
        Cast(core.a, As<bfloat16_t>(core.b), RoundMode::CAST_NONE, values);
    }
    Floats multipliers = core.Line(1);
    Ints scales = As<int32_t>(core.Line(0)), fields = As<int32_t>(core.Line(2)), spare = As<int32_t>(core.Line(3));
    BlockMaxima(core, core.Line(2), blocks, false);
    ExponentFields(core.Line(2), 0, count);
    Adds(scales, fields, tiling.yType == E2M1 ? -E2M1_TOP_EXPONENT : -E1M2_TOP_EXPONENT, count);
    WhereNanField(spare, fields, NAN_FIELD, count);
    Max(scales, scales, spare, count);
    InversePowers(multipliers, scales, count);
    MendPowers(multipliers, fields, spare, count);
    Mins(spare, fields, 1, count);  // a block of zeros and subnormals gets the multiplier 0
    Mul(As<int32_t>(multipliers), As<int32_t>(multipliers), spare, count);
    ByRow<Op::MULTIPLY>(core, core.a, multipliers, blocks);

    LocalTensor<uint8_t> ordered = As<uint8_t>(core.b);
    Compare(ordered, core.a, core.a, CMPMODE::EQ, values);
    Select(core.a, ordered, core.a, 0.0f, SELMODE::VSEL_TENSOR_SCALAR_MODE, values);
    float top = tiling.yType == E2M1 ? E2M1_TOP : E1M2_TOP;
    Limit(core.a, -top, top, values);
}

// Stores buffer a, which it spoils, as `count` consecutive codes. Uses buffers b and c.
__aicore__ inline void StoreCodes(VectorCore& core, const Matrix& dst, int32_t count)
{
    LocalTensor<uint8_t> raw = core.Claim();
    if (dst.type == E4M3) {
        Cast(As<fp8_e4m3fn_t>(raw), core.a, RoundMode::CAST_RINT, count);
    } else if (dst.type == E5M2) {
        Cast(As<fp8_e5m2_t>(raw), core.a, RoundMode::CAST_RINT, count);
    } else if (dst.type == HIFLOAT8) {
        // Finite values saturate and Inf stays, which neither of the chip's modes does.
        LocalTensor<uint8_t> finite = As<uint8_t>(core.c);
        Abs(core.b, core.a, count);
        Compares(finite, core.b, FLOAT32_TOP, CMPMODE::LE, count);
        Mins(core.b, core.a, HIFLOAT8_TOP, count);
        Maxs(core.b, core.b, -HIFLOAT8_TOP, count);
        Select(core.a, finite, core.b, core.a, SELMODE::VSEL_TENSOR_TENSOR_MODE, count);
        Cast(As<hifloat8_t>(raw), core.a, RoundMode::CAST_ROUND, count);
    } else {
        // Only bfloat16 casts to FP4. Folding the lost bits into its last one keeps that from rounding twice.
        LocalTensor<uint32_t> bits = As<uint32_t>(core.a), lost = As<uint32_t>(core.b);
        ShiftLeft(lost, bits, 16u, count);
        ShiftRight(lost, lost, 16u, count);
        Adds(As<int32_t>(lost), As<int32_t>(lost), 0xFFFF, count);
        Or(bits, bits, lost, count);
        LocalTensor<bfloat16_t> narrow = As<bfloat16_t>(core.b);
        Cast(narrow, core.a, RoundMode::CAST_TRUNC, count);
        if (dst.type == E2M1) {
            Cast(As<fp4x2_e2m1_t>(raw), narrow, RoundMode::CAST_RINT, count);
        } else {
            Cast(As<fp4x2_e1m2_t>(raw), narrow, RoundMode::CAST_RINT, count);
        }
    }
    core.Send(dst, raw, {1, count});
}

// Decodes `count` consecutive codes into buffer a. Uses buffer b.
__aicore__ inline void LoadCodes(VectorCore& core, const Matrix& src, int32_t count)
{
    LocalTensor<uint8_t> raw = core.Fetch(src, {1, count});
    if (src.type == E4M3) {
        Cast(core.a, As<fp8_e4m3fn_t>(raw), RoundMode::CAST_NONE, count);
    } else if (src.type == E5M2) {
        Cast(core.a, As<fp8_e5m2_t>(raw), RoundMode::CAST_NONE, count);
    } else if (src.type == HIFLOAT8) {
        Cast(core.a, As<hifloat8_t>(raw), RoundMode::CAST_NONE, count);
    } else {
        LocalTensor<bfloat16_t> narrow = As<bfloat16_t>(core.b);
        if (src.type == E2M1) {
            Cast(narrow, As<fp4x2_e2m1_t>(raw), RoundMode::CAST_NONE, count);
        } else {
            Cast(narrow, As<fp4x2_e1m2_t>(raw), RoundMode::CAST_NONE, count);
        }
        Cast(core.a, narrow, RoundMode::CAST_NONE, count);
    }
    core.Release(raw);
}

__aicore__ inline void StoreScales(VectorCore& core, const Matrix& dst, int32_t count)
{
    if (dst.type == FLOAT32) {
        core.Store(dst, core.Line(0), {1, count});
        return;
    }
    LocalTensor<uint8_t> raw = core.Claim();
    Cast(raw, As<int32_t>(core.Line(0)), RoundMode::CAST_NONE, count);
    core.Send(dst, raw, {1, count});
}

// Into line 0, as float32.
__aicore__ inline void LoadScales(VectorCore& core, const Matrix& src, int32_t count)
{
    if (src.type == FLOAT32) {
        core.Load(core.Line(0), src, {1, count});
        return;
    }
    LocalTensor<uint8_t> raw = core.Fetch(src, {1, count});
    Ints fields = As<int32_t>(core.Line(1));
    Cast(As<uint32_t>(fields), raw, RoundMode::CAST_NONE, count);
    core.Release(raw);
    FieldsToPowers(core.Line(0), fields, count);
    MendPowers(core.Line(0), fields, As<int32_t>(core.Line(2)), count);
}

}  // namespace moefuse
