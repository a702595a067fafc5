// grouped_matmul_with_routing. Slot p reads row sources[p] of x, for row targets[p] of y.
#pragma once

#include "matmul.h"
#include "sort.h"

namespace moefuse {

class RoutedMatmul {
public:
    __aicore__ inline RoutedMatmul(GM_ADDR x, GM_ADDR weight, GM_ADDR ecounts, GM_ADDR indices, GM_ADDR workspace,
                                   const TilingData& tiling)
        : tiling_(tiling), at_(tiling.workspace), workspace_(workspace), x_{x, tiling.xType, tiling.depth},
          indices_{indices, tiling.indexType}, tokens_(tiling.rows / tiling.topK)
    {
        Groups groups = GroupsOf(ecounts, tiling);
        Matrix slotTokens = indices_, slotRows;
        if (tiling.expertIds) {
            // The ids alone say all. Sorting them gives the same totals as ecounts.
            groups.list = {workspace + at_.expertEnds, INT32};
            slotTokens = {workspace + at_.slotTokens, INT32};
            slotRows = {workspace + at_.expertOrder, INT32};
        }
        sources_ = tiling.down ? slotRows : slotTokens;
        targets_ = tiling.down ? slotTokens : slotRows;
        product_ = ProductOf(sources_.Given() ? workspace + at_.gathered : x, weight, groups, tiling);
    }

    __aicore__ inline void OnCube(TPipe& pipe)
    {
        if (sources_.Given()) {
            Rendezvous<false>(workspace_);
        }
        if (x_.type == INT8) {
            MultiplyInt8(product_, workspace_, pipe, tiling_);
        } else {
            MultiplyFloats(product_, workspace_, pipe, tiling_);
        }
    }

    __aicore__ inline void OnVector(TPipe& pipe, GM_ADDR scale, GM_ADDR rowScale, GM_ADDR y)
    {
        VectorCore core(pipe, tiling_);
        Matrix out{y, tiling_.yType, tiling_.columns};
        Finish finish{out, {}, {scale, tiling_.scaleType, tiling_.columns}, {rowScale, tiling_.rowScaleType}};
        if (tiling_.expertIds) {
            Keys ids{indices_, tiling_.rows, static_cast<int32_t>(tiling_.groups - 1)};
            SortByKey(core, ids, {workspace_ + at_.expertEnds, tiling_.groups, workspace_ + at_.expertOrder,
                                  workspace_ + at_.slotTokens, tiling_.topK});
            Rendezvous(workspace_);
        }
        int64_t slots = product_.groups.Total();
        if (sources_.Given()) {
            Gather(core, slots, finish.rowScale);
            Rendezvous<false>(workspace_);
        }
        if (!tiling_.down) {
            finish.targets = targets_;
            core.ZeroRows(out, slots, tiling_.rows);
            Epilogue(core, product_, finish, tiling_).Run(workspace_);
            return;
        }
        // Atomic adds would make the order of a token's sum, and so its last bits, differ from run to run.
        finish.y = {workspace_ + at_.staged, FLOAT32, tiling_.columns};
        SortByKey(core, {targets_, slots, static_cast<int32_t>(tokens_ - 1)},
                  {workspace_ + at_.tokenEnds, tokens_, workspace_ + at_.tokenOrder});
        Epilogue(core, product_, finish, tiling_).Run(workspace_);
        Rendezvous(workspace_);
        SumByToken(core, out, finish.y);
    }

private:
    __aicore__ inline int64_t Source(int64_t slot) const
    {
        return sources_.Index(slot, 0, (tiling_.down ? tiling_.rows : tokens_) - 1);
    }

    // Puts the rows in slot order, so that the Cube loads whole tiles. Then points `rowScale` at their scales.
    __aicore__ inline void Gather(VectorCore& core, int64_t slots, Matrix& rowScale)
    {
        for (Patches patch(core, slots, tiling_.depth, 1); patch.Next();) {
            Matrix from = x_.At(Source(patch.row), patch.column);
            core.Move(product_.x.At(patch.row, patch.column), from, patch.size, patch.size.columns);
        }
        if (!rowScale.Given()) {
            return;
        }
        Matrix gathered{workspace_ + at_.factors, FLOAT32};
        Range mine = core.Share(slots);
        for (int64_t first = mine.begin; first < mine.end; first += PATCH) {
            int64_t count = Least(PATCH, mine.end - first);
            Sync<HardEvent::V_S>();
            for (int32_t at = 0; at < count; ++at) {
                core.a.SetValue(at, rowScale.Float(Source(first + at)));
            }
            Sync<HardEvent::S_V>();
            core.Store(gathered.At(0, first), core.a, {1, count});
        }
        rowScale = gathered;
    }

    __aicore__ inline void SumByToken(VectorCore& core, const Matrix& y, const Matrix& products)
    {
        GlobalTensor<int32_t> ends = Global<int32_t>(workspace_ + at_.tokenEnds);
        GlobalTensor<int32_t> order = Global<int32_t>(workspace_ + at_.tokenOrder);
        for (Patches patch(core, tokens_, tiling_.columns, 1); patch.Next();) {
            Duplicate(core.a, 0.0f, patch.size.Count());
            for (int32_t at = patch.row > 0 ? ends.GetValue(patch.row - 1) : 0; at < ends.GetValue(patch.row); ++at) {
                core.Load(core.b, products.At(order.GetValue(at), patch.column), patch.size);
                Add(core.a, core.a, core.b, patch.size.Count());
            }
            core.Store(y.At(patch.row, patch.column), core.a, patch.size);
        }
    }

    const TilingData& tiling_;
    const Workspace& at_;
    GM_ADDR workspace_;
    Matrix x_, indices_, sources_, targets_;
    int64_t tokens_;
    Product product_;
};

__aicore__ inline void GroupedMatmulWithRoutingKernel(GM_ADDR x, GM_ADDR weight, GM_ADDR ecounts, GM_ADDR indices,
                                                      GM_ADDR scale, GM_ADDR rowScale, GM_ADDR y, GM_ADDR workspace,
                                                      TPipe& pipe, const TilingData& tiling)
{
    RoutedMatmul matmul(x, weight, ecounts, indices, workspace, tiling);
    if ASCEND_IS_AIC {
        matmul.OnCube(pipe);
    }
    if ASCEND_IS_AIV {
        matmul.OnVector(pipe, scale, rowScale, y);
    }
}

}  // namespace moefuse
