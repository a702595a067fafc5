// The cores of a chip. Each runs the kernel as a coroutine, and carries out every instruction as it is issued.
// Vector clocks tell whether the kernel's synchronisation would force the same order on hardware, where pipes and
// cores run freely. The clocks also carry an estimate of the time.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <deque>
#include <functional>

#include "memory.h"

enum pipe_t { PIPE_S, PIPE_V, PIPE_M, PIPE_MTE1, PIPE_MTE2, PIPE_MTE3, PIPE_FIX, PIPE_ALL };

enum KernelMetaType {
    KERNEL_TYPE_AIV_ONLY,
    KERNEL_TYPE_AIC_ONLY,
    KERNEL_TYPE_MIX_AIV_1_0,
    KERNEL_TYPE_MIX_AIC_1_2,
};

namespace sim {

constexpr bool IS_950 = __NPU_ARCH__ == 3510;
constexpr int PIPES = PIPE_ALL, BLOCK = 32, FRACTAL = 512, CROSS_CORE_FLAGS = 16, EVENT_IDS = 8;
constexpr const char* PIPE_NAMES[] = {"S", "V", "M", "MTE1", "MTE2", "MTE3", "FIX"};
// Bytes a cycle, for the estimate. Those of global memory (MTE2, MTE3, FIX) and of MTE1 are assumed round figures.
constexpr int64_t RATES[] = {8, 256, 1, 128, 64, 64, 64};

enum Buffer { UB, L1, L0A, L0B, L0C, BUFFERS, GM = BUFFERS };
constexpr const char* BUFFER_NAMES[] = {"UB", "L1", "L0A", "L0B", "L0C", "global memory"};
// Both chips' vector instructions keep 8 KB of the unified buffer for themselves.
constexpr int64_t CAPACITIES[] = {(IS_950 ? 248 : 184) << 10, 512 << 10, 64 << 10, 64 << 10,
                                  (IS_950 ? 256 : 128) << 10};

struct Fault : std::runtime_error {
    using std::runtime_error::runtime_error;
};

struct Clock {
    std::vector<uint32_t> done;  // for each pipe of the chip, how many of its instructions are known to have ended
    int64_t time = 0;

    void Join(const Clock& other)
    {
        for (size_t pipe = 0; pipe < other.done.size(); ++pipe) {
            done[pipe] = std::max(done[pipe], other.done[pipe]);
        }
        time = std::max(time, other.time);
    }
};

struct Signal {
    Clock clock;
    Where where;
};

// One buffer of a queue.
struct Slot {
    enum State { FREE, HELD, QUEUED } state = FREE;
    uint32_t lease = 0;  // counts allocations, so that a tensor of an earlier one is told apart
    Signal signal;
};

struct Counts {
    int64_t bytes[PIPES], cycles[PIPES];  // for the M pipe, multiply-adds in place of bytes
    int64_t elapsed, cube;
};

struct Core {
    bool cube = false;
    int index = 0;   // among the cores of its kind
    int number = 0;  // among all
    std::array<Storage, BUFFERS> buffers;
    std::array<int64_t, BUFFERS> allocated{};
    std::deque<Slot> slots;
    std::array<std::array<int, PIPES>, PIPES> queueEvents{};
    std::array<Clock, PIPES> clocks;
    std::array<uint32_t, PIPES> issued{};
    Clock cache;  // what had ended when the scalar unit's cache was last emptied
    std::map<std::array<int, 3>, Signal> flags;                    // by source pipe, target pipe and id
    std::map<std::array<int, 2>, std::deque<Signal>> sent;         // by mode and id, until the other senders have sent
    std::array<std::deque<Signal>, CROSS_CORE_FLAGS> received;
    bool keepsNonFinite = false;
    Counts counts{};

    ucontext_t context;
    Allocation stack{nullptr, std::free};
    bool finished = false;
    int awaited = -1;  // the cross-core flag that it is blocked on
    Where blockedAt;

    std::string Name() const { return Text(cube ? "Cube core " : "vector core ", index); }
    uint32_t Id(pipe_t pipe) const { return number * PIPES + pipe; }
    bool Has(pipe_t pipe) const
    {
        return cube ? pipe != PIPE_V : pipe != PIPE_M && pipe != PIPE_MTE1 && pipe != PIPE_FIX;
    }

    // What will have ended once all that the pipe was given has.
    Clock After(pipe_t pipe) const
    {
        Clock clock = clocks[pipe];
        clock.done[Id(pipe)] = issued[pipe];
        return clock;
    }

    // The scalar unit issues every instruction, so all pipes wait when it does.
    void Await(pipe_t waiting, const Clock& clock)
    {
        for (int pipe = 0; pipe < PIPES; ++pipe) {
            if (waiting == PIPE_S || pipe == waiting) {
                clocks[pipe].Join(clock);
            }
        }
    }
};

class Machine;
inline thread_local Machine* machine = nullptr;
inline thread_local Core* core = nullptr;

template <typename... Parts>
[[noreturn]] void Fail(const Where& where, const Parts&... parts)
{
    throw Fault(Text(where, ": ", parts..., " (on ", core->Name(), ")"));
}

class Machine {
public:
    const KernelMetaType type;
    const int blocks;
    std::deque<Core> cores;  // Cube cores first

    Machine(KernelMetaType type, int blocks) : type(type), blocks(blocks)
    {
        int cubes = type == KERNEL_TYPE_MIX_AIC_1_2 || type == KERNEL_TYPE_AIC_ONLY ? blocks : 0;
        cores.resize(type == KERNEL_TYPE_MIX_AIC_1_2 ? 3 * blocks : blocks);
        for (int number = 0; number < static_cast<int>(cores.size()); ++number) {
            Core& each = cores[number];
            each.cube = number < cubes;
            each.index = each.cube ? number : number - cubes;
            each.number = number;
            each.cache.done.resize(cores.size() * PIPES);
            each.clocks.fill(each.cache);
        }
    }

    // Gives the address that the kernel knows the tensor by. Such addresses lie far apart, and cannot be dereferenced.
    uint8_t* Map(std::string name, void* data, int64_t size, bool writable, uint8_t* reads = nullptr)
    {
        Storage& storage = tensors_.emplace_back();
        storage.name = std::move(name);
        storage.data = static_cast<uint8_t*>(data);
        storage.size = size;
        storage.reads = reads;
        if (writable) {
            storage.defined = Zeros(size);
        }
        return reinterpret_cast<uint8_t*>((tensors_.size() << REGION_BITS) + MIDDLE);
    }

    // The tensor that an address was made from, and the offset in it.
    std::pair<Storage*, int64_t> Find(const void* address)
    {
        uint64_t bits = reinterpret_cast<uint64_t>(address), index = (bits >> REGION_BITS) - 1;
        return {index < tensors_.size() ? &tensors_[index] : nullptr, bits % (2 * MIDDLE) - MIDDLE};
    }

    void RequireWritten(const uint8_t* address)
    {
        const Storage& tensor = *Find(address).first;
        if (const void* gap = std::memchr(tensor.defined.get(), 0, tensor.size)) {
            throw Fault(Text("the kernel left byte ", static_cast<const uint8_t*>(gap) - tensor.defined.get(), " of ",
                             tensor.name, " unwritten"));
        }
    }

    void Run(std::function<void()> kernel)
    {
        constexpr int64_t STACK = 256 << 10;
        kernel_ = std::move(kernel);
        machine = this;
        for (Core& each : cores) {
            each.stack = Zeros(STACK);
            getcontext(&each.context);
            each.context.uc_stack = {each.stack.get(), 0, STACK};
            each.context.uc_link = &scheduler_;
            makecontext(&each.context, Start, 0);
        }
        for (bool moved = true; moved;) {
            moved = false;
            for (Core& each : cores) {
                if (!each.finished && (each.awaited < 0 || !each.received[each.awaited].empty())) {
                    core = &each;
                    swapcontext(&scheduler_, &each.context);
                    moved = true;
                }
                if (error_) {
                    std::rethrow_exception(error_);
                }
            }
        }
        Conclude();
    }

    // Lets the other cores run until this one has received the flag.
    void Block(int flag, const Where& where)
    {
        core->awaited = flag;
        core->blockedAt = where;
        swapcontext(&core->context, &scheduler_);
        core->awaited = -1;
    }

private:
    static constexpr int REGION_BITS = 44;
    static constexpr int64_t MIDDLE = int64_t{1} << (REGION_BITS - 1);

    static void Start()
    {
        try {
            machine->kernel_();
        } catch (...) {
            machine->error_ = std::current_exception();
        }
        core->finished = true;
    }

    void Conclude()
    {
        for (Core& each : cores) {
            core = &each;
            if (!each.finished) {
                Fail(each.blockedAt, "deadlock: no core that is still running sets cross-core flag ", each.awaited);
            }
        }
        for (Core& each : cores) {
            core = &each;
            RequireClean(each);
            each.counts.cube = each.cube;
            for (const Clock& clock : each.clocks) {
                each.counts.elapsed = std::max(each.counts.elapsed, clock.time);
            }
        }
    }

    // What is left set would be taken by the next kernel.
    static void RequireClean(const Core& each)
    {
        for (const auto& [key, signal] : each.flags) {
            Fail(signal.where, "this flag is never waited for");
        }
        auto requireNone = [](const std::deque<Signal>& signals) {
            if (!signals.empty()) {
                Fail(signals.front().where, "this cross-core flag is never waited for");
            }
        };
        std::for_each(each.received.begin(), each.received.end(), requireNone);
        for (const auto& [key, signals] : each.sent) {
            requireNone(signals);
        }
        for (const Slot& slot : each.slots) {
            if (slot.state != Slot::FREE) {
                Fail(slot.signal.where, "this queue's tensor is never freed");
            }
        }
    }

    std::deque<Storage> tensors_;
    std::function<void()> kernel_;
    std::exception_ptr error_;
    ucontext_t scheduler_;
};

}  // namespace sim
