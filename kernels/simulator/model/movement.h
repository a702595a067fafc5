// Copies between global memory and the chip.
#pragma once

#include "tensors.h"

namespace AscendC {

struct DataCopyExtParams {
    uint16_t blockCount = 0;
    uint32_t blockLen = 0, srcStride = 0, dstStride = 0, rsv = 0;
};

template <typename T>
struct DataCopyPadExtParams {
    bool isPad = false;
    uint8_t leftPadding = 0, rightPadding = 0;
    T paddingValue{};
};

struct Nd2NzParams {
    uint16_t ndNum, nValue, dValue, srcNdMatrixStride, srcDValue, dstNzC0Stride, dstNzNStride, dstNzMatrixStride;

    Nd2NzParams(uint16_t matrices = 0, uint16_t n = 0, uint16_t d = 0, uint16_t srcMatrix = 0, uint16_t srcD = 0,
                uint16_t dstC0 = 0, uint16_t dstN = 0, uint16_t dstMatrix = 0)
        : ndNum(matrices), nValue(n), dValue(d), srcNdMatrixStride(srcMatrix), srcDValue(srcD), dstNzC0Stride(dstC0),
          dstNzNStride(dstN), dstNzMatrixStride(dstMatrix)
    {
    }
};

}  // namespace AscendC

namespace sim {

constexpr Types PLAIN_TYPES = AnyOf({I8, U8, I16, U16, I32, U32, I64, U64, F16, BF16, F32});

// Checks the two ends of a copy. The on-chip one is the buffer that the kind of core has.
inline Instruction Copying(const char* name, const View& dst, const View& src, Type type, const Where& where)
{
    bool inwards = src.buffer == GM;
    Instruction step(name, inwards ? PIPE_MTE2 : PIPE_MTE3, where);
    step.Supports(type, PLAIN_TYPES);
    step.Place(inwards ? "dst" : "src", inwards ? dst : src, core->cube ? L1 : UB, BLOCK);
    step.Place(inwards ? "src" : "dst", inwards ? src : dst, GM, 1);
    return step;
}

inline void CopyRun(const Instruction& step, const View& dst, int64_t to, const View& src, int64_t from, int64_t count)
{
    Bytes source = step.Read(src, from, count);
    // Padding may be read from global memory too, but not a run that is nothing else.
    step.RequireDefined(
        dst.buffer == GM ? source.Defined(0, count) : !source.defined || std::memchr(source.defined, 1, count), "src");
    Transfer(step.Write(dst, to, count), source, count);
    step.Cost(count);
}

inline void CopyWhole(const View& dst, const View& src, Type type, int64_t bytes, const Where& where)
{
    Instruction step = Copying("DataCopy", dst, src, type, where);
    step.Require(bytes % BLOCK == 0, "its ", bytes, " bytes are not 32-byte aligned, so the rest would be dropped");
    step.Range("the number of blocks", bytes / BLOCK, 1, 65535);
    CopyRun(step, dst, 0, src, 0, bytes);
}

struct Padding {
    int64_t left = 0, right = 0;  // bytes
    const void* value = nullptr;  // else the padding holds anything
};

inline void CopyPadded(const View& dst, const View& src, Type type, const AscendC::DataCopyExtParams& copy,
                       const Padding& padding, const Where& where)
{
    Instruction step = Copying("DataCopyPad", dst, src, type, where);
    bool inwards = src.buffer == GM;
    int64_t size = FORMATS[type].bits / 8, length = copy.blockLen, localGap = inwards ? copy.dstStride : copy.srcStride;
    step.Range("blockCount", copy.blockCount, 0, 4095);
    step.Range("blockLen", length, 0, 2097151);
    step.Range("the stride on the chip", localGap, 0, 65535);
    step.Range("the padding in bytes", std::max(padding.left, padding.right), 0, BLOCK);
    step.Require(length % size == 0, "blockLen is no whole number of elements");
    int64_t padded = (padding.left + length + padding.right + BLOCK - 1) / BLOCK * BLOCK;
    for (int64_t row = 0; row < copy.blockCount && length > 0; ++row) {
        int64_t local = row * (padded + localGap * BLOCK),
                global = row * (length + (inwards ? copy.srcStride : copy.dstStride));
        if (!inwards) {
            CopyRun(step, dst, global, src, local, length);
            continue;
        }
        if (padded > length) {
            Bytes whole = step.Write(dst, local, padded);
            bool filled = padding.value && padding.left + padding.right > 0;
            for (int64_t at = 0; at < padded && filled; at += size) {
                std::memcpy(whole.data + at, padding.value, size);
            }
            std::memset(whole.defined, filled, padded);
        }
        CopyRun(step, dst, local + padding.left, src, global, length);
    }
}

// Cuts rows into blocks, padding the last with zeros, and stores the blocks of one column together.
inline void CopyToFractals(const View& dst, const View& src, Type type, const AscendC::Nd2NzParams& copy,
                           const Where& where)
{
    Instruction step = Copying("DataCopy (ND to NZ)", dst, src, type, where);
    step.Require(core->cube, "only a Cube core converts to NZ");
    step.Range("ndNum", copy.ndNum, 0, 4095);
    step.Range("nValue", copy.nValue, 0, 16384);
    step.Range("srcDValue", copy.srcDValue, 1, 65535);
    step.Range("dstNzC0Stride", copy.dstNzC0Stride, 1, 16384);
    step.Range("dstNzNStride", copy.dstNzNStride, 1, 1);  // all that is modelled
    step.Range("dstNzMatrixStride", copy.dstNzMatrixStride, 0, 16384);
    int64_t size = FORMATS[type].bits / 8, length = copy.dValue * size;
    step.Require(length <= BLOCK || copy.nValue <= copy.dstNzC0Stride,
                 "its fractals overlap: dstNzC0Stride is below nValue");
    for (int64_t matrix = 0; matrix < copy.ndNum; ++matrix) {
        std::vector<Bytes> rows;
        for (int64_t row = 0; row < copy.nValue; ++row) {
            rows.push_back(step.Read(src, (matrix * copy.srcNdMatrixStride + row * copy.srcDValue) * size, length));
            step.RequireDefined(rows.back().Defined(0, length), "src");
        }
        for (int64_t at = 0; at < length; at += BLOCK) {
            Bytes column =
                step.Write(dst, matrix * copy.dstNzMatrixStride * size + at * copy.dstNzC0Stride, rows.size() * BLOCK);
            std::memset(column.data, 0, rows.size() * BLOCK);
            std::memset(column.defined, 1, rows.size() * BLOCK);
            for (size_t row = 0; row < rows.size(); ++row) {
                std::memcpy(column.data + row * BLOCK, rows[row].data + at, std::min<int64_t>(BLOCK, length - at));
            }
        }
        step.Cost(length * copy.nValue);
    }
}

}  // namespace sim

namespace AscendC {

template <typename T>
void DataCopy(const LocalTensor<T>& dst, const GlobalTensor<T>& src, uint32_t count, Where where = {})
{
    sim::CopyWhole(dst.view, src.view, sim::TypeOf<T>(), count * sizeof(T), where);
}

template <typename T>
void DataCopy(const GlobalTensor<T>& dst, const LocalTensor<T>& src, uint32_t count, Where where = {})
{
    sim::CopyWhole(dst.view, src.view, sim::TypeOf<T>(), count * sizeof(T), where);
}

template <typename T>
void DataCopy(const LocalTensor<T>& dst, const GlobalTensor<T>& src, const Nd2NzParams& params, Where where = {})
{
    sim::CopyToFractals(dst.view, src.view, sim::TypeOf<T>(), params, where);
}

template <typename T>
void DataCopyPad(const LocalTensor<T>& dst, const GlobalTensor<T>& src, const DataCopyExtParams& params,
                 const DataCopyPadExtParams<T>& pad, Where where = {})
{
    constexpr int64_t SIZE = sizeof(T);
    sim::Padding padding{pad.leftPadding * SIZE, pad.rightPadding * SIZE, pad.isPad ? &pad.paddingValue : nullptr};
    sim::CopyPadded(dst.view, src.view, sim::TypeOf<T>(), params, padding, where);
}

template <typename T>
void DataCopyPad(const GlobalTensor<T>& dst, const LocalTensor<T>& src, const DataCopyExtParams& params,
                 Where where = {})
{
    sim::CopyPadded(dst.view, src.view, sim::TypeOf<T>(), params, {}, where);
}

}  // namespace AscendC
