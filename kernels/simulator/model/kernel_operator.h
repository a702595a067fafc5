// Stands where CANN's header of this name does: a model of the part of Ascend C's basic API that the kernels use.
// __NPU_ARCH__ selects the chip: 2201 is the 910B and 3510 the 950.
#pragma once

#include "cast.h"
#include "cube.h"
#include "movement.h"
#include "queues.h"
#include "selection.h"

#define __global__
#define __aicore__
#define __gm__
#define GM_ADDR uint8_t*
#define ASCEND_IS_AIC (sim::core->cube)
#define ASCEND_IS_AIV (!sim::core->cube)

#define KERNEL_TASK_TYPE_DEFAULT(TYPE)                       \
    sim::Instruction("KERNEL_TASK_TYPE_DEFAULT", PIPE_S, {}) \
        .Require(sim::machine->type == TYPE, "launched as another type")
#define REGISTER_TILING_DEFAULT(STRUCT) using RegisteredTiling = STRUCT
#define GET_TILING_DATA(NAME, ADDRESS) const RegisteredTiling NAME = *reinterpret_cast<const RegisteredTiling*>(ADDRESS)

namespace AscendC {

inline int64_t GetBlockIdx() { return sim::core->index; }
inline int64_t GetBlockNum() { return sim::machine->blocks; }
inline GM_ADDR GetUserWorkspace(GM_ADDR workspace) { return workspace; }

template <int8_t first, int8_t last>
int64_t GetCtrlSpr()
{
    static_assert(first == 48 && last == 48, "only the saturation bit is modelled");
    return sim::core->keepsNonFinite;
}

template <int8_t first, int8_t last>
void SetCtrlSpr(int64_t value)
{
    GetCtrlSpr<first, last>();
    sim::core->keepsNonFinite = value != 0;
}

template <int bit>
int64_t GetBitCount(uint64_t value)
{
    return __builtin_popcountll(bit ? value : ~value);
}

template <int bit>
int64_t GetSFFValue(uint64_t value)
{
    return __builtin_ffsll(bit ? value : ~value) - 1;
}

}  // namespace AscendC
