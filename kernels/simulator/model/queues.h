// TPipe, TBuf and TQue. A queue hands each of its buffers from the pipe that fills it to the one that empties it, and
// back.
#pragma once

#include "sync.h"

namespace sim {

inline View Allocate(AscendC::TPosition position, int64_t size, const Where& where)
{
    Buffer buffer = BufferAt(position);
    View view = LocalView(buffer, core->allocated[buffer], (size + BLOCK - 1) / BLOCK * BLOCK, where);
    core->allocated[buffer] = view.end;
    return view;
}

class Queue {
public:
    Queue(AscendC::TPosition position, int depth) : position_(position), depth_(depth)
    {
        constexpr pipe_t FILLERS[] = {PIPE_S, PIPE_MTE2, PIPE_MTE1, PIPE_MTE2, PIPE_MTE1,
                                      PIPE_M, PIPE_MTE2, PIPE_V,    PIPE_V};
        constexpr pipe_t EMPTIERS[] = {PIPE_S,   PIPE_MTE1, PIPE_M,    PIPE_MTE1, PIPE_M,
                                       PIPE_FIX, PIPE_V,    PIPE_MTE3, PIPE_V};
        filler_ = FILLERS[static_cast<int>(position)];
        emptier_ = EMPTIERS[static_cast<int>(position)];
    }

    void Init(int count, int64_t size, const Where& where)
    {
        Instruction step("InitBuffer", PIPE_S, where);
        step.Require(count_ == 0, "the queue has its buffers already");
        step.Range("the number of buffers between these two pipes", core->queueEvents[filler_][emptier_] += count, 1,
                   EVENT_IDS);
        for (; count_ < count; ++count_) {
            views_[count_] = Allocate(position_, size, where);
            views_[count_].slot = &core->slots.emplace_back();
        }
    }

    View Take(const Where& where)
    {
        for (int tried = 0; tried < count_; ++tried) {
            View view = views_[turn_++ % count_];
            if (view.slot->state == Slot::FREE) {
                view.lease = ++view.slot->lease;
                return Receive(view, filler_, where);
            }
        }
        Fail(where, "AllocTensor: the queue has no free buffer");
    }

    void Push(const View& view, const Where& where)
    {
        if (pushed_ - popped_ >= depth_) {
            Fail(where, "EnQue: the queue is full at its depth of ", depth_);
        }
        Hand("EnQue", view, filler_, Slot::QUEUED, where);
        waiting_[pushed_++ % EVENT_IDS] = view;
    }

    View Pop(const Where& where)
    {
        if (pushed_ == popped_) {
            Fail(where, "DeQue: the queue is empty");
        }
        return Receive(waiting_[popped_++ % EVENT_IDS], emptier_, where);
    }

    void Free(const View& view, const Where& where) { Hand("FreeTensor", view, emptier_, Slot::FREE, where); }

private:
    void Hand(const char* name, const View& view, pipe_t from, Slot::State state, const Where& where)
    {
        Instruction step(name, from, where);
        auto owns = [&](const View& own) { return own.slot == view.slot; };
        step.Require(std::any_of(views_, views_ + count_, owns), "the tensor is not from this queue");
        step.Place("the tensor", view, view.buffer, 1);
        view.slot->state = state;
        view.slot->signal = {core->After(from), where};
    }

    static View Receive(const View& view, pipe_t pipe, const Where& where)
    {
        core->Await(pipe, view.slot->signal.clock);
        view.slot->state = Slot::HELD;
        view.slot->signal.where = where;
        return view;
    }

    AscendC::TPosition position_;
    pipe_t filler_, emptier_;
    int64_t depth_, count_ = 0, turn_ = 0, pushed_ = 0, popped_ = 0;
    View views_[EVENT_IDS], waiting_[EVENT_IDS];
};

}  // namespace sim

namespace AscendC {

template <TPosition position, int32_t depth>
class TQue {
public:
    sim::Queue queue{position, depth};

    template <typename T>
    LocalTensor<T> AllocTensor(Where where = {})
    {
        return LocalTensor<T>(queue.Take(where));
    }
    template <typename T>
    void EnQue(const LocalTensor<T>& tensor, Where where = {})
    {
        queue.Push(tensor.view, where);
    }
    template <typename T>
    LocalTensor<T> DeQue(Where where = {})
    {
        return LocalTensor<T>(queue.Pop(where));
    }
    template <typename T>
    void FreeTensor(LocalTensor<T>& tensor, Where where = {})
    {
        queue.Free(tensor.view, where);
    }
};

template <TPosition position>
class TBuf {
public:
    sim::View view;

    template <typename T>
    LocalTensor<T> Get()
    {
        return LocalTensor<T>(view);
    }
};

class TPipe {
public:
    template <TPosition position, int32_t depth>
    void InitBuffer(TQue<position, depth>& queue, uint8_t count, uint32_t size, Where where = {})
    {
        queue.queue.Init(count, size, where);
    }
    template <TPosition position>
    void InitBuffer(TBuf<position>& buffer, uint32_t size, Where where = {})
    {
        buffer.view = sim::Allocate(position, size, where);
    }
    TEventID FetchEventID(HardEvent) { return 0; }
};

}  // namespace AscendC

inline AscendC::TPipe* GetTPipePtr()
{
    static AscendC::TPipe pipe;  // its state is the current core's
    return &pipe;
}
