// The C interface of a simulated chip: tiling and a launch, by operator name. The file that includes it lists the
// kernels.
#pragma once

#include "kernel_operator.h"
#include "launch.h"
#include "op_host/tiling.h"

namespace sim {

struct Kernel {
    KernelMetaType type;
    moefuse::Plan (*tile)(const moefuse::Arguments&, const moefuse::Chip&);
    void (*enter)(GM_ADDR const* addresses);
};

const Kernel& KernelNamed(const std::string& name);

inline void Tile(Launch& launch)
{
    moefuse::Arguments arguments;
    std::for_each_n(launch.parameters, launch.parameterCount, [&](const Parameter& each) {
        arguments[each.name] = {static_cast<int32_t>(each.type), {each.shape, each.shape + each.rank}, each.number,
                                each.real, each.text ? each.text : ""};
    });
    moefuse::Chip chip{launch.cubeCores, 2 * launch.cubeCores, CAPACITIES[UB], CAPACITIES[L1],
                       CAPACITIES[L0A], CAPACITIES[L0B], CAPACITIES[L0C]};
    moefuse::Plan plan = KernelNamed(launch.name).tile(arguments, chip);
    launch.workspaceSize = plan.workspace;
    launch.blocks = plan.blocks;
    static_assert(sizeof plan.data <= sizeof launch.tilingData);
    std::memcpy(launch.tilingData, &plan.data, sizeof plan.data);
}

inline void Run(Launch& launch)
{
    const Kernel& kernel = KernelNamed(launch.name);
    Machine chip(kernel.type, launch.blocks);
    std::vector<GM_ADDR> addresses, outputs;
    std::for_each_n(launch.parameters, launch.parameterCount, [&](const Parameter& each) {
        if (each.role != Parameter::ATTRIBUTE) {
            bool absent = each.type == moefuse::ABSENT;
            addresses.push_back(absent ? nullptr : chip.Map(each.name, each.data, each.bytes, each.role, each.reads));
        }
        if (each.role == Parameter::OUTPUT) {
            outputs.push_back(addresses.back());
        }
    });
    addresses.push_back(chip.Map("the workspace", launch.workspace, launch.workspaceSize, true));
    addresses.push_back(launch.tilingData);
    chip.Run([&] { kernel.enter(addresses.data()); });
    for (GM_ADDR output : outputs) {
        chip.RequireWritten(output);
    }
    launch.cores = chip.cores.size();
    for (int64_t number = 0; launch.counts && number < launch.cores; ++number) {
        launch.counts[number] = chip.cores[number].counts;
    }
}

template <typename Work>
Status Reporting(Launch& launch, Work work)
{
    try {
        work(launch);
        return DONE;
    } catch (const std::exception& error) {
        std::snprintf(launch.message, sizeof launch.message, "%s", error.what());
        return dynamic_cast<const std::length_error*>(&error) ? REFUSED : FAULT;
    }
}

}  // namespace sim

extern "C" __attribute__((visibility("default"))) int moefuse_tile(sim::Launch* launch)
{
    return sim::Reporting(*launch, sim::Tile);
}

extern "C" __attribute__((visibility("default"))) int moefuse_run(sim::Launch* launch)
{
    return sim::Reporting(*launch, sim::Run);
}
