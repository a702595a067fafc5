// Conversion to and from FRACTAL_NZ.
#pragma once

#include "vector_core.h"

namespace moefuse {

__aicore__ inline void Retile(GM_ADDR plain, GM_ADDR tiled, bool toTiled, TPipe& pipe, const TilingData& tiling)
{
    constexpr int64_t HEIGHT = PATCH * sizeof(float) / NZ_COLUMNS;
    VectorCore core(pipe, tiling);
    int64_t rows = tiling.rows, paddedRows = RoundUp(rows, NZ_ROWS), across = Parts(tiling.columns, NZ_COLUMNS);
    Range mine = core.Share(tiling.groups * across);
    for (int64_t item = mine.begin; item < mine.end; ++item) {
        int64_t column = item % across * NZ_COLUMNS;
        Matrix strip = Matrix{plain, INT8, tiling.columns}.At(item / across * rows, column);
        Matrix chunk = Matrix{tiled, INT8, NZ_COLUMNS}.At(item * paddedRows, 0);
        for (int64_t row = 0; row < rows; row += HEIGHT) {
            Extent size{Least(HEIGHT, rows - row), Least(NZ_COLUMNS, tiling.columns - column)};
            if (toTiled) {
                core.Move(chunk.At(row, 0), strip.At(row, 0), size, NZ_COLUMNS);
            } else {
                core.Move(strip.At(row, 0), chunk.At(row, 0), size, size.columns);
            }
        }
        if (toTiled) {
            core.Zero(chunk.At(rows, 0).data, (paddedRows - rows) * NZ_COLUMNS);
        }
    }
}

__aicore__ inline void ToFractalNzKernel(GM_ADDR weight, GM_ADDR y, GM_ADDR, TPipe& pipe, const TilingData& tiling)
{
    Retile(weight, y, true, pipe, tiling);
}

__aicore__ inline void FromFractalNzKernel(GM_ADDR weight, GM_ADDR y, GM_ADDR, TPipe& pipe, const TilingData& tiling)
{
    Retile(y, weight, false, pipe, tiling);
}

}  // namespace moefuse
