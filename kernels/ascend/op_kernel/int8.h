// Symmetric int8 quantisation, by row and by column, and the packed scale.
#pragma once

#include "arithmetic.h"

namespace moefuse {

constexpr float INT8_TOP = 127.0f;

__aicore__ inline void QuantiseRows(VectorCore& core, const Matrix& x, int64_t rows, GM_ADDR y, GM_ADDR scale)
{
    int64_t width = x.stride, height = Least(PATCH / RoundUp(Least(width, WIDEST), BLOCK), PATCH / LANES);
    Floats values = core.a, magnitudes = core.b, largest = core.c, scales = core.Line(0);
    Range mine = core.Share(rows);
    for (int64_t row = mine.begin; row < mine.end; row += height) {
        int32_t count = Least(height, mine.end - row);
        Duplicate(largest, INT8_AMAX_FLOOR, count * LANES);
        for (int64_t column = 0; column < width; column += WIDEST) {
            Extent size{count, Least(WIDEST, width - column)};
            core.Load(values, x.At(row, column), size);
            Abs(magnitudes, values, size.Count());
            BinaryRepeatParams strides(1, 1, 1, BLOCK_VALUES, BLOCK_VALUES, size.Pitch() / BLOCK_VALUES);
            for (int32_t at = 0; at < size.columns; at += LANES) {
                Apply<Op::MAX>(largest, largest, magnitudes[at], Least(LANES, size.columns - at), count, strides);
            }
        }
        RunMaxima(scales, largest, count, LANES, LANES);
        DivideBy(scales, INT8_TOP, core.Line(1), count);
        core.Store(Matrix{scale, FLOAT32}.At(0, row), scales, {1, count});
        for (int64_t column = 0; column < width; column += WIDEST) {
            Extent size{count, Least(WIDEST, width - column)};
            if (width > WIDEST) {
                core.Load(values, x.At(row, column), size);
            }
            ByRow<Op::DIVIDE>(core, values, scales, size);
            core.Store(Matrix{y, INT8, width}.At(row, column), values, size);
        }
    }
}

__aicore__ inline void DynamicQuantKernel(GM_ADDR x, GM_ADDR y, GM_ADDR scale, GM_ADDR, TPipe& pipe,
                                          const TilingData& tiling)
{
    VectorCore core(pipe, tiling);
    QuantiseRows(core, {x, tiling.xType, tiling.columns}, tiling.rows, y, scale);
}

__aicore__ inline void QuantizeWeightKernel(GM_ADDR weight, GM_ADDR y, GM_ADDR scale, GM_ADDR, TPipe& pipe,
                                            const TilingData& tiling)
{
    constexpr int64_t HEIGHT = PATCH / LINE;
    VectorCore core(pipe, tiling);
    Floats values = core.a, largest = core.b;
    int64_t across = Parts(tiling.columns, LINE), depth = tiling.depth;
    Range mine = core.Share(tiling.groups * across);
    for (int64_t item = mine.begin; item < mine.end; ++item) {
        int64_t expert = item / across, column = item % across * LINE;
        Extent band{HEIGHT, Least(LINE, tiling.columns - column)};
        Matrix from = Matrix{weight, tiling.xType, tiling.columns}.At(expert * depth, column);
        Matrix to = Matrix{y, INT8, tiling.columns}.At(expert * depth, column);
        Duplicate(largest, INT8_AMAX_FLOOR, band.Count());
        for (int64_t row = 0; row < depth; row += HEIGHT) {
            Extent size{Least(HEIGHT, depth - row), band.columns};
            core.Load(values, from.At(row, 0), size);
            Abs(values, values, size.Count());
            Max(largest, largest, values, size.Count());
        }
        for (int64_t half = HEIGHT / 2; half > 0; half /= 2) {
            Max(largest, largest, largest[half * band.Pitch()], Extent{half, band.columns}.Count());
        }
        DivideBy(largest, INT8_TOP, core.c, band.columns);
        core.Store(Matrix{scale, FLOAT32, tiling.columns}.At(expert, column), largest, {1, band.columns});
        for (int64_t row = 0; row < depth; row += HEIGHT) {
            Extent size{Least(HEIGHT, depth - row), band.columns};
            core.Load(values, from.At(row, 0), size);
            ByColumn<Op::DIVIDE>(values, largest, size);
            core.Store(to.At(row, 0), values, size);
        }
    }
}

// The low bits of the result are the rounded offset's, in two's complement.
__aicore__ inline uint32_t OffsetBits(const Matrix& offsets, int64_t index)
{
    if (offsets.type != FLOAT32) {
        return offsets.Index(index, OFFSET_MIN, OFFSET_MAX);
    }
    constexpr float ROUNDER = 12582912.0f;  // adding 1.5 * 2^23 rounds a small number into the mantissa
    constexpr float LOW = OFFSET_MIN, HIGH = OFFSET_MAX;
    float offset = offsets.Float(index);
    union {
        float value;
        uint32_t bits;
    } rounded = {ROUNDER + (offset > HIGH ? HIGH : offset >= LOW ? offset : offset < LOW ? LOW : 0.0f)};
    return rounded.bits;
}

__aicore__ inline void PackQuantScaleKernel(GM_ADDR scale, GM_ADDR offset, GM_ADDR packed, GM_ADDR, TPipe& pipe,
                                            const TilingData& tiling)
{
    VectorCore core(pipe, tiling);
    LocalTensor<uint64_t> words = As<uint64_t>(core.a);
    Matrix offsets{offset, tiling.biasType};
    for (Patches patch(core, 1, 2 * tiling.columns); patch.Next();) {
        Sync<HardEvent::V_S>();
        for (int32_t at = 0; at < patch.size.columns / 2; ++at) {
            int64_t index = patch.column / 2 + at, source = 0;
            uint64_t word = (Global<uint32_t>(scale).GetValue(index) & MULTIPLIER_MASK) | 1ULL << SIGNED_AT;
            if (offsets.Given()) {
                for (int32_t axis = 0; index > 0; index /= tiling.sizes[axis++]) {
                    source += index % tiling.sizes[axis] * tiling.offsetStrides[axis];
                }
                word |= static_cast<uint64_t>(OffsetBits(offsets, source) & OFFSET_MASK) << OFFSET_AT;
            }
            words.SetValue(at, word);
        }
        Sync<HardEvent::S_V>();
        core.Store(Matrix{packed, INT32}.At(0, patch.column), core.a, patch.size);
    }
}

}  // namespace moefuse
