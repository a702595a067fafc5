// The vector side of every grouped matmul: bias, scales, an activation or SwiGLU, and the store.
#pragma once

#include "requantise.h"
#include "schedule.h"

namespace moefuse {

struct Finish {
    Matrix y;
    Matrix bias, scale, rowScale;
    Matrix targets;  // the row of y that each row goes to, if it is not its own
};

class Epilogue {
public:
    __aicore__ inline Epilogue(VectorCore& core, const Product& product, const Finish& finish, const TilingData& tiling)
        : core_(core), product_(product), finish_(finish), tiling_(tiling), requantiser_(core)
    {
    }

    __aicore__ inline void Run(GM_ADDR workspace)
    {
        int64_t cube = GetBlockIdx() / 2, half = GetBlockIdx() % 2;
        Ring ring = RingOf(workspace, tiling_, cube);
        for (Schedule schedule(product_, tiling_, cube); schedule.Next();) {
            const Tile& tile = schedule.tile;
            int64_t begin = tile.rows * half / 2, end = tile.rows * (half + 1) / 2;
            int64_t height = PATCH / RoundUp(tile.columns, BLOCK);
            if (begin < end) {
                LoadColumns(tile);
            }
            if (tile.depth > 0) {
                CrossCoreWaitFlag(ring.Filled());
            }
            for (int64_t row = begin; row < end; row += height) {
                Extent size{Least(height, end - row), tile.columns};
                Compute(tile, Matrix{ring.Slot(), INT32, TILE_COLUMNS}.At(row, 0), tile.row + row, size);
                Store(tile, tile.row + row, size);
            }
            if (tile.depth > 0) {
                CrossCoreSetFlag<CUBE_AND_ITS_VECTORS, PIPE_MTE2>(ring.Emptied());
                ++ring.turn;
            }
        }
    }

private:
    enum { BIAS, ROW_SCALE, SCALE };  // the lines that hold them; a second panel's scale follows the first's

    __aicore__ inline void LoadColumns(const Tile& tile)
    {
        if (finish_.bias.Given()) {
            core_.Load(core_.Line(BIAS), finish_.bias.At(tile.group, tile.column), {1, tile.columns});
        }
        if (finish_.scale.type == INT64) {
            requantiser_.Unpack(finish_.scale.At(tile.group, tile.column), tile.columns);
        } else if (finish_.scale.Given()) {
            for (int32_t panel = 0; panel < product_.panels; ++panel) {
                Matrix scales = finish_.scale.At(tile.group, tile.column + panel * product_.columns);
                core_.Load(core_.Line(SCALE + panel), scales, {1, tile.columns});
            }
        }
    }

    __aicore__ inline void LoadSums(const Floats& dst, const Tile& tile, const Matrix& sums, const Extent& size)
    {
        if (tile.depth > 0) {
            core_.Load(dst, sums, size);
        } else {
            Duplicate(dst, 0.0f, size.Count());
        }
        if (finish_.bias.type == INT32) {
            ByColumn<Op::ADD>(As<int32_t>(dst), As<int32_t>(core_.Line(BIAS)), size);
        } else if (finish_.bias.Given()) {
            ByColumn<Op::ADD>(dst, core_.Line(BIAS), size);
        }
    }

    // Leaves the patch's results in buffer a.
    __aicore__ inline void Compute(const Tile& tile, const Matrix& sums, int64_t row, const Extent& size)
    {
        if (finish_.scale.type == INT64 || !finish_.scale.Given()) {
            LoadSums(core_.a, tile, sums, size);
            if (finish_.scale.Given()) {
                requantiser_.Run(size);
            }
            return;
        }
        if (finish_.rowScale.Given()) {
            core_.Load(core_.Line(ROW_SCALE), finish_.rowScale.At(0, row), {1, size.rows});
        }
        bool gated = product_.panels == 2;
        for (int32_t panel = 0; panel < product_.panels; ++panel) {
            Floats values = panel == 0 ? core_.a : core_.b;
            LoadSums(core_.c, tile, sums.At(0, panel * size.Pitch()), size);
            Cast(values, As<int32_t>(core_.c), RoundMode::CAST_RINT, size.Count());
            // The operators define their two products in different orders.
            if (gated) {
                ByRow<Op::MULTIPLY>(core_, values, core_.Line(ROW_SCALE), size);
            }
            ByColumn<Op::MULTIPLY>(values, core_.Line(SCALE + panel), size);
            if (!gated && finish_.rowScale.Given()) {
                ByRow<Op::MULTIPLY>(core_, values, core_.Line(ROW_SCALE), size);
            }
        }
        if (gated) {
            GateAndMultiply(core_.a, core_.b, tiling_.limit, core_.c, size.Count());
        } else {
            Activate(core_.a, size.Count());
        }
    }

    __aicore__ inline void Activate(const Floats& z, int32_t count)
    {
        Floats t = core_.b, divisor = core_.c;
        if (tiling_.activation == RELU) {
            Maxs(z, z, 0.0f, count);
        } else if (tiling_.activation == SILU || tiling_.activation == FAST_GELU) {
            Gate(z, z, tiling_.activation == SILU ? 1.0f : 1.702f, t, count);
        } else if (tiling_.activation == GELU_TANH) {
            Mul(t, z, z, count);
            Mul(t, t, z, count);
            Muls(t, t, 0.044715f, count);
            Add(t, z, t, count);
            Muls(t, t, 1.5957691216057308f, count);
            Abs(divisor, t, count);
            Gate(z, divisor, 1.0f, divisor, count);
            Mins(t, t, 0.0f, count);
            Exp(t, t, count);
            Mul(z, z, t, count);
        }
    }

    __aicore__ inline void Store(const Tile& tile, int64_t row, const Extent& size)
    {
        if (!finish_.targets.Given()) {
            int64_t first = product_.splitK ? tile.group * product_.depth : 0;
            core_.Store(finish_.y.At(first + row, tile.column), core_.a, size);
            return;
        }
        for (int64_t at = 0; at < size.rows; ++at) {
            int64_t target = finish_.targets.Index(row + at, 0, tiling_.rows - 1);
            core_.Store(finish_.y.At(target, tile.column), core_.a[at * size.Pitch()], {1, size.columns});
        }
    }

    VectorCore& core_;
    const Product& product_;
    const Finish& finish_;
    const TilingData& tiling_;
    Requantiser requantiser_;
};

}  // namespace moefuse
