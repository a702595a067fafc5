// Tiling, as plain functions of a checked call and a chip. GE and the simulator both call them.
#pragma once

#include <algorithm>
#include <stdexcept>

#include "../op_kernel/tiling_data.h"
#include "arguments.h"

namespace moefuse {

struct Plan {
    TilingData data{};
    int64_t blocks = 1, workspace = 0;

    // Gives the offset. Global memory is fastest on these boundaries.
    int64_t Reserve(int64_t bytes)
    {
        constexpr int64_t ALIGNMENT = 512;
        int64_t offset = workspace;
        workspace += (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
        return offset;
    }
};

namespace tiling {

// A row's stride in bytes must fit 32 bits, and so must a row's number.
constexpr int64_t MOST_COLUMNS = (int64_t{1} << 28) - 1, MOST_ROWS = INT32_MAX;

inline int64_t Parts(int64_t count, int64_t size) { return (count + size - 1) / size; }

inline void Require(const char* what, int64_t needed, int64_t most)
{
    if (needed > most) {
        throw std::length_error(std::string(what) + ": " + std::to_string(needed) +
                                "; the Ascend kernels allow at most " + std::to_string(most) + " on this chip");
    }
}

inline Plan Sized(int64_t rows, int64_t depth, int64_t columns, int64_t groups, const Chip& chip)
{
    Require("rows", rows, MOST_ROWS);
    Require("columns", std::max(depth, columns), MOST_COLUMNS);
    Require("bytes of the unified buffer", VECTOR_BYTES, chip.ub);
    Plan plan;
    plan.data.rows = rows;
    plan.data.depth = depth;
    plan.data.columns = columns;
    plan.data.groups = groups;
    plan.data.biasType = plan.data.scaleType = plan.data.rowScaleType = ABSENT;
    return plan;
}

// Starts no more cores than there are items, as each takes time to start.
inline Plan OnVectorCores(Plan plan, int64_t items, const Chip& chip)
{
    plan.blocks = plan.data.vectorCores = std::clamp<int64_t>(items, 1, chip.vectorCores);
    return plan;
}

// `units` is about how many pieces of TILE_ROWS by COLUMN_UNIT the result has.
inline Plan OnCubeCores(Plan plan, int64_t units, const Chip& chip)
{
    constexpr int64_t UNITS_PER_CORE = 32;  // so that one unit more or less is a small part of a core's work
    constexpr int64_t TALLEST_SLAB = 8;     // in tiles; a slab's rows are read again for each tile of columns
    Require("bytes of L1", 2 * (TILE_ROWS + TILE_COLUMNS) * L1_DEPTH, chip.l1);
    Require("bytes of L0A", 2 * TILE_ROWS * L0_DEPTH, chip.l0a);
    Require("bytes of L0B", 2 * TILE_COLUMNS * L0_DEPTH, chip.l0b);
    Require("bytes of L0C", TILE_BYTES, chip.l0c);
    TilingData& data = plan.data;
    plan.blocks = data.cubeCores = std::clamp<int64_t>(units, 1, std::min(chip.cubeCores, chip.vectorCores / 2));
    data.vectorCores = 2 * data.cubeCores;
    data.sumBuffers = std::min<int64_t>(2, chip.l0c / TILE_BYTES);
    data.slabRows = TILE_ROWS * std::clamp<int64_t>(units / (data.cubeCores * UNITS_PER_CORE), 1, TALLEST_SLAB);
    data.workspace.ring = plan.Reserve(int64_t{data.cubeCores} * RING_SLOTS * TILE_BYTES);
    return plan;
}

inline Plan Grouped(const Arguments& args, const char* groupList, int64_t rows, int64_t columns, const Chip& chip,
                    int64_t panels = 1)
{
    const Argument &x = args.at("x"), &list = args.at(groupList);
    int64_t groups = list.Count(), blocks = std::max(Parts(rows, TILE_ROWS), std::min(rows, groups));
    Plan plan = OnCubeCores(Sized(rows, x.shape.at(1), columns, groups, chip),
                            blocks * Parts(columns, panels * COLUMN_UNIT), chip);
    plan.data.xType = x.type;
    plan.data.yType = args.at("y").type;
    plan.data.groupType = list.type;
    return plan;
}

inline float Limit(const Arguments& args) { return std::max(args.at("clamp_limit").real, 0.0); }

inline Plan GroupedMatmul(const Arguments& args, const Chip& chip)
{
    const auto& y = args.at("y").shape;
    Plan plan = Grouped(args, "group_list", y.at(0), y.at(1), chip);
    plan.data.biasType = args.at("bias").type;
    plan.data.transposed = args.at("transpose_weight").number;
    plan.data.counts = args.at("group_list_type").number;
    return plan;
}

inline Plan GroupedMatmulSplitK(const Arguments& args, const Chip& chip)
{
    const Argument& y = args.at("y");
    int64_t groups = y.shape.at(0), depth = y.shape.at(1), columns = y.shape.at(2);
    int64_t units = groups * Parts(depth, TILE_ROWS) * Parts(columns, COLUMN_UNIT);
    Plan plan = OnCubeCores(Sized(args.at("x").shape.at(0), depth, columns, groups, chip), units, chip);
    plan.data.slabRows = TILE_ROWS;  // a unit's cost follows its group's size, so they are kept small
    plan.data.xType = plan.data.yType = y.type;
    plan.data.groupType = args.at("group_list").type;
    plan.data.counts = args.at("group_list_type").number;
    return plan;
}

inline Plan QuantGmm(const Arguments& args, const Chip& chip)
{
    const auto& y = args.at("y").shape;
    Plan plan = Grouped(args, "group_list", y.at(0), y.at(1), chip);
    plan.data.biasType = args.at("bias").type;
    plan.data.scaleType = args.at("scale").type;
    plan.data.rowScaleType = args.at("per_token_scale").type;
    plan.data.activation = args.at("act_type").number;
    return plan;
}

inline Plan QuantGmmV2(const Arguments& args, const Chip& chip)
{
    Plan plan = QuantGmm(args, chip);
    plan.data.counts = true;
    return plan;
}

inline Plan GroupedMatmulSwigluQuant(const Arguments& args, const Chip& chip)
{
    const Argument& y = args.at("y");
    Plan plan = Grouped(args, "group_list", y.shape.at(0), 2 * y.shape.at(1), chip, 2);
    plan.data.counts = args.at("group_list_type").number;
    plan.data.limit = Limit(args);
    plan.data.workspace.staged = plan.Reserve(y.Count() * 4);
    return plan;
}

inline Plan GroupedMatmulWithRouting(const Arguments& args, const Chip& chip)
{
    int64_t slots = args.at("indices").Count(), columns = args.at("y").shape.at(1);
    Plan plan = Grouped(args, "ecounts", slots, columns, chip);
    TilingData& data = plan.data;
    Workspace& at = data.workspace;
    data.indexType = args.at("indices").type;
    data.scaleType = args.at("scale").type;
    data.rowScaleType = args.at("scale2").type;
    data.topK = args.at("top_k").number;
    data.transposed = args.at("transpose_b").number;
    data.fractal = args.at("weight_format").text == "nz";
    data.down = args.at("mode").text == "down";
    data.expertIds = args.at("routing").text == "expert_ids";
    if (data.expertIds) {
        at.expertEnds = plan.Reserve(data.groups * 4);
        at.expertOrder = plan.Reserve(slots * 4);
        at.slotTokens = plan.Reserve(slots * 4);
    }
    if (data.expertIds || !data.down) {
        at.gathered = plan.Reserve(slots * data.depth * (data.xType == INT8 ? 1 : data.xType == FLOAT32 ? 4 : 2));
        at.factors = plan.Reserve(slots * 4);
    }
    if (data.down) {
        at.staged = plan.Reserve(slots * columns * 4);
        at.tokenEnds = plan.Reserve(slots / data.topK * 4);
        at.tokenOrder = plan.Reserve(slots * 4);
    }
    return plan;
}

inline Plan Route(const Arguments& args, const Chip& chip)
{
    const Argument& ids = args.at("topk_ids");
    int64_t experts = args.at("num_experts").number;
    Plan plan = OnVectorCores(Sized(ids.Count(), 0, 0, experts, chip), std::min(experts + 1, ids.Count()), chip);
    plan.data.indexType = ids.type;
    plan.data.topK = ids.shape.at(1);
    return plan;
}

// For a tensor whose last dimension is a row.
inline Plan ByRows(const Argument& tensor, int64_t groups, const Chip& chip)
{
    constexpr int64_t LEAST_VALUES = 1024;  // for one core
    int64_t columns = tensor.shape.at(tensor.shape.size() - 1);
    return OnVectorCores(Sized(tensor.Count() / columns, 0, columns, groups, chip), tensor.Count() / LEAST_VALUES,
                         chip);
}

inline Plan LowBit(const Arguments& args, const Argument& values, const Chip& chip)
{
    const Argument& index = args.at("group_index");
    Plan plan = ByRows(values, index.Count(), chip);
    plan.data.groupType = index.type;
    plan.data.counts = true;
    plan.data.quantMode = args.at("quant_mode").number;
    plan.data.scaleType = plan.data.quantMode == MX ? E8M0 : FLOAT32;
    return plan;
}

inline Plan SwigluGroupQuant(const Arguments& args, const Chip& chip)
{
    Plan plan = LowBit(args, args.at("y"), chip);
    TilingData& data = plan.data;
    Require("columns", 2 * data.columns, MOST_COLUMNS);
    data.xType = args.at("x").type;
    data.yType = args.at("y").type;
    data.rowScaleType = args.at("weight").type;
    data.roundScale = args.at("round_scale").number;
    data.origin = args.at("output_origin").number;
    data.limit = Limit(args);
    data.top = args.at("dst_type_max").real;
    if (data.quantMode == HIFLOAT8_DYNAMIC) {
        data.workspace.staged = plan.Reserve(args.at("y").Count() / FP8_BLOCK * 4);
        data.workspace.factors = plan.Reserve(data.groups * 4);
    }
    return plan;
}

inline Plan Dequantize(const Arguments& args, const Chip& chip)
{
    Plan plan = LowBit(args, args.at("values"), chip);
    plan.data.xType = plan.data.quantMode > MX ? HIFLOAT8 : static_cast<int32_t>(args.at("dst_type").number);
    return plan;
}

inline Plan DynamicQuant(const Arguments& args, const Chip& chip)
{
    Plan plan = ByRows(args.at("x"), 0, chip);
    plan.data.xType = args.at("x").type;
    return OnVectorCores(plan, std::min(plan.blocks, plan.data.rows), chip);
}

inline Plan QuantizeWeight(const Arguments& args, const Chip& chip)
{
    const auto& shape = args.at("weight").shape;
    Plan plan = Sized(0, shape.at(1), shape.at(2), shape.at(0), chip);
    plan.data.xType = args.at("weight").type;
    return OnVectorCores(plan, shape[0] * Parts(shape[2], LINE), chip);
}

inline Plan PackQuantScale(const Arguments& args, const Chip& chip)
{
    const Argument &scale = args.at("scale"), &offset = args.at("offset");
    Require("dimensions", scale.shape.size(), MAX_RANK);
    Plan plan = Sized(1, 0, scale.Count(), 0, chip);
    plan.data.biasType = offset.type;
    int64_t stride = 1;
    for (size_t axis = 0; axis < scale.shape.size(); ++axis) {
        int64_t size = axis < offset.shape.size() ? offset.shape.rbegin()[axis] : 1;
        plan.data.sizes[axis] = scale.shape.rbegin()[axis];
        plan.data.offsetStrides[axis] = size == 1 ? 0 : stride;
        stride *= size;
    }
    return OnVectorCores(plan, Parts(2 * scale.Count(), PATCH), chip);
}

inline Plan Retile(const std::vector<int64_t>& plain, const Chip& chip)
{
    return OnVectorCores(Sized(plain.at(1), 0, plain.at(2), plain.at(0), chip), plain[0] * Parts(plain[2], NZ_COLUMNS),
                         chip);
}

inline Plan ToFractalNz(const Arguments& args, const Chip& chip) { return Retile(args.at("weight").shape, chip); }
inline Plan FromFractalNz(const Arguments& args, const Chip& chip) { return Retile(args.at("y").shape, chip); }

}  // namespace tiling
}  // namespace moefuse
