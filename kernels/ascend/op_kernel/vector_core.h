// A vector core's buffers, and its ways of moving patches of a matrix in and out.
// Vector instructions need no barriers between them: the compiler's automatic synchronisation adds those.
#pragma once

#include "common.h"

namespace moefuse {

using Floats = LocalTensor<float>;
using Ints = LocalTensor<int32_t>;

// The size of a patch. On the chip its rows are padded, so that they start on a block in every dtype.
struct Extent {
    int64_t rows = 0, columns = 0;

    __aicore__ inline int64_t Pitch() const { return RoundUp(columns, BLOCK); }
    __aicore__ inline int32_t Count() const { return (rows - 1) * Pitch() + columns; }
};

struct Range {
    int64_t begin, end;
};

class VectorCore {
public:
    Floats a, b, c, d;  // PATCH values each

    __aicore__ inline VectorCore(TPipe& pipe, const TilingData& tiling) : cores_(tiling.vectorCores)
    {
        pipe.InitBuffer(in_, QUEUE_BUFFERS, PATCH * sizeof(float));
        pipe.InitBuffer(out_, QUEUE_BUFFERS, PATCH * sizeof(float));
        pipe.InitBuffer(work_, (WORK_BUFFERS * PATCH + LINES * LINE) * sizeof(float));
        a = work_.Get<float>();
        b = a[PATCH];
        c = b[PATCH];
        d = c[PATCH];
    }

    static constexpr int32_t FREE_LINES = 8;
    __aicore__ inline Floats Line(int32_t index) const { return d[PATCH + index * LINE]; }
    // A block for each of a patch's rows.
    __aicore__ inline Floats RowBlocks() const { return Line(FREE_LINES); }

    __aicore__ inline int64_t Cores() const { return cores_; }
    __aicore__ inline Range Share(int64_t count) const
    {
        return {count * GetBlockIdx() / cores_, count * (GetBlockIdx() + 1) / cores_};
    }

    // Floats arrive as float32 and integers as int32. At most PATCH / 2 values of int64.
    __aicore__ inline void Load(const Floats& dst, const Matrix& src, const Extent& size)
    {
        LocalTensor<uint8_t> raw = Fetch(src, size);
        int32_t count = size.Count();
        if (src.type == FLOAT16) {
            Cast(dst, As<half>(raw), RoundMode::CAST_NONE, count);
        } else if (src.type == BFLOAT16) {
            Cast(dst, As<bfloat16_t>(raw), RoundMode::CAST_NONE, count);
        } else if (src.type == INT64) {
            Cast(As<int32_t>(dst), As<int64_t>(raw), RoundMode::CAST_NONE, count);
        } else {
            Adds(As<int32_t>(dst), As<int32_t>(raw), 0, count);
        }
        Release(raw);
    }

    // Rounds float32 values to the matrix's dtype, or stores int32 values as they are. Storing int8 spoils src.
    __aicore__ inline void Store(const Matrix& dst, const Floats& src, const Extent& size)
    {
        LocalTensor<uint8_t> raw = Claim();
        int32_t count = size.Count();
        if (dst.type == FLOAT16) {
            Cast(As<half>(raw), src, RoundMode::CAST_RINT, count);
        } else if (dst.type == BFLOAT16) {
            Cast(As<bfloat16_t>(raw), src, RoundMode::CAST_RINT, count);
        } else if (dst.type == INT8) {
            // Only half casts to int8. Going there by way of an integer avoids rounding twice.
            Cast(As<int16_t>(raw), src, RoundMode::CAST_RINT, count);
            Cast(As<half>(src), As<int16_t>(raw), RoundMode::CAST_RINT, count);
            Cast(As<int8_t>(raw), As<half>(src), RoundMode::CAST_RINT, count);
        } else {
            Adds(As<int32_t>(raw), As<int32_t>(src), 0, count);
        }
        Send(dst, raw, size);
    }

    // Moves up to 4 * PATCH bytes as they are. If dst's rows are wider, up to their next block, zeros fill them.
    __aicore__ inline void Move(const Matrix& dst, const Matrix& src, const Extent& size, int64_t dstColumns)
    {
        LocalTensor<uint8_t> from = Fetch(src, size), to = Claim();
        int32_t pairs = Parts(Bytes(src.type, (size.rows - 1) * size.Pitch() + dstColumns), 2);
        Adds(As<int16_t>(to), As<int16_t>(from), static_cast<int16_t>(0), pairs);
        Release(from);
        Send(dst, to, {size.rows, dstColumns});
    }

    __aicore__ inline void Zero(GM_ADDR data, int64_t bytes)
    {
        for (int64_t at = 0; at < bytes; at += PATCH * sizeof(float)) {
            int64_t count = Least(bytes - at, PATCH * sizeof(float));
            LocalTensor<uint8_t> raw = Claim();
            Duplicate(As<int32_t>(raw), 0, Parts(count, sizeof(int32_t)));
            Send({data + at, UINT8}, raw, {1, count});
        }
    }

    // This core's share of clearing the rows that belong to no group.
    __aicore__ inline void ZeroRows(const Matrix& matrix, int64_t first, int64_t rows)
    {
        Range mine = Share(Bytes(matrix.type, (rows - first) * matrix.stride));
        Zero(matrix.At(first, 0).data + mine.begin, mine.end - mine.begin);
    }

    __aicore__ inline LocalTensor<uint8_t> Fetch(const Matrix& src, const Extent& size)
    {
        LocalTensor<uint8_t> raw = in_.AllocTensor<uint8_t>();
        DataCopyExtParams copy = Layout(src, size, true);
        DataCopyPadExtParams<uint8_t> zeros{true, 0, static_cast<uint8_t>(-copy.blockLen % BLOCK), 0};
        DataCopyPad(raw, Global<uint8_t>(src.data), copy, zeros);
        in_.EnQue(raw);
        return in_.DeQue<uint8_t>();
    }
    __aicore__ inline void Release(LocalTensor<uint8_t>& raw) { in_.FreeTensor(raw); }

    __aicore__ inline LocalTensor<uint8_t> Claim() { return out_.AllocTensor<uint8_t>(); }
    __aicore__ inline void Send(const Matrix& dst, const LocalTensor<uint8_t>& claimed, const Extent& size)
    {
        out_.EnQue(claimed);
        LocalTensor<uint8_t> raw = out_.DeQue<uint8_t>();
        DataCopyPad(Global<uint8_t>(dst.data), raw, Layout(dst, size, false));
        out_.FreeTensor(raw);
    }

private:
    __aicore__ inline DataCopyExtParams Layout(const Matrix& matrix, const Extent& size, bool inwards) const
    {
        int64_t bytes = Bytes(matrix.type, size.columns);
        int64_t globalGap = size.rows > 1 ? Bytes(matrix.type, matrix.stride) - bytes : 0;
        int64_t localGap = (Bytes(matrix.type, size.Pitch()) - bytes) / BLOCK;
        DataCopyExtParams copy;
        copy.blockCount = size.rows;
        copy.blockLen = bytes;
        copy.srcStride = inwards ? globalGap : localGap;
        copy.dstStride = inwards ? localGap : globalGap;
        return copy;
    }

    int64_t cores_;
    TQue<TPosition::VECIN, 1> in_;
    TQue<TPosition::VECOUT, 1> out_;
    TBuf<TPosition::VECCALC> work_;
};

// This core's share of a matrix, in patches that are whole rows or a part of one row.
class Patches {
public:
    int64_t row = 0, column = 0;
    Extent size;

    __aicore__ inline Patches(const VectorCore& core, int64_t rows, int64_t columns, int64_t mostRows = PATCH)
        : rows_(rows), columns_(columns), across_(Parts(columns, PATCH))
    {
        height_ = Within(Least(PATCH / RoundUp(Most(columns, 1), BLOCK), Parts(rows, core.Cores())), 1, mostRows);
        left_ = core.Share(Parts(rows, height_) * across_);
    }

    __aicore__ inline bool Next()
    {
        if (left_.begin == left_.end) {
            return false;
        }
        row = left_.begin / across_ * height_;
        column = left_.begin++ % across_ * PATCH;
        size = {Least(height_, rows_ - row), Least(PATCH, columns_ - column)};
        return true;
    }

private:
    int64_t rows_, columns_, across_, height_;
    Range left_;
};

}  // namespace moefuse
