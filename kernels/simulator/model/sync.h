// Synchronisation between pipes and between cores.
#pragma once

#include "tensors.h"

namespace sim {

constexpr int Event(pipe_t from, pipe_t to) { return from * PIPES + to; }

inline void Barrier(pipe_t pipe)
{
    for (int each = 0; each < PIPES; ++each) {
        if (pipe == PIPE_ALL || pipe == each) {
            core->Await(pipe == PIPE_ALL ? PIPE_S : pipe, core->After(static_cast<pipe_t>(each)));
        }
    }
}

inline std::array<int, 3> FlagKey(const char* name, int event, int id, const Where& where)
{
    auto from = static_cast<pipe_t>(event / PIPES), to = static_cast<pipe_t>(event % PIPES);
    Instruction step(name, from, where);
    step.Require(core->Has(to) && (!core->cube || (from != PIPE_S && to != PIPE_S)),
                 "this kind of core has no such event");
    step.Range("eventID", id, 0, EVENT_IDS - 1);
    return {from, to, id};
}

enum Mode { ALL_OF_A_KIND, BOTH_VECTORS, CUBE_AND_VECTORS };

// Who must set the current core's flag with it, and who then receives it.
inline std::pair<std::vector<Core*>, std::vector<Core*>> Parties(int mode)
{
    std::vector<Core*> senders, receivers;
    auto group = [](const Core& each) { return each.cube ? each.index : each.index / 2; };
    for (Core& each : machine->cores) {
        if (mode == ALL_OF_A_KIND || group(each) == group(*core)) {
            (each.cube == core->cube ? senders : receivers).push_back(&each);
        }
    }
    return {senders, mode == CUBE_AND_VECTORS ? receivers : senders};
}

inline void SendFlag(int mode, pipe_t pipe, int id, const Where& where)
{
    Instruction step("CrossCoreSetFlag", pipe, where);
    step.Range("modeId", mode, ALL_OF_A_KIND,
               machine->type == KERNEL_TYPE_MIX_AIC_1_2 ? CUBE_AND_VECTORS : ALL_OF_A_KIND);
    step.Range("flagId", id, 0, CROSS_CORE_FLAGS - 1);
    step.Require(machine->type >= KERNEL_TYPE_MIX_AIV_1_0, "only a MIX kernel can synchronise its cores");
    core->sent[{mode, id}].push_back({core->After(pipe), where});
    auto [senders, receivers] = Parties(mode);
    if (std::any_of(senders.begin(), senders.end(), [&](Core* each) { return each->sent[{mode, id}].empty(); })) {
        return;
    }
    Signal all = core->sent[{mode, id}].front();
    for (Core* each : senders) {
        all.clock.Join(each->sent[{mode, id}].front().clock);
        each->sent[{mode, id}].pop_front();
    }
    for (Core* each : receivers) {
        each->received[id].push_back(all);
        step.Range("the flag's counter", each->received[id].size(), 0, 15);
    }
}

inline void ReceiveFlag(int id, const Where& where)
{
    Instruction("CrossCoreWaitFlag", PIPE_S, where).Range("flagId", id, 0, CROSS_CORE_FLAGS - 1);
    if (core->received[id].empty()) {
        machine->Block(id, where);
    }
    core->Await(PIPE_S, core->received[id].front().clock);
    core->received[id].pop_front();
}

}  // namespace sim

namespace AscendC {

#define SIM_EVENTS(A, B) A##_##B = sim::Event(PIPE_##A, PIPE_##B), B##_##A = sim::Event(PIPE_##B, PIPE_##A)
enum class HardEvent {
    SIM_EVENTS(S, V), SIM_EVENTS(S, MTE2), SIM_EVENTS(S, MTE3), SIM_EVENTS(V, MTE2), SIM_EVENTS(V, MTE3),
    SIM_EVENTS(MTE2, MTE3), SIM_EVENTS(MTE2, MTE1), SIM_EVENTS(MTE1, M), SIM_EVENTS(M, FIX),
    SIM_EVENTS(MTE2, M), SIM_EVENTS(MTE2, FIX),
};
#undef SIM_EVENTS

using TEventID = int8_t;

template <HardEvent event>
void SetFlag(int32_t id, Where where = {})
{
    auto key = sim::FlagKey("SetFlag", static_cast<int>(event), id, where);
    auto [flag, fresh] = sim::core->flags.insert({key, {sim::core->After(static_cast<pipe_t>(key[0])), where}});
    if (!fresh) {
        sim::Fail(where, "SetFlag: the flag is still set from ", flag->second.where);
    }
}

template <HardEvent event>
void WaitFlag(int32_t id, Where where = {})
{
    auto key = sim::FlagKey("WaitFlag", static_cast<int>(event), id, where);
    auto flag = sim::core->flags.extract(key);
    if (!flag) {
        sim::Fail(where, "deadlock: WaitFlag comes after no SetFlag");
    }
    sim::core->Await(static_cast<pipe_t>(key[1]), flag.mapped().clock);
}

template <pipe_t pipe>
void PipeBarrier()
{
    static_assert(pipe != PIPE_S, "the scalar pipe has no barrier");
    sim::Barrier(pipe);
}

template <uint8_t mode, pipe_t pipe>
void CrossCoreSetFlag(uint16_t id, Where where = {})
{
    static_assert(pipe != PIPE_S && pipe != PIPE_ALL, "a cross-core flag is set by one pipe, not the scalar one");
    sim::SendFlag(mode, pipe, id, where);
}

inline void CrossCoreWaitFlag(uint16_t id, Where where = {}) { sim::ReceiveFlag(id, where); }

// Built from the flags that are reserved for it.
template <bool vectorCoresOnly = true>
void SyncAll(Where where = {})
{
    enum { CUBES = 11, TO_CUBE, TO_VECTORS, VECTORS };
    sim::Barrier(PIPE_ALL);
    if (vectorCoresOnly) {
        sim::SendFlag(sim::ALL_OF_A_KIND, PIPE_MTE3, VECTORS, where);
        sim::ReceiveFlag(VECTORS, where);
    } else if (sim::core->cube) {
        sim::ReceiveFlag(TO_CUBE, where);
        sim::SendFlag(sim::ALL_OF_A_KIND, PIPE_FIX, CUBES, where);
        sim::ReceiveFlag(CUBES, where);
        sim::SendFlag(sim::CUBE_AND_VECTORS, PIPE_FIX, TO_VECTORS, where);
    } else {
        sim::SendFlag(sim::CUBE_AND_VECTORS, PIPE_MTE3, TO_CUBE, where);
        sim::ReceiveFlag(TO_VECTORS, where);
    }
}

enum class CacheLine { ENTIRE_DATA_CACHE };

template <typename T, CacheLine>
void DataCacheCleanAndInvalid(const GlobalTensor<T>&)
{
    sim::core->cache = sim::core->clocks[PIPE_S];
}

}  // namespace AscendC
