// The Cube side of every grouped matmul: global memory to L1 to L0, double-buffered, and the sums into the ring.
#pragma once

#include "schedule.h"

namespace moefuse {

// A tile's part of x or of a weight. Its "lines" are the rows of x or the columns of the weight.
struct Side {
    Matrix matrix;
    bool across;  // stored [depth, lines], so that it is transposed on its way into L0
    int64_t fractalRows;  // for FRACTAL_NZ, the padded number of stored rows; else 0
    int64_t line, lines;
    int64_t pitch;  // lines on the chip: padded, and of all panels
};

template <typename T, typename Sum>
class CubeCore {
public:
    __aicore__ inline CubeCore(TPipe& pipe, const TilingData& tiling)
    {
        pipe.InitBuffer(leftL1_, 2, TILE_ROWS * L1_DEPTH);
        pipe.InitBuffer(rightL1_, 2, TILE_COLUMNS * L1_DEPTH);
        pipe.InitBuffer(leftL0_, 2, TILE_ROWS * L0_DEPTH);
        pipe.InitBuffer(rightL0_, 2, TILE_COLUMNS * L0_DEPTH);
        pipe.InitBuffer(sums_, tiling.sumBuffers, TILE_BYTES);
    }

    __aicore__ inline void Run(const Product& product, const TilingData& tiling, GM_ADDR workspace)
    {
        Ring ring = RingOf(workspace, tiling, GetBlockIdx());
        for (Schedule schedule(product, tiling, GetBlockIdx()); schedule.Next();) {
            if (schedule.tile.depth > 0) {
                Multiply(product, schedule.tile);
                Deliver(product, schedule.tile, ring);
            }
        }
        // No flag may be left set.
        for (int32_t slot = 0; slot < RING_SLOTS; ++slot, ++ring.turn) {
            AwaitSlot(ring);
        }
    }

private:
    static constexpr int32_t HEIGHT = 16, WIDTH = BLOCK / sizeof(T), FRACTAL = HEIGHT * WIDTH;
    static constexpr int32_t L1_STEP = L1_DEPTH / sizeof(T), L0_STEP = L0_DEPTH / sizeof(T);
    static constexpr int32_t WIDEST_STRIDE = 65535;
#if __NPU_ARCH__ == 3510
    static constexpr bool SQUARES = false;
#else
    // The 910B transposes float32 in squares of two fractals, which must lie side by side in L1.
    static constexpr bool SQUARES = sizeof(T) == 4;
#endif

    __aicore__ inline void Multiply(const Product& product, const Tile& tile)
    {
        int64_t panelPitch = RoundUp(tile.columns, COLUMN_UNIT);
        int64_t storedRows = product.transposed ? product.columns : product.depth;
        Side left{product.x, product.splitK, 0, tile.row, tile.rows, RoundUp(tile.rows, HEIGHT)};
        Side right{product.weight, !product.transposed, 0, tile.column, tile.columns, product.panels * panelPitch};
        if (product.fractal) {
            right.fractalRows = RoundUp(storedRows, NZ_ROWS);
            right.matrix.data += tile.group * right.fractalRows * RoundUp(product.weight.stride, NZ_COLUMNS);
        } else if (!product.splitK) {
            right.matrix = product.weight.At(tile.group * storedRows, 0);
        }

        LocalTensor<Sum> sums = sums_.template AllocTensor<Sum>();
        for (int64_t done = 0; done < tile.depth; done += L1_STEP) {
            int64_t depth = Least(L1_STEP, tile.depth - done);
            LocalTensor<T> x = leftL1_.template AllocTensor<T>();
            Stage(x, left, tile.first + done, depth);
            leftL1_.EnQue(x);
            LocalTensor<T> weight = rightL1_.template AllocTensor<T>();
            for (int32_t index = 0; index < product.panels; ++index) {
                Side panel = right;
                panel.line += index * product.columns;
                Stage(weight[index * panelPitch * RoundUp(depth, BLOCK)], panel, tile.first + done, depth);
            }
            rightL1_.EnQue(weight);

            x = leftL1_.template DeQue<T>();
            weight = rightL1_.template DeQue<T>();
            for (int64_t at = 0; at < depth; at += L0_STEP) {
                LocalTensor<T> a = leftL0_.template AllocTensor<T>(), b = rightL0_.template AllocTensor<T>();
                Feed(a, x, left, at, depth, true);
                Feed(b, weight, right, at, depth, false);
                leftL0_.EnQue(a);
                rightL0_.EnQue(b);
                Accumulate(sums, left, right, Least(L0_STEP, depth - at), done + at == 0);
            }
            leftL1_.FreeTensor(x);
            rightL1_.FreeTensor(weight);
        }
        sums_.EnQue(sums);
    }

    __aicore__ inline void Accumulate(const LocalTensor<Sum>& sums, const Side& left, const Side& right, int64_t depth,
                                      bool first)
    {
        constexpr int32_t SELF_ORDERED = 10;  // from so many fractals of sums on, the Cube orders its own accesses
        LocalTensor<T> a = leftL0_.template DeQue<T>(), b = rightL0_.template DeQue<T>();
        MmadParams params;
        params.m = left.pitch;  // never 1, which would select another layout
        params.n = right.pitch;
        params.k = depth;
        params.cmatrixInitVal = first;
        params.kDirectionAlign = SQUARES && left.across;
        Mmad(sums, a, b, params);
        if (left.pitch / HEIGHT * (right.pitch / HEIGHT) < SELF_ORDERED) {
            PipeBarrier<PIPE_M>();
        }
        leftL0_.FreeTensor(a);
        rightL0_.FreeTensor(b);
    }

    // Into L1, as blocks of the stored columns, one after the other, each with all its padded rows.
    __aicore__ inline void Stage(const LocalTensor<T>& dst, const Side& side, int64_t first, int64_t depth)
    {
        int64_t row = side.across ? first : side.line, rows = side.across ? depth : side.lines;
        int64_t column = side.across ? side.line : first, columns = side.across ? side.lines : depth;
        int64_t paddedRows = side.across ? RoundUp(depth, BLOCK) : side.pitch;
        if (side.fractalRows > 0) {
            for (int64_t chunk = 0; chunk * WIDTH < columns; ++chunk) {
                int64_t from = (column / WIDTH + chunk) * side.fractalRows + row;
                DataCopy(dst[chunk * paddedRows * WIDTH], Global<T>(side.matrix.data)[from * WIDTH], rows * WIDTH);
            }
        } else if (SQUARES && side.across) {
            for (int64_t at = 0; at < rows; at += HEIGHT) {
                ToBlocks(dst[at * side.pitch], side.matrix.At(row + at, column), Least(HEIGHT, rows - at), columns,
                         HEIGHT);
            }
        } else {
            ToBlocks(dst, side.matrix.At(row, column), rows, columns, paddedRows);
        }
    }

    __aicore__ inline void ToBlocks(const LocalTensor<T>& dst, const Matrix& src, int64_t rows, int64_t columns,
                                    int64_t paddedRows)
    {
        int64_t together = src.stride > WIDEST_STRIDE ? 1 : rows;
        Nd2NzParams params(1, together, columns, 0, Least(src.stride, WIDEST_STRIDE), paddedRows, 1, 0);
        for (int64_t row = 0; row < rows; row += together) {
            DataCopy(dst[row * WIDTH], Global<T>(src.At(row, 0).data), params);
        }
    }

    // One step, from `at` on, of the `staged` values along K that L1 holds.
    __aicore__ inline void Feed(const LocalTensor<T>& dst, const LocalTensor<T>& src, const Side& side, int64_t at,
                                int64_t staged, [[maybe_unused]] bool intoA)
    {
        int64_t depth = Least(L0_STEP, staged - at), lineBlocks = side.pitch / HEIGHT;
        int64_t stagedBlocks = RoundUp(staged, BLOCK) / HEIGHT;
        int64_t square = Most(HEIGHT, WIDTH);  // the side of what is transposed at once
#if __NPU_ARCH__ == 3510
        if (side.across) {
            LoadData(dst, src, LoadData2DParamsV2(at / HEIGHT, 0, RoundUp(depth, square) / HEIGHT, side.pitch / WIDTH,
                                                  stagedBlocks, lineBlocks, true, 0));
        } else {
            LoadData(dst, src, LoadData2DParamsV2(0, at / WIDTH, lineBlocks, Parts(depth, WIDTH), lineBlocks,
                                                  lineBlocks, false, 0));
        }
#else
        // In L0A the fractals of a line are adjacent, in L0B those of a depth.
        int64_t step = side.across ? square : WIDTH;
        int64_t lineStride = intoA ? RoundUp(depth, step) / WIDTH : 1, depthStride = intoA ? 1 : lineBlocks;
        for (int64_t k = 0; k < depth; k += step) {
            LocalTensor<T> to = dst[k / WIDTH * depthStride * FRACTAL];
            LocalTensor<T> from = src[(at + k) * (side.across && !SQUARES ? WIDTH : side.pitch)];
            if (!side.across || sizeof(T) == 2) {
                int64_t stride = side.across ? stagedBlocks : 1;
                LoadData(to, from, LoadData2DParams(0, lineBlocks, stride, 0, lineStride - 1, side.across, 0));
            } else if (SQUARES) {
                LoadDataWithTranspose(to, from,
                                      LoadData2dTransposeParams(0, lineBlocks, 1, lineStride - 1, depthStride - 1));
            } else {
                LoadDataWithTranspose(
                    to, from,
                    LoadData2dTransposeParams(0, lineBlocks / 2, stagedBlocks / 2, 2 * lineStride - 1, lineStride - 1));
            }
        }
#endif
    }

    __aicore__ inline void AwaitSlot(const Ring& ring)
    {
        if (ring.turn >= RING_SLOTS) {
            CrossCoreWaitFlag(ring.Emptied());
        }
    }

    __aicore__ inline void Deliver(const Product& product, const Tile& tile, Ring& ring)
    {
        LocalTensor<Sum> sums = sums_.template DeQue<Sum>();
        int64_t paddedRows = RoundUp(tile.rows, HEIGHT);
        AwaitSlot(ring);
        for (int32_t panel = 0; panel < product.panels; ++panel) {
            int64_t column = panel * RoundUp(tile.columns, COLUMN_UNIT);
            FixpipeParamsV220 params(tile.columns, tile.rows, paddedRows, TILE_COLUMNS, false);
            Fixpipe(Global<Sum>(ring.Slot())[column], sums[column * paddedRows], params);
        }
        CrossCoreSetFlag<CUBE_AND_ITS_VECTORS, PIPE_FIX>(ring.Filled());
        sums_.FreeTensor(sums);
        ++ring.turn;
    }

    TQue<TPosition::A1, 1> leftL1_;
    TQue<TPosition::B1, 1> rightL1_;
    TQue<TPosition::A2, 1> leftL0_;
    TQue<TPosition::B2, 1> rightL0_;
    TQue<TPosition::CO1, 1> sums_;
};

__aicore__ inline void MultiplyInt8(const Product& product, GM_ADDR workspace, TPipe& pipe, const TilingData& tiling)
{
    CubeCore<int8_t, int32_t>(pipe, tiling).Run(product, tiling, workspace);
}

__aicore__ inline void MultiplyFloats(const Product& product, GM_ADDR workspace, TPipe& pipe, const TilingData& tiling)
{
    if (product.x.type == FLOAT16) {
        CubeCore<half, float>(pipe, tiling).Run(product, tiling, workspace);
    } else if (product.x.type == BFLOAT16) {
        CubeCore<bfloat16_t, float>(pipe, tiling).Run(product, tiling, workspace);
    } else {
        CubeCore<float, float>(pipe, tiling).Run(product, tiling, workspace);
    }
}

}  // namespace moefuse
