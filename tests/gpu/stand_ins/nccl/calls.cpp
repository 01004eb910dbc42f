// NCCL's exported functions: their arguments, and the group that a thread builds.
#include <unistd.h>

#include <cstddef>
#include <cstring>
#include <utility>

#include "communicator.h"

using namespace stand_in;

namespace {

using CommunicatorPtr = std::shared_ptr<Communicator>;

constexpr std::string_view ID_PREFIX = "bluefog-stand-in-nccl-";

struct OpenGroup {
    CommunicatorPtr communicator;
    std::vector<Transfer> transfers;
    std::optional<Collective> collective;
    // As in NCCL, one call that fails makes the group's end fail.
    ncclResult_t error = ncclSuccess;
};

thread_local int group_depth = 0;
thread_local OpenGroup open_group;

std::map<uintptr_t, CommunicatorPtr> &communicators() {
    static auto *const only = new std::map<uintptr_t, CommunicatorPtr>;
    return *only;
}

CommunicatorPtr find_communicator(ncclComm_t handle) {
    return look_up(communicators(), handle, "communicator");
}

template <class Body> ncclResult_t nccl_call(const char *function, Body body) {
    bool is_injected = true;
    const auto result = serve<ncclResult_t>(function, [&](Lock &lock) {
        is_injected = false;
        try {
            return body(lock);
        } catch (Misuse &misuse) {
            last_error() = misuse.reason;
            // The checks that are shared with the driver throw its codes.
            if (misuse.code == CUDA_ERROR_INVALID_CONTEXT) misuse.code = ncclUnhandledCudaError;
            else if (misuse.code != ncclSystemError && misuse.code != ncclInvalidUsage)
                misuse.code = ncclInvalidArgument;
            throw;
        }
    });
    if (is_injected) {
        Lock lock(state().mutex);
        last_error() = "a test has injected this error";
    }
    return result;
}

// Reads only the fields of 2.17, the oldest layout that is accepted here.
void check_config(const ncclConfig_t *config) {
    constexpr size_t SIZE_IN_2_17 = offsetof(ncclConfig_t, splitShare);
    constexpr int CODE = ncclInvalidArgument;
    require(config, CODE, "without a config the communicator would be blocking");
    require(config->magic == 0xcafebeef, CODE, "the config has the wrong magic");
    const bool is_2_17 = config->version / 100 == 217;
    require(config->version >= 21700 &&
                (is_2_17 ? config->size == SIZE_IN_2_17 : config->size > SIZE_IN_2_17),
            CODE, "no config of version ", config->version, " has size ", config->size);
    require(config->blocking == 0, CODE, "a blocking communicator cannot be aborted safely");
    auto is_valid = [](int value, int least) {
        return value == NCCL_CONFIG_UNDEF_INT || value >= least;
    };
    require(is_valid(config->cgaClusterSize, 0) && is_valid(config->minCTAs, 1) &&
                is_valid(config->maxCTAs, 1),
            CODE, "the config has an integer that is neither unset nor valid");
}

ncclResult_t launch_open_group() {
    OpenGroup group = std::exchange(open_group, {});
    if (group.error != ncclSuccess || !group.communicator) return group.error;
    if (group.communicator->error != ncclSuccess) return group.communicator->error;
    return group.communicator->launch(std::move(group.transfers), group.collective);
}

// `add` puts the call's work in the open group.
template <class Add> ncclResult_t post(const char *function, ncclComm_t handle, Add add) {
    const ncclResult_t result = nccl_call(function, [&](Lock &) {
        const CommunicatorPtr communicator = find_communicator(handle);
        communicator->require_own_thread();
        if (communicator->error != ncclSuccess) return communicator->error;
        require(!open_group.communicator || open_group.communicator == communicator,
                ncclInvalidUsage, "the group has another communicator");
        require(!open_group.collective, ncclInvalidUsage, "the group has a collective already");
        add(*communicator);
        open_group.communicator = communicator;
        return group_depth > 0 ? ncclSuccess : launch_open_group();
    });
    if (group_depth > 0 && open_group.error == ncclSuccess) open_group.error = result;
    return result;
}

ncclResult_t transfer(const char *function, Direction direction, const void *address, Shape shape,
                      int peer, ncclComm_t handle, cudaStream_t stream) {
    return post(function, handle, [&](Communicator &communicator) {
        const size_t len = shape.count * size_of(shape.type);
        const Transfer transfer = {direction, peer, CUdeviceptr(address), len, shape};
        communicator.admit(transfer, stream_for_work(stream));
        open_group.transfers.push_back(transfer);
    });
}

ncclResult_t collect(const char *function, Collective collective, ncclComm_t handle,
                     cudaStream_t stream) {
    return post(function, handle, [&](Communicator &communicator) {
        require(open_group.transfers.empty(), ncclInvalidUsage, "the group has transfers already");
        open_group.transfers = communicator.expand(collective, stream_for_work(stream));
        open_group.collective = collective;
    });
}

void free_communicator(Lock &lock, ncclComm_t handle) {
    if (auto entry = communicators().extract(uintptr_t(handle))) entry.mapped()->abort(lock);
}

void wait_while_blocked(Lock &lock, int how) {
    while (state().abort_block >= how) {
        lock.unlock();
        usleep(1000);
        lock.lock();
    }
}

}  // namespace

ncclResult_t ncclGetVersion(int *version) {
    return nccl_call(__func__, [&](Lock &) {
        *version = nccl_version();
        return ncclSuccess;
    });
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    return nccl_call(__func__, [&](Lock &) {
        // Not from the seed, which jobs that run side by side may share.
        std::random_device random;
        *id = {};
        text(ID_PREFIX, getpid(), "-", random(), "-", random()).copy(id->internal, sizeof *id - 1);
        return ncclSuccess;
    });
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *handle, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *config) {
    *handle = nullptr;
    return nccl_call(__func__, [&](Lock &) {
        const int device = current_device();
        check_config(config);
        require(rank >= 0 && rank < size, ncclInvalidArgument, "there is no rank ", rank, " of ",
                size);
        const std::string name(id.internal, strnlen(id.internal, sizeof id));
        require(name.rfind(ID_PREFIX, 0) == 0, ncclInvalidArgument,
                "the id is not from ncclGetUniqueId");
        const auto communicator = std::make_shared<Communicator>(name, rank, size, device);
        communicator->start();
        *handle = ncclComm_t(new_handle());
        communicators()[uintptr_t(*handle)] = communicator;
        return ncclInProgress;
    });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t *error) {
    return nccl_call(__func__, [&](Lock &) {
        const CommunicatorPtr communicator = find_communicator(handle);
        communicator->require_own_thread();
        *error = communicator->poll();
        return ncclSuccess;
    });
}

ncclResult_t ncclCommAbort(ncclComm_t handle) {
    const ncclResult_t result = nccl_call(__func__, [&](Lock &) {
        find_communicator(handle)->take_over();
        require(group_depth == 0, ncclInvalidUsage, "a group is still open");
        return ncclSuccess;
    });
    // Even an abort that fails frees the stream, or the next test would find it stuck.
    Lock lock(state().mutex);
    wait_while_blocked(lock, 2);
    free_communicator(lock, handle);
    wait_while_blocked(lock, 1);
    return result;
}

ncclResult_t ncclCommFinalize(ncclComm_t handle) {
    return nccl_call(__func__, [&](Lock &) {
        find_communicator(handle)->take_over();
        find_communicator(handle)->finalize();
        return ncclInProgress;
    });
}

ncclResult_t ncclCommDestroy(ncclComm_t handle) {
    return nccl_call(__func__, [&](Lock &lock) {
        find_communicator(handle)->require_own_thread();
        require(find_communicator(handle)->is_finalized(), ncclInvalidUsage, "it would block");
        free_communicator(lock, handle);
        return ncclSuccess;
    });
}

ncclResult_t ncclGroupStart() {
    return nccl_call(__func__, [&](Lock &) {
        ++group_depth;
        return ncclSuccess;
    });
}

ncclResult_t ncclGroupEnd() {
    // An injected error closes the group too, and drops its transfers.
    const int depth = std::exchange(group_depth, std::max(group_depth - 1, 0));
    const ncclResult_t result = nccl_call(__func__, [&](Lock &) {
        require(depth > 0, ncclInvalidUsage, "no group is open");
        return depth == 1 ? launch_open_group() : ncclSuccess;
    });
    if (depth == 1) open_group = {};
    return result;
}

ncclResult_t ncclSend(const void *from, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t handle, cudaStream_t stream) {
    return transfer(__func__, SEND, from, {count, type}, peer, handle, stream);
}

ncclResult_t ncclRecv(void *to, size_t count, ncclDataType_t type, int peer, ncclComm_t handle,
                      cudaStream_t stream) {
    return transfer(__func__, RECEIVE, to, {count, type}, peer, handle, stream);
}

ncclResult_t ncclAllReduce(const void *from, void *to, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t handle, cudaStream_t stream) {
    const Collective it = {Collective::ALLREDUCE, CUdeviceptr(from), CUdeviceptr(to), count, type, op};
    return collect(__func__, it, handle, stream);
}

ncclResult_t ncclBroadcast(const void *from, void *to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t handle, cudaStream_t stream) {
    const Collective it = {Collective::BROADCAST, CUdeviceptr(from), CUdeviceptr(to), count, type, root};
    return collect(__func__, it, handle, stream);
}

ncclResult_t ncclAllGather(const void *from, void *to, size_t count, ncclDataType_t type,
                           ncclComm_t handle, cudaStream_t stream) {
    const Collective it = {Collective::ALLGATHER, CUdeviceptr(from), CUdeviceptr(to), count, type, 0};
    return collect(__func__, it, handle, stream);
}

const char *ncclGetErrorString(ncclResult_t code) {
    static const char *const MEANINGS[] = {
        "no error",
        "unhandled cuda error",
        "unhandled system error",
        "internal error",
        "invalid argument",
        "invalid usage",
        "remote process exited or there was a network error",
        "NCCL operation in progress",
        "timeout",
    };
    Lock lock(state().mutex);
    ++state().counts[__func__];
    return size_t(code) < std::size(MEANINGS) ? MEANINGS[code] : "unknown result code";
}

const char *ncclGetLastError(ncclComm_t) {
    thread_local std::string copy;
    Lock lock(state().mutex);
    ++state().counts[__func__];
    return (copy = last_error()).c_str();
}
