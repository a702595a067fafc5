// Arithmetic on patches that several kernels share.
#pragma once

#include "vector_core.h"

namespace moefuse {

constexpr int32_t LANES = 64;        // 32-bit values in one repeat of a vector instruction
constexpr int32_t BLOCK_VALUES = 8;  // and in one block
constexpr int32_t WIDEST = 1024;     // columns of a patch whose rows one instruction can step through

enum class Op { ADD, MULTIPLY, DIVIDE, MAX, MIN };

#if __NPU_ARCH__ == 3510
// The plain instruction is off by up to one unit and flushes subnormals, such as the scale of a row of zeros.
static constexpr DivConfig EXACT_DIVISION = {DivAlgo::PRECISION_0ULP_FTZ_FALSE};
#endif

template <Op op, typename T>
__aicore__ inline void Apply(const LocalTensor<T>& dst, const LocalTensor<T>& left, const LocalTensor<T>& right,
                             uint64_t mask, uint8_t repeats, const BinaryRepeatParams& strides)
{
    if constexpr (op == Op::ADD) {
        Add(dst, left, right, mask, repeats, strides);
    } else if constexpr (op == Op::MULTIPLY) {
        Mul(dst, left, right, mask, repeats, strides);
    } else if constexpr (op == Op::MAX) {
        Max(dst, left, right, mask, repeats, strides);
    } else if constexpr (op == Op::MIN) {
        Min(dst, left, right, mask, repeats, strides);
    } else {
#if __NPU_ARCH__ == 3510
        Div<T, true, EXACT_DIVISION>(dst, left, right, mask, repeats, strides);
#else
        Div(dst, left, right, mask, repeats, strides);
#endif
    }
}

// Combines each row of a patch with a list that has a value per column.
template <Op op, typename T>
__aicore__ inline void ByColumn(const LocalTensor<T>& patch, const LocalTensor<T>& values, const Extent& size)
{
    uint8_t step = size.rows > 1 ? size.Pitch() / BLOCK_VALUES : 0;
    for (int32_t at = 0; at < size.columns; at += LANES) {
        Apply<op>(patch[at], patch[at], values[at], Least(LANES, size.columns - at), size.rows,
                  {1, 1, 1, step, step, 0});
    }
}

// Combines each row of a patch with its own value.
template <Op op>
__aicore__ inline void ByRow(VectorCore& core, const Floats& patch, const Floats& values, const Extent& size)
{
    Floats blocks = core.RowBlocks();
    Brcb(blocks, values, Parts(size.rows, BLOCK_VALUES), {1, BLOCK_VALUES});
    uint8_t step = size.Pitch() / BLOCK_VALUES;
    for (int32_t at = 0; at < size.columns; at += LANES) {
        Apply<op>(patch[at], patch[at], blocks, Least(LANES, size.columns - at), size.rows, {1, 1, 0, step, step, 1});
    }
}

__aicore__ inline void DivideBy(const Floats& values, float divisor, const Floats& spare, int32_t count)
{
    Duplicate(spare, divisor, count);
    ByColumn<Op::DIVIDE>(values, spare, {1, count});
}

__aicore__ inline void DivideInto(const Floats& dst, float dividend, const Floats& divisors, int32_t count)
{
    Duplicate(dst, dividend, count);
    ByColumn<Op::DIVIDE>(dst, divisors, {1, count});
}

template <typename T>
__aicore__ inline void Limit(const LocalTensor<T>& values, T low, T high, int32_t count)
{
    Maxs(values, values, low, count);
    Mins(values, values, high, count);
}

// The largest of each run of up to LANES values. The runs lie `pitch` values apart.
__aicore__ inline void RunMaxima(const Floats& dst, const Floats& src, int32_t runs, int32_t length, int32_t pitch)
{
    ReduceRepeat<ReduceType::MAX, float>(dst, src, length, runs, 1, 1, pitch / BLOCK_VALUES,
                                         ReduceOrder::ORDER_ONLY_VALUE);
}

// z / (1 + exp(-slope * by))
__aicore__ inline void Gate(const Floats& z, const Floats& by, float slope, const Floats& spare, int32_t count)
{
    Muls(spare, by, -slope, count);
    Exp(spare, spare, count);
    Adds(spare, spare, 1.0f, count);
    Div(z, z, spare, count);
}

// Leaves the result in `gate`.
__aicore__ inline void GateAndMultiply(const Floats& gate, const Floats& up, float limit, const Floats& spare,
                                       int32_t count)
{
    if (limit > 0) {
        Mins(gate, gate, limit, count);
        Limit(up, -limit, limit, count);
    }
    Gate(gate, gate, 1.0f, spare, count);
    Mul(gate, gate, up, count);
}

}  // namespace moefuse
