// The grouped matmuls whose rows are already sorted by expert.
#pragma once

#include "cube_core.h"
#include "epilogue.h"
#include "int8.h"

namespace moefuse {

__aicore__ inline Product ProductOf(GM_ADDR x, GM_ADDR weight, const Groups& groups, const TilingData& tiling)
{
    Matrix weights{weight, tiling.xType, tiling.transposed ? tiling.depth : tiling.columns};
    Product product{{x, tiling.xType, tiling.depth}, weights, groups, tiling.depth, tiling.columns};
    product.transposed = tiling.transposed;
    product.fractal = tiling.fractal;
    return product;
}

__aicore__ inline void GroupedMatmulKernel(GM_ADDR x, GM_ADDR weight, GM_ADDR bias, GM_ADDR groupList, GM_ADDR y,
                                           GM_ADDR workspace, TPipe& pipe, const TilingData& tiling)
{
    Product product = ProductOf(x, weight, GroupsOf(groupList, tiling), tiling);
    if ASCEND_IS_AIC {
        MultiplyFloats(product, workspace, pipe, tiling);
    }
    if ASCEND_IS_AIV {
        VectorCore core(pipe, tiling);
        Finish finish{{y, tiling.yType, tiling.columns}, {bias, tiling.biasType, tiling.columns}};
        core.ZeroRows(finish.y, product.groups.Total(), tiling.rows);
        Epilogue(core, product, finish, tiling).Run(workspace);
    }
}

__aicore__ inline void GroupedMatmulSplitKKernel(GM_ADDR x, GM_ADDR other, GM_ADDR groupList, GM_ADDR y,
                                                 GM_ADDR workspace, TPipe& pipe, const TilingData& tiling)
{
    Product product = ProductOf(x, other, GroupsOf(groupList, tiling), tiling);
    product.splitK = true;
    if ASCEND_IS_AIC {
        MultiplyFloats(product, workspace, pipe, tiling);
    }
    if ASCEND_IS_AIV {
        VectorCore core(pipe, tiling);
        Finish finish{{y, tiling.yType, tiling.columns}};
        Epilogue(core, product, finish, tiling).Run(workspace);
    }
}

__aicore__ inline void QuantGmmKernel(GM_ADDR x, GM_ADDR weight, GM_ADDR scale, GM_ADDR, GM_ADDR rowScale, GM_ADDR bias,
                                      GM_ADDR groupList, GM_ADDR y, GM_ADDR workspace, TPipe& pipe,
                                      const TilingData& tiling)
{
    Product product = ProductOf(x, weight, GroupsOf(groupList, tiling), tiling);
    if ASCEND_IS_AIC {
        MultiplyInt8(product, workspace, pipe, tiling);
    }
    if ASCEND_IS_AIV {
        VectorCore core(pipe, tiling);
        int64_t columns = tiling.columns;
        Finish finish{{y, tiling.yType, columns},
                      {bias, tiling.biasType, columns},
                      {scale, tiling.scaleType, columns},
                      {rowScale, tiling.rowScaleType}};
        core.ZeroRows(finish.y, product.groups.Total(), tiling.rows);
        Epilogue(core, product, finish, tiling).Run(workspace);
    }
}

// A row's scale needs all its columns, which several cores hold. So the activations wait in the workspace.
__aicore__ inline void GroupedMatmulSwigluQuantKernel(GM_ADDR x, GM_ADDR weight, GM_ADDR weightScale, GM_ADDR xScale,
                                                      GM_ADDR groupList, GM_ADDR y, GM_ADDR yScale, GM_ADDR workspace,
                                                      TPipe& pipe, const TilingData& tiling)
{
    Product product = ProductOf(x, weight, GroupsOf(groupList, tiling), tiling);
    product.panels = 2;
    product.columns /= 2;
    if ASCEND_IS_AIC {
        MultiplyInt8(product, workspace, pipe, tiling);
    }
    if ASCEND_IS_AIV {
        VectorCore core(pipe, tiling);
        Matrix activations{workspace + tiling.workspace.staged, FLOAT32, product.columns};
        Finish finish{activations, {}, {weightScale, FLOAT32, tiling.columns}, {xScale, FLOAT32}};
        int64_t total = product.groups.Total();
        core.ZeroRows({y, INT8, product.columns}, total, tiling.rows);
        core.ZeroRows({yScale, FLOAT32, 1}, total, tiling.rows);
        Epilogue(core, product, finish, tiling).Run(workspace);
        Rendezvous(workspace);
        QuantiseRows(core, activations, total, y, yScale);
    }
}

}  // namespace moefuse
