// Element types, and their conversion through double, which holds each of their values.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <limits>
#include <type_traits>
#include <vector>

namespace AscendC {
enum class RoundMode { CAST_NONE, CAST_RINT, CAST_FLOOR, CAST_CEIL, CAST_ROUND, CAST_TRUNC };
}

namespace sim {

using AscendC::RoundMode;

enum Type { I8, U8, I16, U16, I32, U32, I64, U64, F16, BF16, F32, E4M3, E5M2, HIF8, E2M1, E1M2 };

struct Format {
    const char* name;
    int bits;
    int mantissa = -1, leastExponent = 0;  // of a float
    uint32_t topCode = 0;                  // of its largest finite value
    bool hasInf = false;
};

constexpr Format FORMATS[] = {
    {"int8_t", 8},   {"uint8_t", 8},   {"int16_t", 16}, {"uint16_t", 16},
    {"int32_t", 32}, {"uint32_t", 32}, {"int64_t", 64}, {"uint64_t", 64},
    {"half", 16, 10, -14, 0x7BFF, true},
    {"bfloat16_t", 16, 7, -126, 0x7F7F, true},
    {"float", 32, 23, -126, 0x7F7FFFFF, true},
    {"fp8_e4m3fn_t", 8, 3, -6, 0x7E},
    {"fp8_e5m2_t", 8, 2, -14, 0x7B, true},
    {"hifloat8_t", 8, 0, 0, 0x6E, true},
    {"fp4x2_e2m1_t", 4, 1, 0, 7},
    {"fp4x2_e1m2_t", 4, 2, 0, 7},
};

constexpr bool IsFloat(Type type) { return type >= F16; }
constexpr bool IsSigned(Type type) { return IsFloat(type) || type % 2 == 0; }

using Types = uint32_t;

constexpr Types AnyOf(std::initializer_list<Type> types)
{
    Types set = 0;
    for (Type type : types) {
        set |= 1u << type;
    }
    return set;
}

inline double Round(double value, RoundMode mode)
{
    switch (mode) {
        case RoundMode::CAST_FLOOR: return std::floor(value);
        case RoundMode::CAST_CEIL: return std::ceil(value);
        case RoundMode::CAST_ROUND: return std::round(value);
        case RoundMode::CAST_TRUNC: return std::trunc(value);
        default: return std::rint(value);
    }
}

// A prefix tells how the other bits divide into exponent and mantissa.
inline double HiFloat8Magnitude(uint32_t code)
{
    if (code < 8) {
        return code == 0 ? 0 : std::ldexp(1, static_cast<int>(code) - 23);
    }
    int exponentBits = code >= 0x60 ? 4 : code >= 0x40 ? 3 : code >= 0x20 ? 2 : code >= 0x10 ? 1 : 0;
    int mantissaBits = std::min(5 - exponentBits, 3), exponent = 0;
    if (exponentBits > 0) {
        int least = 1 << (exponentBits - 1), field = code >> mantissaBits;
        exponent = (field & least ? -1 : 1) * (least + field % least);
    }
    double fraction = std::ldexp(code % (1 << mantissaBits), -mantissaBits);
    return code == 0x6F ? INFINITY : std::ldexp(1 + fraction, exponent);
}

inline double Decode(Type type, uint32_t code)
{
    const Format& format = FORMATS[type];
    uint32_t sign = 1u << (format.bits - 1), rest = code & (sign - 1), unit = 1u << format.mantissa;
    double magnitude;
    if (type == HIF8) {
        magnitude = code == sign ? NAN : HiFloat8Magnitude(rest);
    } else if (rest > format.topCode) {
        magnitude = format.hasInf && rest == format.topCode + 1 ? INFINITY : NAN;
    } else {
        int field = rest / unit;
        magnitude = std::ldexp(rest % unit + (field > 0 ? unit : 0),
                               std::max(field - 1, 0) + format.leastExponent - format.mantissa);
    }
    return code & sign ? -magnitude : magnitude;
}

// Ties go away from zero. Inf stands in the place of 49152.
inline uint32_t HiFloat8Code(double magnitude)
{
    static const auto ascending = [] {
        std::vector<std::pair<double, uint32_t>> values;
        for (uint32_t code = 0; code < 128; ++code) {
            values.emplace_back(std::min(HiFloat8Magnitude(code), 49152.0), code);
        }
        std::sort(values.begin(), values.end());
        return values;
    }();
    auto above = std::lower_bound(ascending.begin() + 1, ascending.end() - 1, std::pair(magnitude, 0u));
    return above->first - magnitude <= magnitude - above[-1].first ? above->second : above[-1].second;
}

// When it `saturates`, overflow gives the largest finite value and NaN gives 0. FP4 has no other choice.
inline uint32_t Encode(Type type, double value, RoundMode mode, bool saturates)
{
    const Format& format = FORMATS[type];
    uint32_t sign = 1u << (format.bits - 1), code = format.topCode + 1;
    saturates |= format.bits == 4;
    if (std::isnan(value)) {
        return saturates ? 0 : type == HIF8 ? sign : sign - 1;
    }
    if (type == HIF8) {
        code = HiFloat8Code(std::abs(value));
        return code == 0 ? 0 : (code == 0x6F && saturates ? format.topCode : code) | (value < 0 ? sign : 0);
    }
    if (std::isfinite(value)) {
        int exponent = std::max(std::ilogb(value), format.leastExponent);
        auto steps = static_cast<uint64_t>(std::abs(Round(std::ldexp(value, format.mantissa - exponent), mode)));
        code = std::min<uint64_t>(code,
                                  steps + (static_cast<uint64_t>(exponent - format.leastExponent) << format.mantissa));
    }
    return std::min(code, format.topCode + !saturates) | (std::signbit(value) ? sign : 0);
}

template <Type TYPE, typename Bits>
struct Small {
    static constexpr Type type = TYPE;
    Bits bits;

    Small() = default;
    Small(double value) : bits(Encode(TYPE, value, RoundMode::CAST_RINT, false)) {}
    operator float() const
    {
        static const auto values = [] {
            std::vector<float> all;
            for (uint32_t code = 0; code < 1u << FORMATS[TYPE].bits; ++code) {
                all.push_back(Decode(TYPE, code));
            }
            return all;
        }();
        return values[bits];
    }
};

template <typename T>
constexpr Type TypeOf()
{
    if constexpr (std::is_integral_v<T>) {
        return static_cast<Type>((sizeof(T) == 1   ? I8
                                  : sizeof(T) == 2 ? I16
                                  : sizeof(T) == 4 ? I32
                                                   : I64) +
                                 std::is_unsigned_v<T>);
    } else if constexpr (std::is_same_v<T, float>) {
        return F32;
    } else {
        return T::type;
    }
}

// Integers saturate, and take NaN as 0.
template <typename T>
T Convert(double value, RoundMode mode, bool saturates)
{
    if constexpr (std::is_integral_v<T>) {
        double low = std::numeric_limits<T>::min(), high = std::numeric_limits<T>::max(), rounded = Round(value, mode);
        return std::isnan(value) ? 0
               : rounded >= high ? std::numeric_limits<T>::max()
                                 : static_cast<T>(std::max(rounded, low));
    } else if constexpr (std::is_same_v<T, float>) {
        return mode <= RoundMode::CAST_RINT ? value : Decode(F32, Encode(F32, value, mode, false));
    } else {
        T small;
        small.bits = Encode(T::type, value, mode, saturates);
        return small;
    }
}

}  // namespace sim

using half = sim::Small<sim::F16, uint16_t>;
using bfloat16_t = sim::Small<sim::BF16, uint16_t>;
using fp8_e4m3fn_t = sim::Small<sim::E4M3, uint8_t>;
using fp8_e5m2_t = sim::Small<sim::E5M2, uint8_t>;
using hifloat8_t = sim::Small<sim::HIF8, uint8_t>;
using fp4x2_e2m1_t = sim::Small<sim::E2M1, uint8_t>;
using fp4x2_e1m2_t = sim::Small<sim::E1M2, uint8_t>;
