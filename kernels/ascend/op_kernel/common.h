// Arithmetic on sizes, views of global memory and synchronisation.
#pragma once

#include "kernel_operator.h"
#include "tiling_data.h"

namespace moefuse {

using namespace AscendC;

constexpr int32_t BLOCK = 32;  // bytes; the unit of every on-chip address

__aicore__ inline int64_t Least(int64_t a, int64_t b) { return a < b ? a : b; }
__aicore__ inline int64_t Most(int64_t a, int64_t b) { return a > b ? a : b; }
__aicore__ inline int64_t Within(int64_t value, int64_t low, int64_t high) { return Least(Most(value, low), high); }
__aicore__ inline int64_t Parts(int64_t count, int64_t size) { return (count + size - 1) / size; }
__aicore__ inline int64_t RoundUp(int64_t count, int64_t size) { return Parts(count, size) * size; }

__aicore__ inline int64_t Bytes(int32_t type, int64_t count)
{
    if (type == E2M1 || type == E1M2) {
        return count / 2;
    }
    return count * (type == INT64                         ? 8
                    : type == INT32 || type == FLOAT32    ? 4
                    : type == FLOAT16 || type == BFLOAT16 ? 2
                                                          : 1);
}

template <typename T>
__aicore__ inline GlobalTensor<T> Global(GM_ADDR address)
{
    GlobalTensor<T> tensor;
    tensor.SetGlobalBuffer(reinterpret_cast<__gm__ T*>(address));
    return tensor;
}

template <typename T, typename U>
__aicore__ inline LocalTensor<T> As(const LocalTensor<U>& tensor)
{
    return tensor.template ReinterpretCast<T>();
}

// Rows of values in global memory. A list is a matrix of one row.
struct Matrix {
    GM_ADDR data = nullptr;
    int32_t type = ABSENT;
    int64_t stride = 0;

    __aicore__ inline bool Given() const { return type != ABSENT; }
    __aicore__ inline Matrix At(int64_t row, int64_t column) const
    {
        return {data + Bytes(type, row * stride + column), type, stride};
    }
    __aicore__ inline float Float(int64_t index) const { return Global<float>(data).GetValue(index); }
    // Clamped, so that no value from a caller can lead out of bounds.
    __aicore__ inline int64_t Index(int64_t index, int64_t low, int64_t high) const
    {
        int64_t value = type == INT64 ? Global<int64_t>(data).GetValue(index) : Global<int32_t>(data).GetValue(index);
        return Within(value, low, high);
    }
};

// Walks a group list. Without one, all rows are one group.
struct Groups {
    Matrix list;
    int64_t count = 0, rows = 0;
    bool counts = false;
    int64_t index = -1, begin = 0, end = 0;

    __aicore__ inline bool Next()
    {
        if (index + 1 >= count) {
            return false;
        }
        ++index;
        begin = end;
        end = !list.Given() ? rows
              : counts      ? begin + list.Index(index, 0, rows - begin)
                            : list.Index(index, begin, rows);
        return true;
    }
    // Moves on to the group that holds a row.
    __aicore__ inline int64_t Seek(int64_t row)
    {
        while (end <= row && Next()) {
        }
        return index;
    }
    __aicore__ inline int64_t Total() const
    {
        Groups rest = *this;
        rest.Seek(rows);
        return rest.end;
    }
};

__aicore__ inline Groups GroupsOf(GM_ADDR list, const TilingData& tiling)
{
    return {{list, tiling.groupType}, tiling.groups, tiling.rows, tiling.counts != 0};
}

template <HardEvent event>
__aicore__ inline void Sync()
{
    TEventID id = GetTPipePtr()->FetchEventID(event);
    SetFlag<event>(id);
    WaitFlag<event>(id);
}

// After it, every core can read what any core wrote before it, through its scalar unit too.
template <bool vectorCoresOnly = true>
__aicore__ inline void Rendezvous(GM_ADDR workspace)
{
    SyncAll<vectorCoresOnly>();
    DataCacheCleanAndInvalid<uint8_t, CacheLine::ENTIRE_DATA_CACHE>(Global<uint8_t>(workspace));
}

// While it lives, Inf and NaN pass through the Cube and through casts. The switch outlasts a kernel.
class KeepNonFinite {
public:
    __aicore__ inline KeepNonFinite() : before_(GetCtrlSpr<BIT, BIT>()) { SetCtrlSpr<BIT, BIT>(1); }
    __aicore__ inline ~KeepNonFinite()
    {
        PipeBarrier<PIPE_ALL>();
        SetCtrlSpr<BIT, BIT>(before_);
    }

private:
    static constexpr int8_t BIT = 48;
    int64_t before_;
};

}  // namespace moefuse
