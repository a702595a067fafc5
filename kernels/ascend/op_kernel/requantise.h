// npu_quant_gmm's int8 output, by the fields of its packed scale.
#pragma once

#include "arithmetic.h"

namespace moefuse {

class Requantiser {
public:
    __aicore__ inline explicit Requantiser(VectorCore& core) : core_(core) {}

    __aicore__ inline void Unpack(const Matrix& words, int32_t count)
    {
        Sync<HardEvent::V_S>();
        for (int32_t at = 0; at < count; ++at) {
            uint64_t word = Global<uint64_t>(words.data).GetValue(at);
            bool shifts = (word >> SHIFT_ON_AT & 1) != 0;
            int32_t multiplier = word & MULTIPLIER_MASK, shift = (word >> SHIFT_AT & 15) + 1;
            int32_t low = (word >> SIGNED_AT & 1) != 0 ? -128 : 0;
            Field(PLAIN).SetValue(at, shifts ? 0 : multiplier);
            Field(SHIFTED).SetValue(at, shifts ? multiplier : 0);
            Field(POWER).SetValue(at, (127 - shift) << 23);
            Field(OFFSET).SetValue(at, static_cast<int32_t>((word >> OFFSET_AT & OFFSET_MASK) ^ 256) - 256);
            Field(LOW).SetValue(at, low);
            Field(HIGH).SetValue(at, low + 255);
        }
        Sync<HardEvent::S_V>();
    }

    // Turns the int32 sums in buffer a into the floats that the output's bytes read as.
    __aicore__ inline void Run(const Extent& size)
    {
        int32_t count = size.Count();
        Ints sums = As<int32_t>(core_.a);
        Floats plain = core_.b, shifted = core_.c;
        Cast(plain, sums, RoundMode::CAST_RINT, count);
        ByColumn<Op::MULTIPLY>(plain, As<float>(Field(PLAIN)), size);
        // The 910B cannot shift each column by its own amount. Rounding down throughout gives the same result.
        Cast(shifted, sums, RoundMode::CAST_FLOOR, count);
        ByColumn<Op::MULTIPLY>(shifted, As<float>(Field(POWER)), size);
        Cast(core_.d, shifted, RoundMode::CAST_FLOOR, count);
        Limit(core_.d, -32768.0f, 32767.0f, count);
        ByColumn<Op::MULTIPLY>(core_.d, As<float>(Field(SHIFTED)), size);
        Add(plain, plain, core_.d, count);  // in each column, one of the two is zero

        Ints codes = As<int32_t>(core_.c);
        Cast(codes, plain, RoundMode::CAST_RINT, count);
        Limit(codes, OFFSET_MIN, OFFSET_MAX, count);
        ByColumn<Op::ADD>(codes, Field(OFFSET), size);
        ByColumn<Op::MAX>(codes, Field(LOW), size);
        ByColumn<Op::MIN>(codes, Field(HIGH), size);
        // An unsigned code keeps its bits.
        ShiftLeft(As<uint32_t>(codes), As<uint32_t>(codes), 24u, count);
        ShiftRight(codes, codes, 24, count);
        Cast(core_.a, codes, RoundMode::CAST_RINT, count);
    }

private:
    enum { PLAIN = 2, SHIFTED, POWER, OFFSET, LOW, HIGH };  // the lines that hold them

    __aicore__ inline Ints Field(int32_t line) const { return As<int32_t>(core_.Line(line)); }

    VectorCore& core_;
};

}  // namespace moefuse
