// Loads from L1 into L0A and L0B. They move fractals of 16 rows by 32 bytes, and transpose squares of them.
#pragma once

#include "tensors.h"

namespace AscendC {

struct LoadData2DParams {
    uint16_t startIndex;
    uint8_t repeatTimes;
    uint16_t srcStride;
    uint8_t sid;
    uint16_t dstGap;
    bool ifTranspose;
    uint8_t addrMode;

    LoadData2DParams(uint16_t start = 0, uint8_t repeats = 0, uint16_t stride = 0, uint8_t sid = 0, uint16_t gap = 0,
                     bool transpose = false, uint8_t mode = 0)
        : startIndex(start), repeatTimes(repeats), srcStride(stride), sid(sid), dstGap(gap), ifTranspose(transpose),
          addrMode(mode)
    {
    }
};

struct LoadData2DParamsV2 {
    uint32_t mStartPosition, kStartPosition;
    uint16_t mStep, kStep;
    int32_t srcStride;
    uint16_t dstStride;
    bool ifTranspose;
    uint8_t sid;

    LoadData2DParamsV2(uint32_t mStart = 0, uint32_t kStart = 0, uint16_t m = 0, uint16_t k = 0, int32_t src = 0,
                       uint16_t dst = 0, bool transpose = false, uint8_t sid = 0)
        : mStartPosition(mStart), kStartPosition(kStart), mStep(m), kStep(k), srcStride(src), dstStride(dst),
          ifTranspose(transpose), sid(sid)
    {
    }
};

struct LoadData2dTransposeParams {
    uint16_t startIndex;
    uint8_t repeatTimes;
    uint16_t srcStride, dstGap, dstFracGap;

    LoadData2dTransposeParams(uint16_t start = 0, uint8_t repeats = 0, uint16_t stride = 0, uint16_t gap = 0,
                              uint16_t fractalGap = 0)
        : startIndex(start), repeatTimes(repeats), srcStride(stride), dstGap(gap), dstFracGap(fractalGap)
    {
    }
};

}  // namespace AscendC

namespace sim {

constexpr int FRACTAL_ROWS = 16;

// Positions are in fractals.
template <typename T>
class FractalLoad : public Instruction {
public:
    FractalLoad(const char* name, const View& dst, const View& src, const Where& where)
        : Instruction(name, PIPE_MTE1, where), dst_(dst), src_(src)
    {
        Supports(TypeOf<T>(), AnyOf({I8, U8, F16, BF16, I32, U32, F32}));
        Place("dst", dst, dst.buffer == L0A ? L0A : L0B, FRACTAL);
        Place("src", src, L1, BLOCK);
    }

    void Copy(int64_t to, int64_t from) const { Transfer(Target(to), Source(from), FRACTAL); }

    // A square is one fractal of 16-bit values. Of 8-bit values it is two, one above the other, and of 32-bit values
    // two side by side. The steps lead from the first to the second.
    void Transpose(int64_t to, int64_t toStep, int64_t from, int64_t fromStep) const
    {
        constexpr int WIDTH = BLOCK / sizeof(T), SIDE = std::max(WIDTH, FRACTAL_ROWS);
        Bytes sources[2] = {Source(from)}, targets[2] = {Target(to)};
        if (sizeof(T) != 2) {
            sources[1] = Source(from + fromStep);
            targets[1] = Target(to + toStep);
        }
        auto element = [](const Bytes* square, int row, int column) {
            return square[row / FRACTAL_ROWS + column / WIDTH] +
                   (row % FRACTAL_ROWS * WIDTH + column % WIDTH) * sizeof(T);
        };
        for (int row = 0; row < SIDE; ++row) {
            for (int column = 0; column < SIDE; ++column) {
                Transfer(element(targets, column, row), element(sources, row, column), sizeof(T));
            }
        }
    }

private:
    Bytes Source(int64_t fractal) const { return Read(src_, fractal * FRACTAL, FRACTAL); }
    Bytes Target(int64_t fractal) const
    {
        Cost(FRACTAL);
        return Write(dst_, fractal * FRACTAL, FRACTAL);
    }

    const View &dst_, &src_;
};

}  // namespace sim

namespace AscendC {

template <typename T>
void LoadData(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LoadData2DParams& params, Where where = {})
{
    sim::FractalLoad<T> load("LoadData", dst.view, src.view, where);
    load.Require(!params.ifTranspose || sizeof(T) == 2, "ifTranspose is for 16-bit types");
    load.Require(!sim::IS_950 || params.dstGap == 0, "this chip ignores dstGap");
    load.Range("addrMode", params.addrMode, 0, 0);
    for (int64_t repeat = 0; repeat < params.repeatTimes; ++repeat) {
        int64_t to = repeat * (params.dstGap + 1), from = params.startIndex + repeat * params.srcStride;
        params.ifTranspose ? load.Transpose(to, 0, from, 0) : load.Copy(to, from);
    }
}

template <typename T>
void LoadDataWithTranspose(const LocalTensor<T>& dst, const LocalTensor<T>& src,
                           const LoadData2dTransposeParams& params, Where where = {})
{
    sim::FractalLoad<T> load("LoadDataWithTranspose", dst.view, src.view, where);
    load.Require(!sim::IS_950 || dst.view.buffer == sim::L0B, "this chip does not support L0A as its dst");
    for (int64_t repeat = 0; repeat < params.repeatTimes; ++repeat) {
        int64_t square = params.startIndex + repeat * params.srcStride;
        load.Transpose(repeat * (params.dstGap + 1), params.dstFracGap + 1, square * (sizeof(T) == 2 ? 1 : 2), 1);
    }
}

template <typename T>
void LoadData(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LoadData2DParamsV2& params, Where where = {})
{
    sim::FractalLoad<T> load("LoadData", dst.view, src.view, where);
    int64_t down = params.ifTranspose && sizeof(T) == 1 ? 2 : 1, across = params.ifTranspose && sizeof(T) == 4 ? 2 : 1;
    load.Require(sim::IS_950, "this chip does not support LoadData2DParamsV2");
    load.Range("mStep", params.mStep, 0, 255);
    load.Range("kStep", params.kStep, 0, 255);
    load.Require(params.mStep % down == 0 && params.kStep % across == 0, "mStep and kStep must cover whole squares");
    for (int64_t k = 0; k < params.kStep; k += across) {
        for (int64_t m = 0; m < params.mStep; m += down) {
            int64_t from = (params.kStartPosition + k) * params.srcStride + params.mStartPosition + m;
            if (params.ifTranspose) {
                load.Transpose(m * across / down * params.dstStride + k * down / across,
                               across == 2 ? params.dstStride : 1, from, across == 2 ? params.srcStride : 1);
            } else {
                load.Copy(k * params.dstStride + m, from);
            }
        }
    }
}

}  // namespace AscendC
