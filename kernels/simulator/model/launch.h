// What a caller hands to a simulated chip, and gets back.
#pragma once

#include <cstdint>

namespace sim {

struct Counts;

// An input, an output or an attribute. Inputs come first and then outputs, each in the order of the kernel's entry.
struct Parameter {
    enum Role : int64_t { INPUT, OUTPUT, ATTRIBUTE } role;
    const char* name;
    int64_t type, rank;
    const int64_t* shape;
    int64_t bytes;
    void* data;
    uint8_t* reads;
    int64_t number;
    double real;
    const char* text;
};

struct Launch {
    const char* name;
    const Parameter* parameters;
    int64_t parameterCount, cubeCores;
    void* workspace;
    Counts* counts;  // room for every core of the chip, or null
    int64_t workspaceSize, blocks;  // from tiling, like the data
    alignas(8) uint8_t tilingData[512];
    int64_t cores;
    char message[1024];
};

enum Status { DONE, REFUSED, FAULT };

}  // namespace sim
