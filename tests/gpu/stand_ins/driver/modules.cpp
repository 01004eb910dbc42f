// The driver's calls that load and launch kernels. The PTX only says which names exist.
#include "memory.h"
#include "kernels.h"
#include "queue.h"

using namespace stand_in;

namespace {

struct Module {
    int device;
    std::string ptx;
    std::vector<uintptr_t> functions;
};

struct Function {
    int device;
    const Kernel *kernel;
};

std::map<uintptr_t, Module> &modules() {
    static auto *const only = new std::map<uintptr_t, Module>;
    return *only;
}

std::map<uintptr_t, Function> &functions() {
    static auto *const only = new std::map<uintptr_t, Function>;
    return *only;
}

Module &find_module(CUmodule handle) {
    const int device = current_device();
    Module &module = look_up(modules(), handle, "module");
    require_device(module.device, device, "module");
    return module;
}

}  // namespace

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    return driver_call(__func__, [&, name = __func__](Lock &) {
        const int device = current_device();
        check_no_group(name, device);
        const std::string ptx = static_cast<const char *>(image);
        require(ptx.find(".version ") != ptx.npos, CUDA_ERROR_INVALID_PTX, "this is not PTX");
        *module = CUmodule(new_handle());
        modules()[uintptr_t(*module)] = {device, ptx, {}};
        return CUDA_SUCCESS;
    });
}

CUresult cuModuleUnload(CUmodule module) {
    return driver_call(__func__, [&](Lock &) {
        for (uintptr_t function : find_module(module).functions) functions().erase(function);
        modules().erase(uintptr_t(module));
        return CUDA_SUCCESS;
    });
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule handle, const char *name) {
    return driver_call(__func__, [&](Lock &) {
        Module &module = find_module(handle);
        require(module.ptx.find(text(".entry ", name, "(")) != std::string::npos,
                CUDA_ERROR_NOT_FOUND, "the PTX has no entry ", name);
        const Kernel *kernel = find_kernel(name);
        require(kernel, CUDA_ERROR_NOT_FOUND, "the stand-in's kernels.cpp does not list ", name);
        *function = CUfunction(module.functions.emplace_back(new_handle()));
        functions()[uintptr_t(*function)] = {module.device, kernel};
        return CUDA_SUCCESS;
    });
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned grid_y, unsigned grid_z,
                        unsigned threads, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream handle, void **arguments, void **extra) {
    return driver_call(__func__, [&, name = __func__](Lock &lock) {
        const StreamPtr stream = stream_for_work(handle);
        const int device = stream->device;
        require_device(look_up(functions(), function, "function").device, device, "function");
        require(blocks > 0 && threads > 0, CUDA_ERROR_INVALID_VALUE, "the grid is empty");
        require(grid_y == 1 && grid_z == 1 && block_y == 1 && block_z == 1 && shared_bytes == 0 &&
                    arguments && !extra,
                CUDA_ERROR_INVALID_VALUE, "the kernels take one dimension and one argument");
        // The plan itself may still be on its way, so its operands are checked only when it runs.
        const CUdeviceptr plan = *static_cast<CUdeviceptr *>(arguments[0]);
        device_bytes(plan, 1, device);
        auto step = [=] {
            const Kernel &kernel = *look_up(functions(), function, "function").kernel;
            run_kernel(kernel, blocks, threads, plan, device);
            return true;
        };
        submit(lock, stream, {name, {}, step});
        return CUDA_SUCCESS;
    });
}
