// The vector unit's arithmetic, element by element, with each chip's dtypes.
#pragma once

#include "lanes.h"

namespace AscendC {

struct BinaryRepeatParams {
    uint8_t dstBlkStride, src0BlkStride, src1BlkStride, dstRepStride, src0RepStride, src1RepStride;

    BinaryRepeatParams(uint8_t dstBlock, uint8_t leftBlock, uint8_t rightBlock, uint8_t dst, uint8_t left,
                       uint8_t right)
        : dstBlkStride(dstBlock),
          src0BlkStride(leftBlock),
          src1BlkStride(rightBlock),
          dstRepStride(dst),
          src0RepStride(left),
          src1RepStride(right)
    {
    }
};

enum class DivAlgo { INTRINSIC, PRECISION_0ULP_FTZ_FALSE };
struct DivConfig {
    DivAlgo algo;
};
inline constexpr DivConfig DEFAULT_DIV_CONFIG = {DivAlgo::INTRINSIC};

}  // namespace AscendC

namespace sim {

constexpr Types FLOATS = AnyOf({F16, F32}), NUMBERS = FLOATS | AnyOf({I16, I32}),
                MORE_NUMBERS = AnyOf({BF16, U16, U32});
constexpr Types WORDS = AnyOf({I16, U16, I32, U32});

// What an element is computed in. An integer result wraps.
template <typename T>
using Wide = std::conditional_t<std::is_integral_v<T>, int64_t, float>;

template <typename T>
T Narrow(Wide<T> value)
{
    if constexpr (std::is_class_v<T>) {
        return Convert<T>(value, RoundMode::CAST_RINT, !core->keepsNonFinite);
    } else {
        return value;
    }
}

// The 950's plain Div and Exp flush subnormals.
inline float Flushed(float value) { return IS_950 && std::fpclassify(value) == FP_SUBNORMAL ? value * 0 : value; }

// NaN wins.
constexpr auto LARGER = [](auto a, auto b) { return a != a || a >= b ? a : b; };
constexpr auto SMALLER = [](auto a, auto b) { return a != a || a <= b ? a : b; };

template <typename T, typename Compute>
void Unary(VectorInstruction step, Types on910b, Types moreOn950, const View& dst, const View& src, int64_t count,
           Compute compute)
{
    step.Supports(TypeOf<T>(), on910b, moreOn950);
    Values<T> values = step.Load<T>("src", {src, count});
    for (int64_t at = 0; at < count; ++at) {
        values.Set(at, Narrow<T>(compute(static_cast<Wide<T>>(values.items[at]))), values.Defined(at));
    }
    step.Store({dst, count}, values);
}

template <typename T, typename Compute>
void Binary(VectorInstruction step, Types on910b, Types moreOn950, const Lanes& dst, const Lanes& left,
            const Lanes& right, Compute compute)
{
    step.Supports(TypeOf<T>(), on910b, moreOn950);
    Values<T> a = step.Load<T>("src0", left), b = step.Load<T>("src1", right);
    for (int64_t at = 0; at < dst.Count(); ++at) {
        Wide<T> result = compute(static_cast<Wide<T>>(a.items[at]), static_cast<Wide<T>>(b.items[at]));
        a.Set(at, Narrow<T>(result), a.Defined(at) && b.Defined(at));
    }
    step.Store(dst, a);
}

}  // namespace sim

namespace AscendC {

#define SIM_BINARY(NAME, ON_910B, MORE_ON_950, ...)                                                                    \
    template <typename T, bool = true, const DivConfig& config = DEFAULT_DIV_CONFIG>                                   \
    void NAME(const LocalTensor<T>& dst, const LocalTensor<T>& left, const LocalTensor<T>& right, int32_t count,       \
              Where where = {})                                                                                        \
    {                                                                                                                  \
        using namespace sim;                                                                                           \
        Binary<T>({#NAME, where}, ON_910B, MORE_ON_950, {dst.view, count}, {left.view, count}, {right.view, count},    \
                  __VA_ARGS__);                                                                                        \
    }                                                                                                                  \
    template <typename T, bool = true, const DivConfig& config = DEFAULT_DIV_CONFIG>                                   \
    void NAME(const LocalTensor<T>& dst, const LocalTensor<T>& left, const LocalTensor<T>& right, int64_t mask,        \
              uint8_t repeats, const BinaryRepeatParams& strides, Where where = {})                                    \
    {                                                                                                                  \
        using namespace sim;                                                                                           \
        VectorInstruction step(#NAME, where);                                                                          \
        step.Masked(mask, repeats, sizeof(T));                                                                         \
        Binary<T>(step, ON_910B, MORE_ON_950, {dst.view, mask, repeats, strides.dstBlkStride, strides.dstRepStride},   \
                  {left.view, mask, repeats, strides.src0BlkStride, strides.src0RepStride},                            \
                  {right.view, mask, repeats, strides.src1BlkStride, strides.src1RepStride}, __VA_ARGS__);             \
    }

SIM_BINARY(Add, NUMBERS, MORE_NUMBERS, std::plus<>())
SIM_BINARY(Mul, NUMBERS, MORE_NUMBERS, std::multiplies<>())
SIM_BINARY(Max, NUMBERS, MORE_NUMBERS, LARGER)
SIM_BINARY(Min, NUMBERS, MORE_NUMBERS, SMALLER)
SIM_BINARY(Or, AnyOf({I16, U16}), WORDS, std::bit_or<>())
SIM_BINARY(Div, FLOATS, 0, [](float a, float b) {
    return config.algo == DivAlgo::INTRINSIC ? Flushed(Flushed(a) / Flushed(b)) : a / b;
})
#undef SIM_BINARY

#define SIM_WITH_SCALAR(NAME, ON_910B, MORE_ON_950, ...)                                                               \
    template <typename T>                                                                                              \
    void NAME(const LocalTensor<T>& dst, const LocalTensor<T>& src, const T& scalar, int32_t count, Where where = {})  \
    {                                                                                                                  \
        using namespace sim;                                                                                           \
        Unary<T>({#NAME, where}, ON_910B, MORE_ON_950, dst.view, src.view, count,                                      \
                 [other = static_cast<Wide<T>>(scalar)](Wide<T> value) { return __VA_ARGS__; });                       \
    }

SIM_WITH_SCALAR(Adds, NUMBERS, AnyOf({BF16}), value + other)
SIM_WITH_SCALAR(Muls, NUMBERS, AnyOf({BF16}), value * other)
SIM_WITH_SCALAR(Maxs, NUMBERS, AnyOf({BF16}), LARGER(value, other))
SIM_WITH_SCALAR(Mins, NUMBERS, AnyOf({BF16}), SMALLER(value, other))
SIM_WITH_SCALAR(ShiftRight, WORDS, 0, value >> other)
// A signed value keeps its sign.
SIM_WITH_SCALAR(ShiftLeft, WORDS, 0,
                (static_cast<uint64_t>(value) << other & std::numeric_limits<T>::max()) |
                    (value & std::numeric_limits<T>::min()))
#undef SIM_WITH_SCALAR

template <typename T>
void Abs(const LocalTensor<T>& dst, const LocalTensor<T>& src, int32_t count, Where where = {})
{
    using namespace sim;
    Unary<T>({"Abs", where}, FLOATS, NUMBERS, dst.view, src.view, count, [](auto value) { return std::abs(value); });
}

// Correctly rounded. The chips' is good to one unit in the last place.
template <typename T>
void Exp(const LocalTensor<T>& dst, const LocalTensor<T>& src, int32_t count, Where where = {})
{
    using namespace sim;
    Unary<T>({"Exp", where}, FLOATS, 0, dst.view, src.view, count,
             [](double value) { return Flushed(std::exp(value)); });
}

template <typename T>
void Duplicate(const LocalTensor<T>& dst, const T& scalar, int32_t count, Where where = {})
{
    using namespace sim;
    VectorInstruction step("Duplicate", where);
    step.Supports(TypeOf<T>(), WORDS | FLOATS | AnyOf({BF16}), AnyOf({I8, U8}));
    Values<T> values = Repeated(scalar, std::max(count, 0));
    step.Store({dst.view, count}, values);
}

}  // namespace AscendC
