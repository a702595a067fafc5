// The C interface of a simulated chip: tiling and a launch, by operator name. The file that includes it lists the
// kernels.
#pragma once

#include "kernel_operator.h"
#include "op_host/tiling.h"

namespace sim {

struct Kernel {
    KernelMetaType type;
    moefuse::Plan (*tile)(const moefuse::Arguments&, const moefuse::Chip&);
    void (*enter)(GM_ADDR const* addresses);
};

const Kernel& KernelNamed(const std::string& name);

// An input, an output or an attribute. Inputs come first and then outputs, each in the order of the kernel's entry.
struct Parameter {
    enum Role : int64_t { INPUT, OUTPUT, ATTRIBUTE } role;
    const char* name;
    int64_t type, rank;
    const int64_t* shape;
    int64_t bytes;
    void* data;
    uint8_t* reads;
    double number;
    const char* text;
};

struct Launch {
    const char* name;
    const Parameter* parameters;
    int64_t parameterCount, cubeCores;
    void* workspace;
    Counts* counts;  // room for every core of the chip, or null
    // Results.
    int64_t workspaceSize, cores;
    char message[1024];
};

enum Status { DONE, REFUSED, FAULT };

inline moefuse::Plan Tile(Launch& launch)
{
    moefuse::Arguments arguments;
    std::for_each_n(launch.parameters, launch.parameterCount, [&](const Parameter& each) {
        arguments[each.name] = {static_cast<int32_t>(each.type), {each.shape, each.shape + each.rank}, each.number,
                                each.text ? each.text : ""};
    });
    moefuse::Chip chip{launch.cubeCores, 2 * launch.cubeCores, CAPACITIES[UB], CAPACITIES[L1],
                       CAPACITIES[L0A], CAPACITIES[L0B], CAPACITIES[L0C]};
    moefuse::Plan plan = KernelNamed(launch.name).tile(arguments, chip);
    launch.workspaceSize = plan.workspace;
    return plan;
}

inline void Run(Launch& launch)
{
    const Kernel& kernel = KernelNamed(launch.name);
    moefuse::Plan plan = Tile(launch);
    Machine chip(kernel.type, plan.blocks);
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
    addresses.push_back(chip.Map("the workspace", launch.workspace, plan.workspace, true));
    addresses.push_back(reinterpret_cast<GM_ADDR>(&plan.data));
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
