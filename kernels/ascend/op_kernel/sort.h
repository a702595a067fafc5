// A stable counting sort in which each core owns a range of keys, and route, which is that sort.
#pragma once

#include "arithmetic.h"

namespace moefuse {

constexpr int32_t KEY_BATCH = PATCH / 2;

struct Keys {
    Matrix list;
    int64_t count;
    int32_t top;  // keys are clamped to 0 to top
};

// Finds the keys of a range in order. The vector unit compares, so the scalar unit sees only hits. Uses buffer a.
class KeyScan {
public:
    int32_t place = 0, key = 0;
    int32_t smaller = 0;  // keys below the range, once the scan has ended

    __aicore__ inline KeyScan(VectorCore& core, const Keys& keys, int32_t low, int32_t high)
        : core_(core), keys_(keys), low_(low), high_(high)
    {
    }

    __aicore__ inline bool Next()
    {
        while (hits_ == 0) {
            word_ += LANES;
            if (word_ >= keys_.count) {
                return false;
            }
            if (word_ % KEY_BATCH == 0) {
                CompareBatch();
            }
            int32_t index = word_ % KEY_BATCH / LANES;
            uint64_t real = ~0ULL >> Most(word_ + LANES - keys_.count, 0);
            uint64_t below = As<uint64_t>(core_.Line(0)).GetValue(index) & real;
            hits_ = As<uint64_t>(core_.Line(1)).GetValue(index) & real & ~below;
            smaller += GetBitCount<1>(below);
        }
        place = word_ + GetSFFValue<1>(hits_);
        key = As<int32_t>(core_.a).GetValue(place % KEY_BATCH);
        hits_ &= hits_ - 1;
        return true;
    }

private:
    __aicore__ inline void CompareBatch()
    {
        int64_t count = Least(KEY_BATCH, keys_.count - word_);
        int32_t padded = RoundUp(count, LANES);
        Ints keys = As<int32_t>(core_.a), capped = keys[KEY_BATCH];
        Sync<HardEvent::S_V>();
        Duplicate(keys, 0, padded);
        core_.Load(core_.a, keys_.list.At(0, word_), {1, count});
        Limit(keys, 0, keys_.top, padded);
        for (int32_t line = 0; line < 2; ++line) {
            // The 910B compares integers only for equality.
            Mins(capped, keys, (line == 0 ? low_ : high_) - 1, padded);
            Compare(As<uint8_t>(core_.Line(line)), capped, keys, CMPMODE::EQ, padded);
        }
        Sync<HardEvent::V_S>();
    }

    VectorCore& core_;
    Keys keys_;
    int32_t low_, high_;
    int64_t word_ = -LANES;
    uint64_t hits_ = 0;
};

// Where a sort's int32 results go.
struct Sorted {
    GM_ADDR ends;  // running totals of the first `keyCount` keys
    int64_t keyCount;
    GM_ADDR order;             // the places of the keys, in sorted order
    GM_ADDR tokens = nullptr;  // with a topK: those places divided by it
    int64_t topK = 0;
};

__aicore__ inline void SortByKey(VectorCore& core, const Keys& keys, const Sorted& out)
{
    Ints ends = As<int32_t>(core.b), next = ends[KEY_BATCH], order = As<int32_t>(core.c), tokens = As<int32_t>(core.d);
    Range mine = core.Share(keys.top + 1LL);
    for (int64_t low = mine.begin; low < mine.end; low += KEY_BATCH) {
        int32_t span = Least(KEY_BATCH, mine.end - low);
        Sync<HardEvent::S_V>();
        Duplicate(ends, 0, span);
        Sync<HardEvent::V_S>();
        KeyScan counting(core, keys, low, low + span);
        while (counting.Next()) {
            ends.SetValue(counting.key - low, ends.GetValue(counting.key - low) + 1);
        }
        int32_t total = counting.smaller;
        for (int32_t key = 0; key < span; ++key) {
            total += ends.GetValue(key);
            ends.SetValue(key, total);
        }
        Sync<HardEvent::S_V>();
        if (low < out.keyCount) {
            core.Store(Matrix{out.ends, INT32}.At(0, low), core.b, {1, Least(span, out.keyCount - low)});
        }

        // The range's results are contiguous. Each window of them takes one more scan.
        for (int64_t window = counting.smaller; window < total; window += PATCH) {
            Sync<HardEvent::V_S>();
            for (int32_t key = 0; key < span; ++key) {
                next.SetValue(key, (key == 0 ? counting.smaller : ends.GetValue(key - 1)) - window);
            }
            for (KeyScan scan(core, keys, low, low + span); scan.Next();) {
                int32_t at = next.GetValue(scan.key - low);
                next.SetValue(scan.key - low, at + 1);
                if (at >= 0 && at < PATCH) {
                    order.SetValue(at, scan.place);
                    tokens.SetValue(at, scan.place / Most(out.topK, 1));
                }
            }
            Sync<HardEvent::S_V>();
            Extent size{1, Least(PATCH, total - window)};
            core.Store(Matrix{out.order, INT32}.At(0, window), core.c, size);
            if (out.topK > 0) {
                core.Store(Matrix{out.tokens, INT32}.At(0, window), core.d, size);
            }
        }
    }
}

__aicore__ inline void RouteKernel(GM_ADDR ids, GM_ADDR groupList, GM_ADDR tokens, GM_ADDR order, GM_ADDR, TPipe& pipe,
                                   const TilingData& tiling)
{
    VectorCore core(pipe, tiling);
    // An id equal to the number of experts is a choice to skip. It sorts last.
    Keys keys{{ids, tiling.indexType}, tiling.rows, static_cast<int32_t>(tiling.groups)};
    SortByKey(core, keys, {groupList, tiling.groups, order, tokens, tiling.topK});
}

}  // namespace moefuse
