// Vector instructions that compare, select, reduce and broadcast.
#pragma once

#include "vector.h"

namespace AscendC {

enum class CMPMODE { LT, GT, EQ, LE, GE, NE };
enum class SELMODE { VSEL_TENSOR_SCALAR_MODE = 1, VSEL_TENSOR_TENSOR_MODE };
enum class ReduceType { MAX };
enum class ReduceOrder { ORDER_ONLY_VALUE };

struct BrcbRepeatParams {
    uint16_t dstBlkStride, dstRepStride;
};

}  // namespace AscendC

namespace sim {

// One bit for each element, the first in the lowest.
template <typename T>
void CompareWith(VectorInstruction& step, const View& dst, const View& src, const Values<T>& right,
                 AscendC::CMPMODE mode)
{
    int64_t count = right.items.size();
    step.Supports(TypeOf<T>(), FLOATS | (mode == AscendC::CMPMODE::EQ ? AnyOf({I32}) : 0), WORDS | AnyOf({BF16}));
    step.Require(count * sizeof(T) % REPEAT == 0, "its ", count, " elements are not 256-byte aligned");
    Values<T> left = step.Load<T>("src0", {src, count});
    Values<uint8_t> bits = Repeated<uint8_t>(0, count / 8);
    for (int64_t at = 0; at < count; ++at) {
        Wide<T> a = left.items[at], b = right.items[at];
        bool outcomes[] = {a < b, a > b, a == b, a <= b, a >= b, a != b};
        bits.Set(at / 8, bits.items[at / 8] | outcomes[static_cast<int>(mode)] << at % 8,
                 bits.Defined(at / 8) && left.Defined(at) && right.Defined(at));
    }
    step.Store({dst, count / 8}, bits);
}

template <typename T>
void SelectFrom(VectorInstruction& step, const View& dst, const View& mask, const View& src, Values<T> others)
{
    int64_t count = others.items.size();
    step.Supports(TypeOf<T>(), FLOATS, WORDS | AnyOf({BF16}));
    Values<uint8_t> bits = step.Load<uint8_t>("selMask", {mask, (count + 7) / 8});
    Values<T> chosen = step.Load<T>("src0", {src, count});
    for (int64_t at = 0; at < count; ++at) {
        const Values<T>& from = bits.items[at / 8] >> at % 8 & 1 ? chosen : others;
        chosen.Set(at, from.items[at], from.Defined(at) && bits.Defined(at / 8));
    }
    step.Store({dst, count}, chosen);
}

}  // namespace sim

namespace AscendC {

template <typename T>
void Compare(const LocalTensor<uint8_t>& dst, const LocalTensor<T>& left, const LocalTensor<T>& right, CMPMODE mode,
             uint32_t count, Where where = {})
{
    sim::VectorInstruction step("Compare", where);
    sim::CompareWith(step, dst.view, left.view, step.Load<T>("src1", {right.view, count}), mode);
}

template <typename T>
void Compares(const LocalTensor<uint8_t>& dst, const LocalTensor<T>& left, T scalar, CMPMODE mode, uint32_t count,
              Where where = {})
{
    sim::VectorInstruction step("Compares", where);
    sim::CompareWith(step, dst.view, left.view, sim::Repeated(scalar, count), mode);
}

template <typename T, typename U>
void Select(const LocalTensor<T>& dst, const LocalTensor<U>& mask, const LocalTensor<T>& chosen, T scalar, SELMODE mode,
            uint32_t count, Where where = {})
{
    sim::VectorInstruction step("Select", where);
    step.Require(mode == SELMODE::VSEL_TENSOR_SCALAR_MODE, "a scalar needs VSEL_TENSOR_SCALAR_MODE");
    sim::SelectFrom(step, dst.view, mask.view, chosen.view, sim::Repeated(scalar, count));
}

template <typename T, typename U>
void Select(const LocalTensor<T>& dst, const LocalTensor<U>& mask, const LocalTensor<T>& chosen,
            const LocalTensor<T>& others, SELMODE mode, uint32_t count, Where where = {})
{
    sim::VectorInstruction step("Select", where);
    step.Require(mode == SELMODE::VSEL_TENSOR_TENSOR_MODE, "two tensors need VSEL_TENSOR_TENSOR_MODE");
    sim::SelectFrom(step, dst.view, mask.view, chosen.view, step.Load<T>("src1", {others.view, count}));
}

template <ReduceType, typename T>
void ReduceRepeat(const LocalTensor<T>& dst, const LocalTensor<T>& src, int32_t mask, int32_t repeats,
                  int32_t dstStride, int32_t blockStride, int32_t repeatStride, ReduceOrder, Where where = {})
{
    using namespace sim;
    VectorInstruction step("ReduceRepeat", where);
    step.Supports(TypeOf<T>(), FLOATS, WORDS);
    step.Masked(mask, repeats, sizeof(T));
    step.Range("dstRepStride", dstStride, 1, 1);  // all that is modelled
    Values<T> values = step.Load<T>("src", {src.view, mask, repeats, blockStride, repeatStride}), maxima(repeats);
    for (int64_t at = 0; at < mask * repeats; ++at) {
        int64_t repeat = at / mask;
        bool first = at % mask == 0;
        maxima.Set(repeat, first ? values.items[at] : LARGER(maxima.items[repeat], values.items[at]),
                   values.Defined(at) && (first || maxima.Defined(repeat)));
    }
    step.Store({dst.view, repeats}, maxima, sizeof(T));
}

// Fills a block with each of the next 8 * repeats elements.
template <typename T>
void Brcb(const LocalTensor<T>& dst, const LocalTensor<T>& src, uint8_t repeats, const BrcbRepeatParams& strides,
          Where where = {})
{
    using namespace sim;
    constexpr int64_t PER_BLOCK = BLOCK / sizeof(T);
    VectorInstruction step("Brcb", where);
    step.Supports(TypeOf<T>(), WORDS | FLOATS | AnyOf({BF16}), AnyOf({I8, U8}));
    step.Range("dstBlkStride", strides.dstBlkStride, 1, 65535);
    Values<T> values = step.Load<T>("src", {src.view, 8 * repeats}), blocks(8 * repeats * PER_BLOCK);
    for (size_t at = 0; at < blocks.items.size(); ++at) {
        blocks.Set(at, values.items[at / PER_BLOCK], values.Defined(at / PER_BLOCK));
    }
    step.Store({dst.view, 8 * PER_BLOCK, repeats, strides.dstBlkStride, strides.dstRepStride}, blocks);
}

}  // namespace AscendC
