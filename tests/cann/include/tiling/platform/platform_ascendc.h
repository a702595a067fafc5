// A stand-in for what tiling asks about the chip.
#pragma once

#include <cstdint>

namespace fe {
struct PlatFormInfos {
    uint32_t cubeCores;
    uint64_t bytes[5];
};
}  // namespace fe

namespace platform_ascendc {

enum class CoreMemType { UB, L1, L0_A, L0_B, L0_C };

class PlatformAscendC {
public:
    explicit PlatformAscendC(fe::PlatFormInfos* chip) : chip_(chip) {}
    uint32_t GetCoreNumAic() const { return chip_->cubeCores; }
    uint32_t GetCoreNumAiv() const { return 2 * chip_->cubeCores; }
    uint32_t GetLibApiWorkSpaceSize() const { return 4096; }
    void GetCoreMemSize(CoreMemType memory, uint64_t& size) const { size = chip_->bytes[static_cast<int>(memory)]; }

private:
    fe::PlatFormInfos* chip_;
};

}  // namespace platform_ascendc
