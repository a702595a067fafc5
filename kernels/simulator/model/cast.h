// Cast, with each chip's pairs of types and their rounding modes.
#pragma once

#include "lanes.h"

namespace sim {

constexpr uint32_t Modes(RoundMode mode) { return 1u << static_cast<int>(mode); }
constexpr uint32_t EXACT = Modes(RoundMode::CAST_NONE), ROUNDED = (Modes(RoundMode::CAST_TRUNC) << 1) - 1 - EXACT;

struct Conversion {
    Types from, to;
    uint32_t on910b, on950;
};

constexpr Conversion CONVERSIONS[] = {
    {AnyOf({I8, U8}), AnyOf({F16}), EXACT, EXACT},
    {AnyOf({U8}), AnyOf({U16, U32}), 0, EXACT},
    {AnyOf({I16}), AnyOf({F16}), ROUNDED | EXACT, ROUNDED},
    {AnyOf({I16, F16, BF16}), AnyOf({F32}), EXACT, EXACT},
    {AnyOf({I32}), AnyOf({I16, I64}), EXACT, EXACT},
    {AnyOf({I32}), AnyOf({U8, U16}), 0, EXACT},
    {AnyOf({I32}), AnyOf({F32}), ROUNDED | EXACT, ROUNDED},
    {AnyOf({I64}), AnyOf({I32}), EXACT, EXACT},
    {AnyOf({F16}), AnyOf({I8, U8}), ROUNDED | EXACT, ROUNDED},
    {AnyOf({F16}), AnyOf({I16, I32}), ROUNDED, ROUNDED},
    {AnyOf({BF16}), AnyOf({I32}), ROUNDED, ROUNDED},
    {AnyOf({BF16}), AnyOf({F16, E2M1, E1M2}), 0, ROUNDED},
    {AnyOf({F32}), AnyOf({F16}), ROUNDED | EXACT, ROUNDED | EXACT},
    {AnyOf({F32}), AnyOf({I16, I32, I64, BF16, F32}), ROUNDED, ROUNDED},
    {AnyOf({F32}), AnyOf({E4M3, E5M2}), 0, Modes(RoundMode::CAST_RINT)},
    {AnyOf({F32, F16}), AnyOf({HIF8}), 0, Modes(RoundMode::CAST_ROUND)},
    {AnyOf({E4M3, E5M2, HIF8}), AnyOf({F32}), 0, EXACT},
    {AnyOf({E2M1, E1M2}), AnyOf({BF16}), 0, EXACT},
};

inline bool CanCast(Type from, Type to, RoundMode mode)
{
    return std::any_of(std::begin(CONVERSIONS), std::end(CONVERSIONS), [&](const Conversion& each) {
        return each.from >> from & each.to >> to & 1 && (IS_950 ? each.on950 : each.on910b) & Modes(mode);
    });
}

}  // namespace sim

namespace AscendC {

template <typename T, typename U>
void Cast(const LocalTensor<T>& dst, const LocalTensor<U>& src, RoundMode mode, uint32_t count, Where where = {})
{
    using namespace sim;
    constexpr Type TO = TypeOf<T>(), FROM = TypeOf<U>();
    // Two 4-bit values share a byte, the first in its low half.
    constexpr int64_t PER_SOURCE = FORMATS[FROM].bits == 4 ? 2 : 1, PER_RESULT = FORMATS[TO].bits == 4 ? 2 : 1;
    VectorInstruction step("Cast", where);
    step.Require(CanCast(FROM, TO, mode), "this chip does not support ", FORMATS[FROM].name, " to ", FORMATS[TO].name,
                 " in this rounding mode");
    step.Require(count % (PER_SOURCE * PER_RESULT) == 0, "a count of 4-bit values must be even");
    Values<U> sources = step.Load<U>("src", {src.view, count / PER_SOURCE});
    Values<T> results(count / PER_RESULT);
    bool saturates = !core->keepsNonFinite;
    for (int64_t at = 0; at < count; ++at) {
        U source = sources.items[at / PER_SOURCE];
        if constexpr (PER_SOURCE == 2) {
            source.bits = source.bits >> at % 2 * 4 & 15;
        }
        T result =
            Convert<T>(FROM == F32 && TO == F32 ? Round(source, mode) : static_cast<double>(source), mode, saturates);
        bool defined = sources.Defined(at / PER_SOURCE);
        if constexpr (PER_RESULT == 2) {
            result.bits = result.bits << at % 2 * 4 | results.items[at / 2].bits;
            defined &= at % 2 == 0 || results.Defined(at / 2);
        }
        results.Set(at / PER_RESULT, result, defined);
    }
    step.Store({dst.view, count / PER_RESULT}, results);
}

}  // namespace AscendC
