// What the host's tiling tells a kernel, and the sizes that both must agree on.
#pragma once

#include <cstdint>

#include "definitions.h"

namespace moefuse {

// A Cube tile. Its float32 sums fill the 910B's L0C.
constexpr int32_t TILE_ROWS = 128, TILE_COLUMNS = 256;
constexpr int32_t TILE_BYTES = TILE_ROWS * TILE_COLUMNS * 4;
constexpr int32_t COLUMN_UNIT = 32;  // cores share out columns in these: one int8 fractal
// Bytes along K of one load into L1 and into L0. Two of each fit, so that loads run ahead of the Cube.
constexpr int32_t L1_DEPTH = 512, L0_DEPTH = 128;
constexpr int32_t RING_SLOTS = 2;  // tiles on their way from a Cube core to its two vector cores

constexpr int32_t PATCH = 4096;  // 32-bit values in each of a vector core's buffers
constexpr int32_t QUEUE_BUFFERS = 2, WORK_BUFFERS = 4;
constexpr int32_t LINE = 256, LINES = 12;  // short buffers, for a value per row or per column
constexpr int32_t VECTOR_BYTES = ((2 * QUEUE_BUFFERS + WORK_BUFFERS) * PATCH + LINES * LINE) * 4;

// Offsets into the workspace, in bytes.
struct Workspace {
    int64_t ring, gathered, staged, factors;
    int64_t expertEnds, expertOrder, slotTokens, tokenEnds, tokenOrder;
};

struct TilingData {
    int64_t rows, depth, columns, groups;
    int64_t topK;
    int64_t slabRows;  // rows that reuse a weight tile before the next one is read
    Workspace workspace;
    int64_t sizes[MAX_RANK], offsetStrides[MAX_RANK];  // pack_quant_scale's broadcast, last dimension first
    int32_t cubeCores, vectorCores, sumBuffers;
    int32_t xType, yType, biasType, scaleType, rowScaleType, groupType, indexType;
    int32_t counts, transposed, fractal, down, expertIds;
    int32_t activation, quantMode, roundScale, origin;
    float limit;  // 0 for no clamp
    float top;
};

}  // namespace moefuse
