// Holds what comm/src/plan assumes of NVML and NCCL against their headers. Compiling is the test.

#include <cstddef>
#include <type_traits>

#include <nccl.h>
#include <nvml.h>

#include "comm/src/topology/nvml.h"

namespace lockstep::detail::nvml {
namespace {

static_assert(kSuccess == NVML_SUCCESS && kSuccess == ncclSuccess);
static_assert(kTextSize >= NVML_DEVICE_UUID_V2_BUFFER_SIZE);
static_assert(kTextSize >= NVML_DEVICE_NAME_V2_BUFFER_SIZE);
static_assert(kBrandTesla == NVML_BRAND_TESLA && kBrandNvidia == NVML_BRAND_NVIDIA);
static_assert(kCanRead == NVML_P2P_CAPS_INDEX_READ && kHasNvlink == NVML_P2P_CAPS_INDEX_NVLINK);
static_assert(kP2pOk == NVML_P2P_STATUS_OK);
static_assert(sizeof(Memory) == sizeof(nvmlMemory_t));
static_assert(offsetof(Memory, total) == offsetof(nvmlMemory_t, total));
static_assert(sizeof(nvmlBrandType_t) == sizeof(int) && sizeof(nvmlGpuP2PStatus_t) == sizeof(int));
static_assert(NCCL_VERSION(2, 26, 2) == 22602);

template <class Function, class... Parameters>
constexpr bool kTakes = std::is_same_v<Function, nvmlReturn_t(Parameters...)>;

static_assert(kTakes<decltype(nvmlInit_v2)>);
static_assert(kTakes<decltype(nvmlShutdown)>);
static_assert(kTakes<decltype(nvmlSystemGetDriverVersion), char*, unsigned>);
static_assert(kTakes<decltype(nvmlSystemGetCudaDriverVersion_v2), int*>);
static_assert(kTakes<decltype(nvmlDeviceGetCount_v2), unsigned*>);
static_assert(kTakes<decltype(nvmlDeviceGetHandleByIndex_v2), unsigned, nvmlDevice_t*>);
static_assert(kTakes<decltype(nvmlDeviceGetName), nvmlDevice_t, char*, unsigned>);
static_assert(kTakes<decltype(nvmlDeviceGetUUID), nvmlDevice_t, char*, unsigned>);
static_assert(kTakes<decltype(nvmlDeviceGetBrand), nvmlDevice_t, nvmlBrandType_t*>);
static_assert(kTakes<decltype(nvmlDeviceGetMemoryInfo), nvmlDevice_t, nvmlMemory_t*>);
static_assert(kTakes<decltype(nvmlDeviceGetCudaComputeCapability), nvmlDevice_t, int*, int*>);
static_assert(kTakes<decltype(nvmlDeviceGetP2PStatus), nvmlDevice_t, nvmlDevice_t,
                     nvmlGpuP2PCapsIndex_t, nvmlGpuP2PStatus_t*>);
static_assert(kTakes<decltype(nvmlDeviceGetCpuAffinity), nvmlDevice_t, unsigned, unsigned long*>);
static_assert(std::is_same_v<decltype(ncclGetVersion), ncclResult_t(int*)>);

}  // namespace
}  // namespace lockstep::detail::nvml
