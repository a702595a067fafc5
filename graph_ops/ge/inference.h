// What the generated rules are written in, and how one is applied to a call that is not fully known.
#pragma once

#include <algorithm>
#include <sstream>
#include <stdexcept>

#include "arguments.h"

namespace moefuse {

// No comparison with an unknown size holds, so a rule finds nothing to refuse. Arithmetic saturates.
struct Size {
    int64_t value;
    bool known;

    Size(int64_t value, bool known = true) : value(value), known(known) {}
    static Size Of(__int128 exact, bool known)
    {
        return {static_cast<int64_t>(std::min<__int128>(std::max<__int128>(exact, INT64_MIN), INT64_MAX)), known};
    }
};

#define MOEFUSE_COMPARISON(SIGN) \
    inline bool operator SIGN(Size a, Size b) { return a.known && b.known && a.value SIGN b.value; }
#define MOEFUSE_ARITHMETIC(SIGN)                                                                      \
    inline Size operator SIGN(Size a, Size b)                                                         \
    {                                                                                                 \
        return Size::Of(b.known ? static_cast<__int128>(a.value) SIGN b.value : 0, a.known && b.known); \
    }
MOEFUSE_COMPARISON(==)
MOEFUSE_COMPARISON(!=)
MOEFUSE_COMPARISON(<)
MOEFUSE_COMPARISON(<=)
MOEFUSE_COMPARISON(>)
MOEFUSE_COMPARISON(>=)
MOEFUSE_ARITHMETIC(+)
MOEFUSE_ARITHMETIC(-)
MOEFUSE_ARITHMETIC(*)
MOEFUSE_ARITHMETIC(/)
MOEFUSE_ARITHMETIC(%)
#undef MOEFUSE_COMPARISON
#undef MOEFUSE_ARITHMETIC

inline std::ostream& operator<<(std::ostream& out, Size size) { return size.known ? out << size.value : out << "?"; }

template <typename... Parts>
[[noreturn]] void Refuse(const Parts&... parts)
{
    std::ostringstream message;
    (void)std::initializer_list<bool>{!(message << parts)...};
    throw std::invalid_argument(message.str());
}

// Steps through every combination of the choices that repeated runs of a rule ask for.
class Guesses {
public:
    int64_t Choose(int64_t count)
    {
        if (asked_ == choices_.size()) {
            choices_.push_back({0, count});
        }
        return choices_[asked_++].first;
    }

    bool Next()
    {
        asked_ = 0;
        while (!choices_.empty() && ++choices_.back().first == choices_.back().second) {
            choices_.pop_back();
        }
        return !choices_.empty();
    }

private:
    std::vector<std::pair<int64_t, int64_t>> choices_;  // the one taken, and how many there are
    size_t asked_ = 0;
};

inline bool RankIsUnknown(const Argument& tensor) { return tensor.shape == std::vector<int64_t>{UNKNOWN_RANK}; }

class Tensor {
public:
    Tensor(Argument& tensor, Guesses& guesses) : tensor_(tensor), guesses_(guesses) {}

    bool Given() const { return tensor_.type != ABSENT; }
    int32_t Type() const { return tensor_.type; }
    bool Is(std::initializer_list<int32_t> types) const
    {
        return !Given() || std::count(types.begin(), types.end(), Type()) > 0;
    }
    int64_t Rank() const
    {
        if (RankIsUnknown(tensor_)) {
            tensor_.shape.assign(guesses_.Choose(MAX_RANK + 1), UNKNOWN_SIZE);
        }
        return tensor_.shape.size();
    }
    Size operator[](size_t axis) const { return {tensor_.shape.at(axis), tensor_.shape.at(axis) >= 0}; }
    Size Elements() const
    {
        Size count = 1;
        for (size_t axis = 0; axis < tensor_.shape.size(); ++axis) {
            count = count * (*this)[axis];
        }
        return count;
    }

    friend std::ostream& operator<<(std::ostream& out, const Tensor& tensor)
    {
        out << "[";
        for (size_t axis = 0; axis < tensor.tensor_.shape.size(); ++axis) {
            out << (axis > 0 ? ", " : "") << tensor[axis];
        }
        return out << "]";
    }

private:
    Argument& tensor_;
    Guesses& guesses_;
};

// One way to read a call. Where that is open, it guesses: a rank, or whether an input is absent.
struct Reading {
    const char* operatorName;
    Arguments arguments;
    Guesses& guesses;

    Tensor Required(const char* name)
    {
        if (arguments.at(name).type == ABSENT) {
            Refuse(operatorName, ": ", name, " is absent; expected a tensor");
        }
        return Checked(name);
    }
    // MindSpore cannot leave an input out, and passes a tensor of shape [0] in its place.
    Tensor Optional(const char* name)
    {
        Argument& tensor = arguments.at(name);
        if ((tensor.shape == std::vector<int64_t>{0} || RankIsUnknown(tensor)) && guesses.Choose(2) == 0) {
            tensor = {};
        }
        return Checked(name);
    }
    Size Int(const char* name) const { return arguments.at(name).number; }
    bool Bool(const char* name) const { return arguments.at(name).number != 0; }
    double Float(const char* name) const { return arguments.at(name).real; }
    std::string String(const char* name) const { return arguments.at(name).text; }

    Tensor Checked(const char* name)
    {
        if (arguments.at(name).shape.size() > MAX_RANK) {
            Refuse(operatorName, ": ", name, " has too many dimensions; expected at most ", MAX_RANK, " on Ascend");
        }
        return {arguments.at(name), guesses};
    }
};

using Outputs = std::vector<Argument>;

struct Result {
    int32_t type;
    std::initializer_list<Size> sizes;
};

inline Outputs Results(std::initializer_list<Result> results)
{
    Outputs outputs;
    for (const Result& result : results) {
        outputs.emplace_back();
        outputs.back().type = result.type;
        for (Size size : result.sizes) {
            outputs.back().shape.push_back(size.known ? size.value : UNKNOWN_SIZE);
        }
    }
    return outputs;
}

enum class Kind { Int, Float, Bool, String };

struct Definition {
    const char* name;
    std::vector<std::pair<const char*, bool>> inputs;  // with whether each is optional
    std::vector<std::pair<const char*, Kind>> attributes;
    std::vector<const char*> outputs;
    Outputs (*rule)(Reading&);
};

inline void KeepCommonSizes(std::vector<int64_t>& shape, const std::vector<int64_t>& other)
{
    if (shape.size() != other.size() || shape == std::vector<int64_t>{UNKNOWN_RANK}) {
        shape = {UNKNOWN_RANK};
        return;
    }
    for (size_t axis = 0; axis < shape.size(); ++axis) {
        shape[axis] = shape[axis] == other[axis] ? shape[axis] : UNKNOWN_SIZE;
    }
}

// Gives the first reading that the rule accepts, with the outputs added. With `everyReading`, their shapes hold
// whichever of the accepted ones is true. Throws if there is none.
inline Arguments Infer(const Definition& definition, const Arguments& given, bool everyReading)
{
    Arguments accepted;
    std::string refusal;
    Guesses guesses;
    do {
        try {
            Reading reading{definition.name, given, guesses};
            Outputs outputs = definition.rule(reading);
            if (accepted.empty()) {
                accepted = reading.arguments;
            }
            for (size_t at = 0; at < outputs.size(); ++at) {
                auto entry = accepted.emplace(definition.outputs[at], outputs[at]).first;
                KeepCommonSizes(entry->second.shape, outputs[at].shape);
            }
        } catch (const std::invalid_argument& error) {
            refusal = refusal.empty() ? error.what() : refusal;
        }
    } while ((everyReading || accepted.empty()) && guesses.Next());
    if (accepted.empty()) {
        throw std::invalid_argument(refusal);
    }
    return accepted;
}

}  // namespace moefuse
