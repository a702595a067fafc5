// The Cube unit's multiplication, and the copy of its sums to global memory.
#pragma once

#include "fractals.h"
#include "sync.h"

enum QuantMode_t { NoQuant, F322F16, F322BF16 };

namespace AscendC {

struct MmadParams {
    uint16_t m = 0, n = 0, k = 0;
    uint8_t unitFlag = 0;
    bool cmatrixSource = false, cmatrixInitVal = true, kDirectionAlign = false;
};

struct FixpipeParamsV220 {
    uint16_t nSize, mSize, srcStride;
    uint32_t dstStride;
    bool reluEn;
    QuantMode_t quantPre;

    FixpipeParamsV220(uint16_t n = 0, uint16_t m = 0, uint16_t src = 0, uint32_t dst = 0, bool relu = false,
                      QuantMode_t quant = NoQuant)
        : nSize(n), mSize(m), srcStride(src), dstStride(dst), reluEn(relu), quantPre(quant)
    {
    }
};

}  // namespace AscendC

namespace sim {

inline int64_t Fractals(int64_t count, int64_t side = FRACTAL_ROWS) { return (count + side - 1) / side; }

// The rows of A or the columns of B, each with its values along K.
template <typename T>
struct Lines {
    using Wide = std::conditional_t<std::is_integral_v<T>, int16_t, float>;
    static constexpr int64_t WIDTH = BLOCK / sizeof(T);
    std::vector<Wide> values;
    std::vector<uint8_t> defined;

    // The steps, in fractals, lead to the next 16 lines and to the next block along K.
    Lines(const Bytes& memory, int64_t lines, int64_t depth, int64_t lineStep, int64_t depthStep,
          int64_t rowBytes = BLOCK)
        : values(lines * depth), defined(lines, 1)
    {
        for (int64_t line = 0; line < lines; ++line) {
            for (int64_t k = 0; k < depth; k += WIDTH) {
                int64_t count = std::min(WIDTH, depth - k);
                Bytes block = memory + (line / FRACTAL_ROWS * lineStep * FRACTAL +
                                        k / WIDTH * depthStep * FRACTAL_ROWS * rowBytes + line % FRACTAL_ROWS * BLOCK);
                std::copy_n(reinterpret_cast<const T*>(block.data), count, &values[line * depth + k]);
                defined[line] &= block.Defined(0, count * sizeof(T));
            }
        }
    }
};

// Floats are summed in eight interleaved runs. The chip's order is not documented.
template <typename Sum, typename Wide>
Sum Dot(const Wide* left, const Wide* right, int64_t count)
{
    constexpr int RUNS = std::is_integral_v<Sum> ? 1 : 8;
    Sum runs[RUNS] = {}, total = 0;
    int64_t k = 0;
    for (; k + RUNS <= count; k += RUNS) {
        for (int run = 0; run < RUNS; ++run) {
            runs[run] += left[k + run] * right[k + run];
        }
    }
    for (; k < count; ++k) {
        total += left[k] * right[k];
    }
    for (Sum run : runs) {
        total += run;
    }
    return total;
}

template <typename T>
T Saturated(T value)
{
    constexpr T TOP = std::numeric_limits<T>::max();
    return core->keepsNonFinite || std::is_integral_v<T> ? value : value != value ? 0 : std::clamp(value, -TOP, TOP);
}

}  // namespace sim

namespace AscendC {

template <typename Sum, typename T>
void Mmad(const LocalTensor<Sum>& dst, const LocalTensor<T>& left, const LocalTensor<T>& right,
          const MmadParams& params, Where where = {})
{
    using namespace sim;
    constexpr int64_t WIDTH = Lines<T>::WIDTH, SUM_ROW = FRACTAL_ROWS * sizeof(Sum);
    Instruction step("Mmad", PIPE_M, where);
    int64_t m = params.m, n = params.n, k = params.k, tall = Fractals(m), wide = Fractals(n), deep = Fractals(k, WIDTH);
    step.Supports(TypeOf<T>(), AnyOf({I8, F16, BF16, F32}));
    step.Supports(TypeOf<Sum>(), AnyOf({std::is_integral_v<T> ? I32 : F32}));
    step.Place("dst", dst.view, L0C, 1024);
    step.Place("the left matrix", left.view, L0A, FRACTAL);
    step.Place("the right matrix", right.view, L0B, FRACTAL);
    step.Range("the least of m, n and k", std::min({m, n, k}), 1, 4095);
    step.Range("the largest of m, n and k", std::max({m, n, k}), 1, 4095);
    step.Require(!params.kDirectionAlign || !IS_950, "this chip does not support kDirectionAlign");
    step.Require(!params.unitFlag && !params.cmatrixSource, "unitFlag and cmatrixSource are not modelled");

    // A is ZZ on the 910B and NZ on the 950, but a single row lies plainly. B is ZN, and the sums are NZ.
    int64_t rowFractals = params.kDirectionAlign && sizeof(T) == 4 ? 2 * Fractals(k) : deep;
    Lines<T> a = m == 1 ? Lines<T>(step.Read(left.view, 0, deep * BLOCK), 1, k, 0, 1, BLOCK / FRACTAL_ROWS)
                        : Lines<T>(step.Read(left.view, 0, tall * rowFractals * FRACTAL), m, k,
                                   IS_950 ? 1 : rowFractals, IS_950 ? tall : 1);
    Lines<T> b(step.Read(right.view, 0, wide * deep * FRACTAL), n, k, 1, wide);
    step.RequireDefined(a.defined[0], "the left matrix");
    step.RequireDefined(b.defined[0], "the right matrix");
    Bytes sums = step.Write(dst.view, 0, tall * wide * FRACTAL_ROWS * SUM_ROW);
    if (params.cmatrixInitVal) {
        std::memset(sums.defined, 0, tall * wide * FRACTAL_ROWS * SUM_ROW);
    }
    step.RequireDefined(params.cmatrixInitVal || sums.Defined(0, sizeof(Sum)), "the sum so far");
    for (int64_t column = 0; column < n; ++column) {
        for (int64_t row = 0; row < m; ++row) {
            Bytes cell = sums + ((column / FRACTAL_ROWS * tall * FRACTAL_ROWS + row) * SUM_ROW +
                                 column % FRACTAL_ROWS * sizeof(Sum));
            bool defined = a.defined[row] && b.defined[column] && (params.cmatrixInitVal || *cell.defined);
            std::memset(cell.defined, defined, sizeof(Sum));
            if (defined) {
                Sum &sum = *reinterpret_cast<Sum*>(cell.data),
                    product = Dot<Sum>(&a.values[row * k], &b.values[column * k], k);
                sum = Saturated(params.cmatrixInitVal ? product : sum + product);
            }
        }
    }
    // A cycle multiplies two fractals. float32 is assumed to take two.
    step.Cost(tall * wide * deep * FRACTAL_ROWS * FRACTAL_ROWS * WIDTH, tall * wide * deep * (sizeof(T) == 4 ? 2 : 1));
    if ((m / FRACTAL_ROWS) * (n / FRACTAL_ROWS) >= 10) {
        Barrier(PIPE_M);  // the chip orders the next Mmad after one this large
    }
}

template <typename T, typename Sum>
void Fixpipe(const GlobalTensor<T>& dst, const LocalTensor<Sum>& src, const FixpipeParamsV220& params, Where where = {})
{
    using namespace sim;
    constexpr int64_t SUM_ROW = FRACTAL_ROWS * sizeof(Sum);
    Instruction step("Fixpipe", PIPE_FIX, where);
    step.Supports(TypeOf<Sum>(), params.quantPre == NoQuant ? AnyOf({I32, F32}) : AnyOf({F32}));
    step.Supports(TypeOf<T>(), AnyOf({params.quantPre == NoQuant   ? TypeOf<Sum>()
                                      : params.quantPre == F322F16 ? F16
                                                                   : BF16}));
    step.Place("dst", dst.view, GM, 1);
    step.Place("src", src.view, L0C, 64);
    step.Range("nSize", params.nSize, 1, 4095);
    step.Range("mSize", params.mSize, 1, 8192);
    step.Range("dstStride", params.dstStride, params.nSize, UINT32_MAX);
    step.Require(!params.reluEn, "reluEn is not modelled");
    std::vector<Bytes> blocks;
    for (int64_t block = 0; block < Fractals(params.nSize); ++block) {
        blocks.push_back(step.Read(src.view, block * params.srcStride * SUM_ROW, params.mSize * SUM_ROW));
    }
    for (int64_t row = 0; row < params.mSize; ++row) {
        Bytes out = step.Write(dst.view, row * params.dstStride * sizeof(T), params.nSize * sizeof(T));
        for (int64_t column = 0; column < params.nSize; ++column) {
            Bytes cell = blocks[column / FRACTAL_ROWS] + (row * SUM_ROW + column % FRACTAL_ROWS * sizeof(Sum));
            step.RequireDefined(*cell.defined, "src");
            T value = Convert<T>(*reinterpret_cast<Sum*>(cell.data), RoundMode::CAST_RINT, !core->keepsNonFinite);
            Transfer(out + column * sizeof(T), {reinterpret_cast<uint8_t*>(&value), nullptr}, sizeof(T));
        }
        step.Cost(params.nSize * sizeof(T));
    }
}

}  // namespace AscendC
