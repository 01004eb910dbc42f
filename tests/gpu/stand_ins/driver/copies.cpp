// The driver's calls that allocate, free and copy.
#include <cstring>

#include "memory.h"
#include "queue.h"

using namespace stand_in;

namespace {

// Gives one side's bytes, or throws. It is called when a copy is queued, and again when it runs.
using Side = std::function<char *()>;

Side on_device(CUdeviceptr address, size_t len, int device) {
    return [=] { return device_bytes(address, len, device).get(); };
}

Side on_host(const void *address, size_t len) {
    return [=] {
        is_pinned(address, len);
        return static_cast<char *>(const_cast<void *>(address));
    };
}

Work copying(const char *name, Side target, Side source, size_t len) {
    target();
    source();
    auto step = [=] {
        char *to = target();
        try {
            std::memmove(to, source(), len);
        } catch (const Misuse &) {
            std::memset(to, POISON, len);
            throw;
        }
        return true;
    };
    return {name, {}, step};
}

}  // namespace

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t len) {
    return driver_call(__func__, [&, name = __func__](Lock &) {
        check_no_group(name, current_device());
        require(len > 0, CUDA_ERROR_INVALID_VALUE, "no bytes are asked for");
        *address = allocate_device(current_device(), len, Owner::DRIVER_API);
        return *address ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
    });
}

CUresult cuMemFree_v2(CUdeviceptr address) {
    return driver_call(__func__, [&, name = __func__](Lock &) {
        check_no_group(name, current_device());
        device_bytes(address, 1, current_device());
        free_device(address, Owner::DRIVER_API);
        return CUDA_SUCCESS;
    });
}

CUresult cuMemHostAlloc(void **address, size_t len, unsigned) {
    return driver_call(__func__, [&, name = __func__](Lock &) {
        check_no_group(name, current_device());
        require(len > 0, CUDA_ERROR_INVALID_VALUE, "no bytes are asked for");
        *address = allocate_pinned(len);
        return *address ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
    });
}

CUresult cuMemFreeHost(void *address) {
    return driver_call(__func__, [&, name = __func__](Lock &) {
        check_no_group(name, current_device());
        free_pinned(address);
        return CUDA_SUCCESS;
    });
}

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void *from, size_t len, CUstream handle) {
    return driver_call(__func__, [&, name = __func__](Lock &lock) {
        const StreamPtr stream = stream_for_work(handle);
        Side source = on_host(from, len);
        if (!is_pinned(from, len)) {
            // The real driver stages pageable memory before it returns.
            ++state().counts["pageable_copies"];
            const auto staged = std::make_shared<std::string>(source(), len);
            source = [staged] { return staged->data(); };
        }
        submit(lock, stream, copying(name, on_device(to, len, stream->device), source, len));
        state().counts["bytes_up"] += len;
        return CUDA_SUCCESS;
    });
}

CUresult cuMemcpyDtoHAsync_v2(void *to, CUdeviceptr from, size_t len, CUstream handle) {
    return driver_call(__func__, [&, name = __func__](Lock &lock) {
        const StreamPtr stream = stream_for_work(handle);
        const Side source = on_device(from, len, stream->device);
        if (take_injection("stall")) stream->limit = end_of(stream).position;
        if (is_pinned(to, len)) {
            submit(lock, stream, copying(name, on_host(to, len), source, len));
        } else {
            // The real driver returns only once pageable memory has been written.
            ++state().counts["pageable_copies"];
            const auto staged = std::make_shared<std::string>(len, 0);
            const Side target = [staged] { return staged->data(); };
            await_or_refuse(lock, enqueue(stream, copying(name, target, source, len)));
            std::memcpy(to, staged->data(), len);
        }
        state().counts["bytes_down"] += len;
        return CUDA_SUCCESS;
    });
}

CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr to, CUdeviceptr from, size_t len, CUstream handle) {
    return driver_call(__func__, [&, name = __func__](Lock &lock) {
        const StreamPtr stream = stream_for_work(handle);
        const int device = stream->device;
        require(to == from || to + len <= from || from + len <= to, CUDA_ERROR_INVALID_VALUE,
                "the two sides overlap");
        const Side target = on_device(to, len, device), source = on_device(from, len, device);
        submit(lock, stream, copying(name, target, source, len));
        return CUDA_SUCCESS;
    });
}
