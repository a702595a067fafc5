// The operands of a vector instruction: which elements take part, and reading and writing them.
#pragma once

#include "tensors.h"

namespace sim {

constexpr int REPEAT = 256;  // bytes

// `repeats` times `width` elements. Strides are in blocks. The first n elements of a tensor are one repeat of n.
struct Lanes {
    const View& view;
    int64_t width, repeats = 1, blockStride = 1, repeatStride = 0;

    int64_t Count() const { return width * repeats; }

    // Calls `visit(offset, bytes)` for each run of adjacent bytes, in order.
    template <typename Visit>
    void Runs(int64_t size, Visit visit) const
    {
        int64_t bytes = width * size, run = blockStride == 1 ? bytes : BLOCK;
        for (int64_t repeat = 0; repeat < repeats; ++repeat) {
            for (int64_t at = 0; at < bytes; at += run) {
                visit(repeat * repeatStride * BLOCK + at * blockStride, std::min(run, bytes - at));
            }
        }
    }

    int64_t End(int64_t size) const
    {
        int64_t last = width * size - 1;
        return view.offset + ((repeats - 1) * repeatStride + last / BLOCK * blockStride) * BLOCK + last % BLOCK + 1;
    }
};

template <typename T>
struct Values {
    std::vector<T> items;
    std::vector<uint8_t> defined;  // for each byte

    explicit Values(int64_t count) : items(count), defined(count * sizeof(T)) {}
    Bytes All() { return {reinterpret_cast<uint8_t*>(items.data()), defined.data()}; }
    bool Defined(int64_t index) const
    {
        bool all = true;
        for (size_t byte = 0; byte < sizeof(T); ++byte) {
            all &= defined[index * sizeof(T) + byte];
        }
        return all;
    }
    void Set(int64_t index, T value, bool isDefined)
    {
        items[index] = value;
        std::memset(&defined[index * sizeof(T)], isDefined, sizeof(T));
    }
};

template <typename T>
Values<T> Repeated(T scalar, int64_t count)
{
    Values<T> values(count);
    for (int64_t at = 0; at < count; ++at) {
        values.Set(at, scalar, true);
    }
    return values;
}

// Reads all its sources and then writes its result. That equals the chip's way only without partial overlap.
class VectorInstruction : public Instruction {
public:
    VectorInstruction(const char* name, const Where& where) : Instruction(name, PIPE_V, where) {}

    // Of the form that takes a mask.
    void Masked(int64_t mask, int64_t repeats, int64_t size) const
    {
        Range("mask", mask, 1, REPEAT / size);
        Range("repeatTime", repeats, 1, 255);
    }

    template <typename T>
    Values<T> Load(const char* operand, const Lanes& lanes)
    {
        Check(operand, lanes, BLOCK);
        Values<T> values(lanes.Count());
        Bytes next = values.All();
        lanes.Runs(sizeof(T), [&](int64_t offset, int64_t bytes) {
            Transfer(next, Read(lanes.view, offset, bytes), bytes);
            next = next + bytes;
        });
        RequireDefined(std::memchr(values.defined.data(), 1, values.defined.size()), operand);
        sources_.push_back({lanes, sizeof(T)});
        return values;
    }

    template <typename T>
    void Store(const Lanes& lanes, Values<T>& values, int64_t alignment = BLOCK) const
    {
        Check("dst", lanes, alignment);
        int64_t widest = lanes.width * sizeof(T);
        Require(lanes.repeats == 1 || lanes.repeatStride > 0, "its repeats overlap in dst");
        for (const auto& [source, size] : sources_) {
            bool apart = source.End(size) <= lanes.view.offset || lanes.End(sizeof(T)) <= source.view.offset;
            bool same = source.view.offset == lanes.view.offset && size == sizeof(T) && source.width == lanes.width &&
                        source.blockStride == lanes.blockStride && source.repeatStride == lanes.repeatStride;
            Require(apart || same, "dst and a source overlap in part");
            widest = std::max(widest, source.Count() * size / lanes.repeats);
        }
        Bytes next = values.All();
        lanes.Runs(sizeof(T), [&](int64_t offset, int64_t bytes) {
            Transfer(Write(lanes.view, offset, bytes), next, bytes);
            next = next + bytes;
        });
        Cost(widest * lanes.repeats, (widest + REPEAT - 1) / REPEAT * lanes.repeats);
    }

private:
    void Check(const char* operand, const Lanes& lanes, int64_t alignment) const
    {
        Place(operand, lanes.view, UB, alignment);
        Range("count", lanes.width, 1, CAPACITIES[UB]);  // on the 950, a count of 0 may still write
    }

    std::vector<std::pair<Lanes, int64_t>> sources_;
};

}  // namespace sim
