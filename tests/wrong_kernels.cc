// Kernels that each break one rule of the chip when `wrong` is set, on the line whose comment gives the message.
#include "kernel_operator.h"

using namespace AscendC;

namespace {

constexpr int COUNT = 256, BYTES = COUNT * 4;
using Body = void (*)(bool wrong, GlobalTensor<float> in, GlobalTensor<float> out);
std::map<std::string, std::pair<KernelMetaType, Body>> kernels;

#define KERNEL(NAME, TYPE)                                                             \
    void NAME(bool wrong, GlobalTensor<float> in, GlobalTensor<float> out);            \
    const bool NAME##_listed = kernels.insert({#NAME, {KERNEL_TYPE_##TYPE, NAME}}).second; \
    void NAME(bool wrong, GlobalTensor<float> in, GlobalTensor<float> out)

template <HardEvent event>
void Sync()
{
    SetFlag<event>(0);
    WaitFlag<event>(0);
}

template <typename T = float>
LocalTensor<T> Unified(int index)
{
    return {TPosition::VECCALC, static_cast<uint32_t>(index * BYTES), BYTES / sizeof(T)};
}

template <typename T = float>
LocalTensor<T> Filled(int index)
{
    Duplicate(Unified<int32_t>(index), 0, COUNT);
    return Unified<T>(index);
}

// A 16 by 16 matrix as two fractals in L1.
LocalTensor<float> Staged(const GlobalTensor<float>& in)
{
    LocalTensor<float> staged(TPosition::A1, 0, COUNT);
    DataCopy(staged, in, Nd2NzParams(1, 16, 16, 0, 16, 16, 1, 0));
    Sync<HardEvent::MTE2_MTE1>();
    return staged;
}

struct Operands {
    LocalTensor<float> a{TPosition::A2, 0, COUNT}, b{TPosition::B2, 0, COUNT}, sums{TPosition::CO1, 0, COUNT};

    explicit Operands(const GlobalTensor<float>& in)
    {
        LocalTensor<float> staged = Staged(in);
        LoadData(a, staged, LoadData2DParams(0, 2, 1));
        LoadData(b, staged, LoadData2DParams(0, 2, 1));
        Sync<HardEvent::MTE1_M>();
    }
};

struct Queue : TQue<TPosition::VECIN, 1> {
    explicit Queue(int buffers) { TPipe().InitBuffer(*this, buffers, BYTES); }
};

KERNEL(unified_buffer_capacity, AIV_ONLY)
{
    TBuf<TPosition::VECCALC> buffer;
    TPipe().InitBuffer(buffer, sim::CAPACITIES[sim::UB] + wrong);  // UB overflows
}

KERNEL(l0_capacity, AIC_ONLY)
{
    TQue<TPosition::B2, 1> queue;
    TPipe().InitBuffer(queue, wrong ? 3 : 2, 32 << 10);  // L0B overflows
}

KERNEL(buffer_of_the_other_core, AIC_ONLY)
{
    LocalTensor<float>(wrong ? TPosition::VECIN : TPosition::A1, 0, COUNT);  // this kind of core has no UB
}

KERNEL(unaligned_start, AIV_ONLY)
{
    Duplicate(Unified(0)[wrong ? 4 : 8], 1.0f, 8);  // not 32-byte aligned
}

KERNEL(unaligned_length, AIV_ONLY)
{
    DataCopy(Unified(0), in, wrong ? 12 : 16);  // the rest would be dropped
}

KERNEL(mask_range, AIV_ONLY)
{
    auto x = Filled(0);
    Add(x, x, x, 64 + wrong, 1, {1, 1, 1, 8, 8, 8});  // mask is 65, outside 1 to 64
}

KERNEL(block_count_range, AIV_ONLY)
{
    DataCopyPad(Unified(0), in, {static_cast<uint16_t>(4095 + wrong), 0, 0, 0, 0}, {});  // blockCount is 4096
}

KERNEL(exp_of_bfloat16, AIV_ONLY)
{
    auto narrow = Filled<bfloat16_t>(0);
    auto wide = Filled(1);
    wrong ? Exp(narrow, narrow, COUNT) : Exp(wide, wide, COUNT);  // does not support bfloat16_t
}

KERNEL(fp8_on_the_910b, AIV_ONLY)
{
    if (wrong) {
        Cast(Unified<fp8_e4m3fn_t>(1), Filled(0), RoundMode::CAST_RINT, COUNT);  // 910b: not support float to fp8
    }
}

KERNEL(float_to_fp4, AIV_ONLY)
{
    auto codes = Unified<fp4x2_e2m1_t>(1);
    Cast(codes, Filled<bfloat16_t>(0), RoundMode::CAST_RINT, COUNT);
    if (wrong) {
        Cast(codes, Filled(0), RoundMode::CAST_RINT, COUNT);  // 950: does not support float to fp4x2_e2m1_t
    }
}

KERNEL(partial_overlap, AIV_ONLY)
{
    auto x = Filled(0);
    Adds(x[wrong ? 8 : 64], x, 1.0f, 64);  // overlap in part
}

KERNEL(overlapping_fractals, AIC_ONLY)
{
    LocalTensor<float> staged(TPosition::A1, 0, COUNT);
    DataCopy(staged, in, Nd2NzParams(1, 16, 16, 0, 16, wrong ? 8 : 16, 1, 0));  // its fractals overlap
}

KERNEL(load_inside_a_fractal, AIC_ONLY)
{
    LocalTensor<float> a(TPosition::A2, 0, COUNT);
    LoadData(a[wrong ? 64 : 128], Staged(in), LoadData2DParams(0, 1, 1));  // not 512-byte aligned
}

KERNEL(swapped_matrices, AIC_ONLY)
{
    Operands each(in);
    Mmad(each.sums, wrong ? each.b : each.a, each.b, {16, 16, 16});  // the left matrix is in L0B, not in L0A
}

KERNEL(fractal_never_loaded, AIC_ONLY)
{
    LocalTensor<float> a(TPosition::A2, BYTES, COUNT);
    Operands each(in);
    LoadData(a, LocalTensor<float>(TPosition::A1, 0, COUNT), LoadData2DParams(0, wrong ? 1 : 2, 1));
    Sync<HardEvent::MTE1_M>();
    Mmad(each.sums, a, each.b, {16, 16, 16});  // the left matrix is unwritten memory
}

KERNEL(read_past_a_tensor, AIV_ONLY)
{
    DataCopy(Unified(0), in[wrong], COUNT);  // out of bounds: it reads bytes 4 to 1028
}

KERNEL(write_past_a_buffer, AIV_ONLY)
{
    Duplicate(Unified(0), 1.0f, COUNT + wrong);  // out of bounds: it writes bytes 0 to 1028
}

KERNEL(write_to_an_input, AIV_ONLY)
{
    auto x = Filled(0);
    Sync<HardEvent::V_MTE3>();
    DataCopy(wrong ? in : out, x, COUNT);  // it writes to the input
}

KERNEL(unwritten_operand, AIV_ONLY)
{
    auto x = Filled(0);
    Add(x, x, Unified(wrong), COUNT);  // src1 is unwritten memory
}

KERNEL(unwritten_bytes_leave_the_chip, AIV_ONLY)
{
    auto x = Unified(0);
    Duplicate(x, 1.0f, COUNT - wrong);
    Adds(x, x, 1.0f, COUNT);
    Sync<HardEvent::V_MTE3>();
    DataCopy(out, x, COUNT);  // or was computed from some
}

KERNEL(sum_never_started, AIC_ONLY)
{
    Operands each(in);
    Mmad(each.sums, each.a, each.b, {16, 16, 16, 0, false, !wrong});  // the sum so far is unwritten
}

KERNEL(queue_exhausted, AIV_ONLY)
{
    Queue queue(wrong ? 1 : 2);
    auto first = queue.AllocTensor<float>();
    auto second = queue.AllocTensor<float>();  // the queue has no free buffer
    queue.FreeTensor(first);
    queue.FreeTensor(second);
}

KERNEL(queue_empty, AIV_ONLY)
{
    Queue queue(1);
    if (!wrong) {
        queue.EnQue(queue.AllocTensor<float>());
    }
    auto x = queue.DeQue<float>();  // the queue is empty
    queue.FreeTensor(x);
}

KERNEL(queue_full, AIV_ONLY)
{
    Queue queue(2);
    for (int turn = 0; turn <= wrong; ++turn) {
        queue.EnQue(queue.AllocTensor<float>());  // the queue is full
    }
    auto x = queue.DeQue<float>();
    queue.FreeTensor(x);
}

KERNEL(used_after_free, AIV_ONLY)
{
    Queue queue(1);
    auto x = queue.AllocTensor<float>();
    queue.FreeTensor(x);
    DataCopy(wrong ? x : Unified(1), in, COUNT);  // dst was freed
}

KERNEL(never_freed, AIV_ONLY)
{
    Queue queue(1);
    auto x = queue.AllocTensor<float>();  // never freed
    if (!wrong) {
        queue.FreeTensor(x);
    }
}

KERNEL(read_before_the_load_ends, AIV_ONLY)
{
    auto x = Unified(0);
    DataCopy(x, in, COUNT);
    wrong ? Sync<HardEvent::V_MTE2>() : Sync<HardEvent::MTE2_V>();
    Abs(x, x, COUNT);  // missing synchronisation: V reads what MTE2 of vector core 0 writes
}

KERNEL(overwritten_before_the_store_ends, AIV_ONLY)
{
    auto x = Filled(0);
    Sync<HardEvent::V_MTE3>();
    DataCopy(out, x, COUNT);
    wrong ? Sync<HardEvent::MTE3_V>() : Sync<HardEvent::MTE3_MTE2>();
    DataCopy(x, in, COUNT);  // missing synchronisation: MTE2 writes what
}

KERNEL(small_products_unordered, AIC_ONLY)
{
    Operands each(in);
    Mmad(each.sums, each.a, each.b, {16, 16, 16});
    wrong ? PipeBarrier<PIPE_MTE1>() : PipeBarrier<PIPE_M>();
    Mmad(each.sums, each.a, each.b, {16, 16, 16, 0, false, false});  // missing synchronisation: M writes what M
}

KERNEL(read_before_another_core_wrote, MIX_AIC_1_2)
{
    if ASCEND_IS_AIC {
        Operands each(in);
        Mmad(each.sums, each.a, each.b, {16, 16, 16});
        Sync<HardEvent::M_FIX>();
        Fixpipe(out, each.sums, FixpipeParamsV220(16, 16, 16, 16));
        wrong ? CrossCoreSetFlag<2, PIPE_M>(0) : CrossCoreSetFlag<2, PIPE_FIX>(0);
    } else {
        CrossCoreWaitFlag(0);
        DataCopy(Unified(0), out, COUNT);  // missing synchronisation: MTE2 reads what FIX of Cube core 0 writes
    }
}

KERNEL(stale_data_cache, MIX_AIV_1_0)
{
    auto x = Filled(0);
    Sync<HardEvent::V_MTE3>();
    DataCopy(out, x, COUNT);
    SyncAll();
    if (!wrong) {
        DataCacheCleanAndInvalid<float, CacheLine::ENTIRE_DATA_CACHE>(out);
    }
    out.GetValue(0);  // the data cache may be older
}

KERNEL(flag_never_set, AIV_ONLY)
{
    SetFlag<HardEvent::MTE2_V>(0);
    WaitFlag<HardEvent::MTE2_V>(wrong);  // deadlock
}

KERNEL(flag_left_set, AIV_ONLY)
{
    SetFlag<HardEvent::MTE2_V>(0);  // never waited for
    if (!wrong) {
        WaitFlag<HardEvent::MTE2_V>(0);
    }
}

KERNEL(one_core_skips_the_rendezvous, MIX_AIC_1_2)
{
    if (ASCEND_IS_AIV && !(wrong && GetBlockIdx() == 1)) {
        SyncAll();  // deadlock
    }
}

}  // namespace

// Gives the fault's message, or "" without one.
extern "C" __attribute__((visibility("default"))) const char* run(const char* name, bool wrong, bool demandsOutput)
{
    static std::string message;
    std::vector<float> input(COUNT, 1), output(COUNT);
    auto [type, body] = kernels.at(name);
    sim::Machine chip(type, 1);
    GM_ADDR from = chip.Map("in", input.data(), BYTES, false);
    GM_ADDR to = chip.Map("out", output.data(), BYTES, true);
    try {
        chip.Run([&, body = body] {
            GlobalTensor<float> in, out;
            in.SetGlobalBuffer(reinterpret_cast<float*>(from));
            out.SetGlobalBuffer(reinterpret_cast<float*>(to));
            body(wrong, in, out);
        });
        if (demandsOutput) {
            chip.RequireWritten(to);
        }
        message = "";
    } catch (const sim::Fault& fault) {
        message = fault.what();
    }
    return message.c_str();
}
