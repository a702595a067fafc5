// The functions of a stand-in CANN runtime that must do something. Streams run each task at once.
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <string>

#include "acl/acl_base.h"

namespace {

constexpr size_t MEMORY = size_t{8} << 30;

int NewHandle(void** handle) { return *handle = std::malloc(1), 0; }

// Pages that stay untouched cost nothing, and nothing is given back.
int Allocate(void** memory, size_t size)
{
    *memory = mmap(nullptr, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return *memory == MAP_FAILED;
}

}  // namespace

namespace ge {
struct StatusFactory {
    static StatusFactory* Instance();
    std::map<uint32_t, std::string> descriptions;
};

StatusFactory* StatusFactory::Instance()
{
    static StatusFactory factory;
    return &factory;
}
}  // namespace ge

extern "C" {

const char* aclrtGetSocName() { return std::getenv("STAND_IN_CHIP"); }
int aclrtGetDeviceCount(uint32_t* count) { return *count = 1, 0; }
int aclrtGetDevice(int32_t* device) { return *device = 0, 0; }
int aclrtGetMemInfo(int, size_t* free, size_t* total) { return *free = *total = MEMORY, 0; }

int aclrtMalloc(void** memory, size_t size) { return Allocate(memory, size); }
int aclrtMallocAlign32(void** memory, size_t size) { return Allocate(memory, size); }
int aclrtMallocHost(void** memory, size_t size) { return Allocate(memory, size); }
int aclrtMemcpy(void* to, size_t, const void* from, size_t size) { return std::memmove(to, from, size), 0; }
int aclrtMemcpyAsync(void* to, size_t room, const void* from, size_t size) { return aclrtMemcpy(to, room, from, size); }

int aclrtCreateStream(void** stream) { return NewHandle(stream); }
int aclrtCreateStreamWithConfig(void** stream) { return NewHandle(stream); }
int aclrtCreateContext(void** context) { return NewHandle(context); }
int aclrtGetCurrentContext(void** context) { return NewHandle(context); }
int aclrtCreateEvent(void** event) { return NewHandle(event); }
int aclrtCreateEventWithFlag(void** event) { return NewHandle(event); }
int aclrtCreateEventExWithFlag(void** event) { return NewHandle(event); }
void* aclrtAllocatorCreateDesc() { return std::malloc(1); }
int aclrtProcessReport(int32_t) { return usleep(10000), 0; }

aclTensor* aclCreateTensor(const int64_t* sizes, uint64_t rank, aclDataType type, const int64_t* strides,
                           int64_t offset, int, const int64_t*, uint64_t, void* data)
{
    bool contiguous = true;
    int64_t count = 1;
    for (uint64_t axis = rank; axis-- > 0; count *= sizes[axis]) {
        contiguous &= sizes[axis] == 1 || strides[axis] == count;
    }
    return new aclTensor{type, {sizes, sizes + rank}, contiguous || count == 0, offset, data};
}

int aclDestroyTensor(const aclTensor* tensor) { return delete tensor, 0; }
int aclSetTensorAddr(void*, size_t, aclTensor* tensor, void* data) { return tensor->data = data, 0; }

}  // extern "C"
