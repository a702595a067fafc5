// A call without its values, and a chip: all that inference and tiling are told.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <numeric>
#include <string>
#include <vector>

#include "../op_kernel/definitions.h"

namespace moefuse {

constexpr int64_t UNKNOWN_SIZE = -1, UNKNOWN_RANK = -2;  // GE's marks; the second is a shape's only size

struct Argument {
    int32_t type = ABSENT;
    std::vector<int64_t> shape;  // of a tensor; FP4 counts values, not bytes
    int64_t number = 0;          // of an attribute, like the next two
    double real = 0;
    std::string text;

    int64_t Count() const { return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>()); }
};

// Inputs, attributes and outputs, by the names of the operator's definition.
using Arguments = std::map<std::string, Argument>;

struct Chip {
    int64_t cubeCores, vectorCores;
    int64_t ub, l1, l0a, l0b, l0c;  // bytes
};

}  // namespace moefuse
