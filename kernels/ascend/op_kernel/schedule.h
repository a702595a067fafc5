// Shares a grouped matmul's tiles among the Cube cores. The group list is on the device, so this runs there.
#pragma once

#include "common.h"

namespace moefuse {

// y[rows of g] = x[rows of g] @ weight[g], or with `splitK`, y[g] = x[rows of g].T @ weight[rows of g].
struct Product {
    Matrix x, weight;
    Groups groups;
    int64_t depth;    // with splitK, the columns of x, which become the rows of each y[g]
    int64_t columns;  // of one panel
    int32_t panels = 1;  // 2 for SwiGLU: a tile then holds gate columns and their up columns
    bool transposed = false, fractal = false, splitK = false;
};

struct Tile {
    int64_t group, row, column, rows, columns;
    int64_t first, depth;  // the range that is summed over
};

// Groups are cut into slabs of rows, and slabs into units of columns. Each core takes a run of units of equal cost,
// so skew does not matter. A Cube core and its vector cores each walk the same schedule.
class Schedule {
public:
    Tile tile;

    __aicore__ inline Schedule(const Product& product, const TilingData& tiling, int64_t core)
        : product_(product), groups_(product.groups), slabRows_(tiling.slabRows),
          units_(Parts(product.columns, COLUMN_UNIT))
    {
        int64_t total = 0;
        while (NextSlab()) {
            total += UnitCost() * units_;
        }
        groups_ = product.groups;
        slabEnd_ = groupEnd_ = 0;
        from_ = total * core / tiling.cubeCores;
        to_ = total * (core + 1) / tiling.cubeCores;
        tile = {};
    }

    __aicore__ inline bool Next()
    {
        tile.row += TILE_ROWS;
        if (tile.row >= slabEnd_) {
            tile.column += tile.columns;
            if (tile.column >= columnEnd_ && !NextShare()) {
                return false;
            }
            tile.row = slabBegin_;
            tile.columns = Least(TILE_COLUMNS / product_.panels, columnEnd_ - tile.column);
        }
        tile.rows = Least(TILE_ROWS, slabEnd_ - tile.row);
        return true;
    }

private:
    __aicore__ inline bool NextSlab()
    {
        while (slabEnd_ == groupEnd_) {
            if (!groups_.Next()) {
                return false;
            }
            slabEnd_ = product_.splitK ? 0 : groups_.begin;
            groupEnd_ = product_.splitK ? product_.depth : groups_.end;
            tile.group = groups_.index;
            tile.first = product_.splitK ? groups_.begin : 0;
            tile.depth = product_.splitK ? groups_.end - groups_.begin : product_.depth;
        }
        slabBegin_ = slabEnd_;
        slabEnd_ = Least(slabBegin_ + slabRows_, groupEnd_);
        return true;
    }

    // In proportion to the bytes loaded, which take longer than the Cube's work on them.
    __aicore__ inline int64_t UnitCost() const
    {
        int64_t rows = slabEnd_ - slabBegin_;
        return (Parts(rows, TILE_ROWS) * TILE_COLUMNS + rows) * (product_.splitK ? tile.depth + TILE_ROWS : 1);
    }

    // The number of the slab's units whose middle lies before a point.
    __aicore__ inline int64_t UnitsBefore(int64_t point) const
    {
        return Within((point - passed_ + UnitCost() / 2) / UnitCost(), 0, units_);
    }

    __aicore__ inline bool NextShare()
    {
        while (passed_ < to_ && NextSlab()) {
            tile.column = UnitsBefore(from_) * COLUMN_UNIT;
            columnEnd_ = Least(UnitsBefore(to_) * COLUMN_UNIT, product_.columns);
            passed_ += UnitCost() * units_;
            if (tile.column < columnEnd_) {
                return true;
            }
        }
        return false;
    }

    const Product& product_;
    Groups groups_;
    int64_t slabRows_, units_;
    int64_t from_ = 0, to_ = 0, passed_ = 0;
    int64_t slabBegin_ = 0, slabEnd_ = 0, groupEnd_ = 0, columnEnd_ = 0;
};

// A tile's sums go from a Cube core to its two vector cores through a ring in global memory, with two flags a slot.
struct Ring {
    GM_ADDR slots;
    int64_t turn = 0;

    __aicore__ inline GM_ADDR Slot() const { return slots + turn % RING_SLOTS * TILE_BYTES; }
    __aicore__ inline uint16_t Filled() const { return turn % RING_SLOTS; }
    __aicore__ inline uint16_t Emptied() const { return RING_SLOTS + turn % RING_SLOTS; }
};

constexpr uint8_t CUBE_AND_ITS_VECTORS = 2;  // the mode of those flags

__aicore__ inline Ring RingOf(GM_ADDR workspace, const TilingData& tiling, int64_t core)
{
    return {workspace + tiling.workspace.ring + core * RING_SLOTS * TILE_BYTES};
}

}  // namespace moefuse
