// The driver's calls about itself, its devices and their primary contexts.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "state.h"

namespace stand_in {
namespace {

// Neither handle is the device's number, so that mixing them up fails.
constexpr int FIRST_DEVICE = 100;
constexpr uintptr_t FIRST_CONTEXT = 0x1000;

int device_count = 0;
int retains[MOST_DEVICES];

// Plain data, since a thread may still call the driver while its destructors run.
constexpr int DEEPEST = 64;
thread_local int context_stack[DEEPEST];
thread_local int context_depth = 0;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

void require_init() {
    require(device_count > 0, CUDA_ERROR_NOT_INITIALIZED, "cuInit has not succeeded");
}

int ordinal_of(CUdevice device) {
    require_init();
    require(device >= FIRST_DEVICE && device < FIRST_DEVICE + device_count,
            CUDA_ERROR_INVALID_DEVICE, device, " is not a handle from cuDeviceGet");
    return device - FIRST_DEVICE;
}

const char *meaning_of(int code) {
    switch (code) {
    case CUDA_SUCCESS: return "no error";
    case CUDA_ERROR_INVALID_VALUE: return "invalid argument";
    case CUDA_ERROR_OUT_OF_MEMORY: return "out of memory";
    case CUDA_ERROR_NOT_INITIALIZED: return "initialization error";
    case CUDA_ERROR_NO_DEVICE: return "no CUDA-capable device is detected";
    case CUDA_ERROR_INVALID_DEVICE: return "invalid device ordinal";
    case CUDA_ERROR_INVALID_CONTEXT: return "invalid device context";
    case CUDA_ERROR_INVALID_PTX: return "a PTX JIT compilation failed";
    case CUDA_ERROR_INVALID_HANDLE: return "invalid resource handle";
    case CUDA_ERROR_NOT_FOUND: return "named symbol not found";
    case CUDA_ERROR_NOT_READY: return "device not ready";
    case CUDA_ERROR_ILLEGAL_ADDRESS: return "an illegal memory access was encountered";
    case CUDA_ERROR_LAUNCH_FAILED: return "unspecified launch failure";
    case CUDA_ERROR_SYSTEM_DRIVER_MISMATCH:
        return "system has unsupported display driver / cuda driver combination";
    default: return nullptr;
    }
}

}  // namespace

int current_device() {
    require(context_depth > 0, CUDA_ERROR_INVALID_CONTEXT, "no context is current");
    const int device = context_stack[context_depth - 1];
    require(retains[device] > 0, CUDA_ERROR_CONTEXT_IS_DESTROYED, "the context has been released");
    return device;
}

}  // namespace stand_in

using namespace stand_in;

CUresult cuInit(unsigned flags) {
    return driver_call(__func__, [&](Lock &) {
        require(flags == 0, CUDA_ERROR_INVALID_VALUE, "the flags must be 0");
        const std::string gpus = setting("STAND_IN_GPUS", "0");
        if (gpus == "crash") std::abort();
        if (gpus == "broken") return CUDA_ERROR_SYSTEM_DRIVER_MISMATCH;
        device_count = std::min(std::atoi(gpus.c_str()), MOST_DEVICES);
        return device_count > 0 ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
    });
}

// torch's runtime is told that there is no driver, which alone it accepts without a warning.
CUresult cuDriverGetVersion(int *version) {
    Dl_info caller = {};
    dladdr(__builtin_return_address(0), &caller);
    return driver_call(__func__, [&](Lock &) {
        *version = caller.dli_fname && std::strstr(caller.dli_fname, "libcudart") ? 0 : 12040;
        return CUDA_SUCCESS;
    });
}

CUresult cuGetErrorString(CUresult code, const char **meaning) {
    return driver_call(__func__, [&](Lock &) {
        *meaning = meaning_of(code);
        return *meaning ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
    });
}

CUresult cuDeviceGetCount(int *count) {
    return driver_call(__func__, [&](Lock &) {
        require_init();
        *count = device_count;
        return CUDA_SUCCESS;
    });
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    return driver_call(__func__, [&](Lock &) {
        require_init();
        if (ordinal < 0 || ordinal >= device_count) return CUDA_ERROR_INVALID_DEVICE;
        *device = FIRST_DEVICE + ordinal;
        return CUDA_SUCCESS;
    });
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device) {
    return driver_call(__func__, [&](Lock &) {
        std::memset(uuid->bytes, ordinal_of(device), sizeof uuid->bytes);
        return CUDA_SUCCESS;
    });
}

// STAND_IN_MIG makes all devices instances of one GPU.
CUresult cuDeviceGetPCIBusId(char *text, int room, CUdevice device) {
    return driver_call(__func__, [&](Lock &) {
        const int bus = std::getenv("STAND_IN_MIG") ? 0 : ordinal_of(device);
        std::snprintf(text, room, "0000:%02x:00.0", bus);
        return CUDA_SUCCESS;
    });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    return driver_call(__func__, [&](Lock &) {
        const int ordinal = ordinal_of(device);
        ++retains[ordinal];
        *context = CUcontext(FIRST_CONTEXT + ordinal);
        return CUDA_SUCCESS;
    });
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) {
    return driver_call(__func__, [&](Lock &) {
        int &count = retains[ordinal_of(device)];
        require(count > 0, CUDA_ERROR_INVALID_CONTEXT, "the context is not retained");
        --count;
        return CUDA_SUCCESS;
    });
}

CUresult cuCtxPushCurrent_v2(CUcontext context) {
    return driver_call(__func__, [&](Lock &) {
        const uintptr_t device = uintptr_t(context) - FIRST_CONTEXT;
        require(device < MOST_DEVICES && retains[device] > 0, CUDA_ERROR_INVALID_CONTEXT, context,
                " is no retained context");
        require(context_depth < DEEPEST, CUDA_ERROR_INVALID_VALUE, "contexts are never popped");
        context_stack[context_depth++] = device;
        return CUDA_SUCCESS;
    });
}

CUresult cuCtxPopCurrent_v2(CUcontext *context) {
    return driver_call(__func__, [&](Lock &) {
        require(context_depth > 0, CUDA_ERROR_INVALID_CONTEXT, "no context is current");
        const int device = context_stack[--context_depth];
        if (context) *context = CUcontext(FIRST_CONTEXT + device);
        return CUDA_SUCCESS;
    });
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    return driver_call(__func__, [&](Lock &) {
        std::swap(*mode, capture_mode);
        return CUDA_SUCCESS;
    });
}
