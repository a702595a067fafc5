// Memory that knows which of its bytes were written, and who touched them last.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <map>
#include <memory>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace sim {

// As a default argument, the line that makes the call.
struct Where {
    const char* file;
    int line;

    Where(const char* file = __builtin_FILE(), int line = __builtin_LINE()) : file(file), line(line) {}
};

inline std::ostream& operator<<(std::ostream& out, const Where& where)
{
    return out << where.file << ":" << where.line;
}

template <typename... Parts>
std::string Text(const Parts&... parts)
{
    std::ostringstream out;
    (out << ... << parts);
    return out.str();
}

// One instruction: the `serial`th of a pipe. Pipes are numbered across all cores.
struct Stamp {
    uint32_t pipe = 0, serial = 0;
    Where where;
};

// The last write of each range of bytes, and the last read of it since by each pipe.
class History {
public:
    // Calls `conflict(stamp, wrote)` for each earlier access that this one has to come after.
    template <typename Conflict>
    void Record(int64_t begin, int64_t end, const Stamp& stamp, bool writes, Conflict conflict)
    {
        auto first = Cut(begin), last = Cut(end);
        for (auto range = first; range != last; ++range) {
            Accesses& earlier = range->second;
            if (earlier.write.serial != 0) {
                conflict(earlier.write, true);
            }
            if (writes) {
                for (const Stamp& read : earlier.reads) {
                    conflict(read, false);
                }
                continue;
            }
            auto own = earlier.reads.begin();
            while (own != earlier.reads.end() && own->pipe != stamp.pipe) {
                ++own;
            }
            (own == earlier.reads.end() ? earlier.reads.emplace_back() : *own) = stamp;
        }
        if (writes) {
            first->second.write = stamp;
            first->second.reads.clear();
            ranges_.erase(std::next(first), last);
        }
    }

private:
    struct Accesses {
        Stamp write;
        std::vector<Stamp> reads;
    };
    using Ranges = std::map<int64_t, Accesses>;  // by first byte; each reaches to the next

    Ranges::iterator Cut(int64_t at)
    {
        auto next = ranges_.upper_bound(at), holder = std::prev(next);
        return holder->first == at ? holder : ranges_.emplace_hint(next, at, holder->second);
    }

    Ranges ranges_{{0, {}}};
};

using Allocation = std::unique_ptr<uint8_t, decltype(&std::free)>;

// Takes no memory until it is touched.
inline Allocation Zeros(int64_t bytes)
{
    Allocation memory(static_cast<uint8_t*>(std::calloc(bytes + 1, 1)), std::free);
    if (!memory) {
        throw std::bad_alloc();
    }
    return memory;
}

// An on-chip buffer, or one tensor in global memory.
struct Storage {
    std::string name;
    int64_t size = 0;
    uint8_t* data = nullptr;
    Allocation owned{nullptr, std::free};
    // 1 for a byte that was written from written bytes. An input has none of these, and must not be written.
    Allocation defined{nullptr, std::free};
    uint8_t* reads = nullptr;  // if set, counts how often each byte is read, up to 255
    History history;
};

}  // namespace sim
