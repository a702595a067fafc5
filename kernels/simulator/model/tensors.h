// GlobalTensor and LocalTensor.
#pragma once

#include "instruction.h"

namespace AscendC {

using sim::Where;

enum class TPosition { GM, A1, A2, B1, B2, CO1, VECIN, VECOUT, VECCALC };

}  // namespace AscendC

namespace sim {

constexpr Buffer BufferAt(AscendC::TPosition position)
{
    constexpr Buffer BUFFERS_AT[] = {GM, L1, L0A, L1, L0B, L0C, UB, UB, UB};
    return BUFFERS_AT[static_cast<int>(position)];
}

inline View LocalView(Buffer buffer, int64_t offset, int64_t size, const Where& where)
{
    if (core->cube == (buffer == UB)) {
        Fail(where, "this kind of core has no ", BUFFER_NAMES[buffer]);
    }
    if (offset + size > CAPACITIES[buffer]) {
        Fail(where, BUFFER_NAMES[buffer], " overflows: ", offset + size, " bytes are taken of ", CAPACITIES[buffer]);
    }
    Storage& storage = core->buffers[buffer];
    if (!storage.data) {
        storage.name = BUFFER_NAMES[buffer];
        storage.size = CAPACITIES[buffer];
        storage.owned = Zeros(storage.size);
        storage.defined = Zeros(storage.size);
        storage.data = storage.owned.get();
    }
    return {buffer, &storage, offset, offset, offset + size};
}

template <typename T>
T ReadScalar(const View& view, int64_t index, const Where& where)
{
    Instruction step("GetValue", PIPE_S, where);
    step.Place("the tensor", view, view.buffer == GM ? GM : UB, sizeof(T));
    Bytes bytes = step.Read(view, index * sizeof(T), sizeof(T));
    step.RequireDefined(bytes.Defined(0, sizeof(T)), "the value");
    step.Cost(sizeof(T));
    T value;
    std::memcpy(&value, bytes.data, sizeof(T));
    return value;
}

}  // namespace sim

namespace AscendC {

template <typename T>
class GlobalTensor {
public:
    sim::View view;

    void SetGlobalBuffer(T* address, uint64_t = 0)
    {
        auto [storage, offset] = sim::machine->Find(address);
        view = {sim::GM, storage, offset, 0, storage ? storage->size : 0};
    }
    GlobalTensor operator[](uint64_t offset) const
    {
        GlobalTensor later = *this;
        later.view.offset += offset * sizeof(T);
        return later;
    }
    T GetValue(uint64_t index, Where where = {}) const { return sim::ReadScalar<T>(view, index, where); }
};

template <typename T>
class LocalTensor {
public:
    sim::View view;

    LocalTensor() = default;
    explicit LocalTensor(const sim::View& view) : view(view) {}
    LocalTensor(TPosition position, uint32_t address, uint32_t count, Where where = {})
        : view(sim::LocalView(sim::BufferAt(position), address, count * sizeof(T), where))
    {
    }

    LocalTensor operator[](uint32_t offset) const
    {
        LocalTensor later = *this;
        later.view.offset += offset * sizeof(T);
        return later;
    }
    template <typename U>
    LocalTensor<U> ReinterpretCast() const
    {
        return LocalTensor<U>(view);
    }
    T GetValue(uint32_t index, Where where = {}) const { return sim::ReadScalar<T>(view, index, where); }
    void SetValue(uint32_t index, T value, Where where = {}) const
    {
        sim::Instruction step("SetValue", PIPE_S, where);
        step.Place("the tensor", view, sim::UB, sizeof(T));
        sim::Transfer(step.Write(view, index * sizeof(T), sizeof(T)), {reinterpret_cast<uint8_t*>(&value), nullptr},
                      sizeof(T));
        step.Cost(sizeof(T));
    }
};

}  // namespace AscendC
