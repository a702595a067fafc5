// One instruction: the checks of its parameters and of each of its accesses, and its cost.
#pragma once

#include "machine.h"
#include "types.h"

namespace sim {

// Where a tensor starts, and the allocation that it must stay inside.
struct View {
    Buffer buffer = GM;
    Storage* storage = nullptr;
    int64_t offset = 0, begin = 0, end = 0;
    Slot* slot = nullptr;
    uint32_t lease = 0;
};

struct Bytes {
    uint8_t* data;
    uint8_t* defined;  // null where all is

    bool Defined(int64_t at, int64_t count) const { return !defined || !std::memchr(defined + at, 0, count); }
    Bytes operator+(int64_t offset) const { return {data + offset, defined ? defined + offset : nullptr}; }
};

inline void Transfer(Bytes to, Bytes from, int64_t count)
{
    std::memmove(to.data, from.data, count);
    from.defined ? std::memmove(to.defined, from.defined, count) : std::memset(to.defined, 1, count);
}

class Instruction {
public:
    Instruction(const char* name, pipe_t pipe, const Where& where)
        : name_(name), pipe_(pipe), stamp_{core->Id(pipe), ++core->issued[pipe], where}
    {
        Require(core->Has(pipe), "this kind of core has no ", PIPE_NAMES[pipe], " pipe");
    }

    template <typename... Parts>
    void Require(bool holds, const Parts&... parts) const
    {
        if (!holds) {
            Fail(stamp_.where, name_, ": ", parts...);
        }
    }

    void Range(const char* parameter, int64_t value, int64_t low, int64_t high) const
    {
        Require(value >= low && value <= high, parameter, " is ", value, ", outside ", low, " to ", high);
    }

    void Supports(Type type, Types on910b, Types moreOn950 = 0) const
    {
        Require((on910b | (IS_950 ? moreOn950 : 0)) >> type & 1, "this chip does not support ", FORMATS[type].name);
    }

    void Place(const char* operand, const View& view, Buffer buffer, int64_t alignment) const
    {
        Require(view.storage, operand, " points to no tensor");
        Require(view.buffer == buffer, operand, " is in ", BUFFER_NAMES[view.buffer], ", not in ",
                BUFFER_NAMES[buffer]);
        Require(view.offset % alignment == 0, operand, " starts at byte ", view.offset, ", which is not ", alignment,
                "-byte aligned");
        if (view.slot) {
            Require(view.slot->lease == view.lease && view.slot->state != Slot::FREE, operand, " was freed");
            Require(view.slot->state == Slot::HELD, operand, " is in its queue: DeQue it first");
        }
    }

    Bytes Read(const View& view, int64_t offset, int64_t count) const { return Access(view, offset, count, false); }
    Bytes Write(const View& view, int64_t offset, int64_t count) const { return Access(view, offset, count, true); }

    // Kernels compute on padding, so unwritten bytes may travel on the chip. They may not leave it or steer it.
    void RequireDefined(bool defined, const char* operand) const
    {
        Require(defined, operand, " is unwritten memory, or was computed from some");
    }

    void Cost(int64_t bytes, int64_t cycles = -1) const
    {
        cycles = cycles < 0 ? (bytes + RATES[pipe_] - 1) / RATES[pipe_] : cycles;
        core->counts.bytes[pipe_] += bytes;
        core->counts.cycles[pipe_] += cycles;
        core->clocks[pipe_].time += cycles;
    }

private:
    Bytes Access(const View& view, int64_t offset, int64_t count, bool writes) const
    {
        Storage& storage = *view.storage;
        int64_t begin = view.offset + offset;
        Require(begin >= view.begin && begin + count <= view.end, "out of bounds: it ", writes ? "writes" : "reads",
                " bytes ", begin - view.begin, " to ", begin + count - view.begin, " of a tensor of ",
                view.end - view.begin, " bytes in ", storage.name);
        Require(!writes || storage.defined, "it writes to the input ", storage.name);
        if (storage.reads) {
            std::for_each_n(storage.reads + begin, count, [](uint8_t& reads) { reads += reads < UINT8_MAX; });
        }
        if (!storage.defined) {
            return {storage.data + begin, nullptr};
        }
        storage.history.Record(begin, begin + count, stamp_, writes, [&](const Stamp& earlier, bool wrote) {
            RequireOrdered(earlier, wrote, writes, view);
        });
        return {storage.data + begin, storage.defined.get() + begin};
    }

    void RequireOrdered(const Stamp& earlier, bool wrote, bool writes, const View& view) const
    {
        // The scalar unit works in order, and the compiler puts barriers between vector instructions.
        if (earlier.pipe == stamp_.pipe && (pipe_ <= PIPE_V || earlier.serial == stamp_.serial)) {
            return;
        }
        if (core->clocks[pipe_].done[earlier.pipe] < earlier.serial) {
            Require(false, "missing synchronisation: ", PIPE_NAMES[pipe_], writes ? " writes" : " reads", " what ",
                    PIPE_NAMES[earlier.pipe % PIPES], " of ", machine->cores[earlier.pipe / PIPES].Name(),
                    wrote ? " writes" : " reads", " in ", view.storage->name, " at ", earlier.where);
        }
        if (pipe_ == PIPE_S && view.buffer == GM && wrote) {
            Require(core->cache.done[earlier.pipe] >= earlier.serial, "the data cache may be older than the write at ",
                    earlier.where, ": call DataCacheCleanAndInvalid");
        }
    }

    const char* name_;
    pipe_t pipe_;
    Stamp stamp_;
};

}  // namespace sim
