// The types of a stand-in CANN runtime, whose device memory is the host's.
#pragma once

#include <cstdint>
#include <vector>

enum aclDataType : int {};

struct aclTensor {
    aclDataType type;
    std::vector<int64_t> sizes;
    bool contiguous;
    int64_t offset;
    void* data;
};
