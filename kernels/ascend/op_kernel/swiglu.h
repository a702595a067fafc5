// swiglu_group_quant and dequantize. A row is a multiple of 128 values, so a patch's values are consecutive.
#pragma once

#include "low_bit.h"

namespace moefuse {

__aicore__ inline int64_t BlockSize(const TilingData& tiling)
{
    return tiling.quantMode == MX ? MX_BLOCK : FP8_BLOCK;
}

class SwigluQuantiser {
public:
    __aicore__ inline SwigluQuantiser(GM_ADDR x, GM_ADDR weight, GM_ADDR groupIndex, TPipe& pipe,
                                      const TilingData& tiling)
        : core_(pipe, tiling),
          tiling_(tiling),
          x_{x, tiling.xType, 2 * tiling.columns},
          weight_{weight, tiling.rowScaleType},
          groups_(GroupsOf(groupIndex, tiling)),
          total_(groups_.Total()),
          block_(BlockSize(tiling))
    {
    }

    __aicore__ inline void ToBlocks(const Matrix& y, GM_ADDR yScale)
    {
        Matrix scales{yScale, tiling_.scaleType, tiling_.columns / block_};
        core_.ZeroRows(y, total_, tiling_.rows);
        core_.ZeroRows(scales, total_, tiling_.rows);
        for (Patches patch(core_, total_, tiling_.columns); patch.Next();) {
            Activate(patch);
            Extent blocks{patch.size.Count() / block_, block_};
            if (y.type == E4M3 || y.type == E5M2) {
                ScaleForFp8(core_, blocks, tiling_);
            } else {
                ScaleForFp4(core_, blocks, tiling_);
            }
            StoreScales(core_, scales.At(patch.row, patch.column / block_), blocks.rows);
            StoreCodes(core_, y.At(patch.row, patch.column), blocks.Count());
        }
    }

    // Finds the dynamic mode's scales, and gives where it has left their multipliers.
    __aicore__ inline Matrix Measure(GM_ADDR yScale, GM_ADDR workspace)
    {
        Matrix maxima{workspace + tiling_.workspace.staged, FLOAT32, tiling_.columns / block_};
        Matrix multipliers{workspace + tiling_.workspace.factors, FLOAT32};
        for (Patches patch(core_, total_, tiling_.columns); patch.Next();) {
            Activate(patch);
            Extent blocks{patch.size.Count() / block_, block_};
            BlockMaxima(core_, core_.Line(0), blocks, false);
            core_.Store(maxima.At(patch.row, patch.column / block_), core_.Line(0), {1, blocks.rows});
        }
        Rendezvous(workspace);
        for (Groups groups = groups_; groups.Next();) {
            if (groups.index % core_.Cores() != GetBlockIdx()) {
                continue;
            }
            Floats scale = core_.Line(0), multiplier = core_.Line(1);
            Largest(scale, maxima.At(groups.begin, 0), (groups.end - groups.begin) * maxima.stride);
            DivideInto(multiplier, tiling_.top, scale, 1);
            DivideBy(scale, tiling_.top, core_.Line(2), 1);
            if (!groups.list.Given()) {
                DivideInto(multiplier, 1.0f, scale, 1);
            }
            core_.Store(Matrix{yScale, FLOAT32}.At(0, groups.index), scale, {1, 1});
            core_.Store(multipliers.At(0, groups.index), multiplier, {1, 1});
        }
        Rendezvous(workspace);
        return multipliers;
    }

    __aicore__ inline void ToHiFloat8(const Matrix& y, const Matrix& multipliers, GM_ADDR origin)
    {
        core_.ZeroRows(y, total_, tiling_.rows);
        for (Patches patch(core_, tiling_.origin ? tiling_.rows : total_, tiling_.columns); patch.Next();) {
            Activate(patch);
            if (tiling_.origin) {
                core_.Store(Matrix{origin, x_.type, tiling_.columns}.At(patch.row, patch.column), core_.a, patch.size);
            }
            int64_t rows = Least(patch.size.rows, total_ - patch.row), width = patch.size.columns;
            for (int64_t row = 0; row < rows; ++row) {
                Floats values = core_.a[row * width];
                Muls(values, values, multipliers.Float(groups_.Seek(patch.row + row)), width);
            }
            if (rows > 0) {
                StoreCodes(core_, y.At(patch.row, patch.column), rows * width);
            }
        }
    }

private:
    // Into buffer a.
    __aicore__ inline void Activate(const Patches& patch)
    {
        core_.Load(core_.a, x_.At(patch.row, patch.column), patch.size);
        core_.Load(core_.b, x_.At(patch.row, tiling_.columns + patch.column), patch.size);
        GateAndMultiply(core_.a, core_.b, tiling_.limit, core_.c, patch.size.Count());
        for (int64_t row = 0; weight_.Given() && row < patch.size.rows; ++row) {
            Floats values = core_.a[row * patch.size.columns];
            Muls(values, values, weight_.Float(patch.row + row), patch.size.columns);
        }
    }

    // Of no values it is 0.
    __aicore__ inline void Largest(const Floats& dst, const Matrix& values, int64_t count)
    {
        Duplicate(core_.a, count > 0 ? HIFLOAT8_AMAX_FLOOR : 0.0f, PATCH);
        for (int64_t at = 0; at < count; at += PATCH) {
            Extent size{1, Least(PATCH, count - at)};
            core_.Load(core_.b, values.At(0, at), size);
            Max(core_.a, core_.a, core_.b, size.Count());
        }
        RunMaxima(core_.b, core_.a, PATCH / LANES, LANES, LANES);
        RunMaxima(dst, core_.b, 1, PATCH / LANES, LANES);
    }

    VectorCore core_;
    const TilingData& tiling_;
    Matrix x_, weight_;
    Groups groups_;
    int64_t total_, block_;
};

__aicore__ inline void SwigluGroupQuantKernel(GM_ADDR x, GM_ADDR weight, GM_ADDR groupIndex, GM_ADDR scale, GM_ADDR y,
                                              GM_ADDR yScale, GM_ADDR origin, GM_ADDR workspace, TPipe& pipe,
                                              const TilingData& tiling)
{
    SwigluQuantiser quantiser(x, weight, groupIndex, pipe, tiling);
    Matrix codes{y, tiling.yType, tiling.columns};
    if (tiling.quantMode == HIFLOAT8_STATIC) {
        quantiser.ToHiFloat8(codes, {scale, FLOAT32}, origin);
    } else if (tiling.quantMode == HIFLOAT8_DYNAMIC) {
        quantiser.ToHiFloat8(codes, quantiser.Measure(yScale, workspace), origin);
    } else {
        quantiser.ToBlocks(codes, yScale);
    }
}

__aicore__ inline void DequantizeKernel(GM_ADDR y, GM_ADDR yScale, GM_ADDR groupIndex, GM_ADDR scale, GM_ADDR values,
                                        GM_ADDR, TPipe& pipe, const TilingData& tiling)
{
    VectorCore core(pipe, tiling);
    Groups groups = GroupsOf(groupIndex, tiling);
    int64_t total = groups.Total(), block = BlockSize(tiling);
    Matrix out{values, FLOAT32, tiling.columns}, scales{yScale, tiling.scaleType, tiling.columns / block};
    core.ZeroRows(out, total, tiling.rows);
    for (Patches patch(core, total, tiling.columns); patch.Next();) {
        int32_t count = patch.size.Count(), width = patch.size.columns;
        LoadCodes(core, Matrix{y, tiling.xType, tiling.columns}.At(patch.row, patch.column), count);
        if (tiling.xType != HIFLOAT8) {
            LoadScales(core, scales.At(patch.row, patch.column / block), count / block);
            ByRow<Op::MULTIPLY>(core, core.a, core.Line(0), {count / block, block});
        }
        for (int64_t row = 0; tiling.xType == HIFLOAT8 && row < patch.size.rows; ++row) {
            Floats line = core.a[row * width];
            int64_t group = groups.Seek(patch.row + row);
            if (tiling.quantMode == HIFLOAT8_STATIC) {
                DivideBy(line, Matrix{scale, FLOAT32}.Float(group), core.b, width);
            } else {
                Muls(line, line, scales.Float(group), width);
            }
        }
        core.Store(out.At(patch.row, patch.column), core.a, patch.size);
    }
}

}  // namespace moefuse
