// What stand_in.py calls. None of it is counted, or needs cuInit or a context.
//
// A program's work keeps its own memory, as torch's allocator does for work on a tensor's stream.
#include <cstring>

#include "memory.h"
#include "queue.h"

using namespace stand_in;

namespace {

// Returns the body's text, or else why it was refused. That lasts until the thread's next control.
template <class Body> const char *control(Body body) {
    thread_local std::string answer;
    Lock lock(state().mutex);
    try {
        answer = body(lock);
    } catch (const Misuse &misuse) {
        answer = misuse.reason;
    }
    return answer.c_str();
}

StreamPtr program_stream(CUstream handle) { return look_up(streams(), handle, "stream"); }

Bytes host_bytes(size_t len) { return Bytes(new char[len], std::default_delete<char[]>()); }

Point queue_copy(const StreamPtr &stream, Bytes target, Bytes source, size_t len) {
    auto step = [=] {
        std::memmove(target.get(), source.get(), len);
        return true;
    };
    return enqueue(stream, {"a program's copy", {}, step});
}

}  // namespace

extern "C" {

const char *stand_in_counts() {
    return control([](Lock &) {
        std::string lines = text("device_bytes ", state().device_bytes, "\n", "pinned_bytes ",
                                 state().pinned_bytes, "\n");
        for (const auto &[name, count] : state().counts) lines += text(name, " ", count, "\n");
        return lines;
    });
}

const char *stand_in_take_violations() {
    return control([](Lock &) {
        std::string lines;
        for (const std::string &violation : state().violations) lines += violation + "\n";
        state().violations.clear();
        return lines;
    });
}

void stand_in_inject(const char *function, int code, int skip) {
    Lock lock(state().mutex);
    state().injections.push_back({function, code, skip});
}

int stand_in_pending_injections() {
    Lock lock(state().mutex);
    return state().injections.size();
}

void stand_in_clear_injections() {
    Lock lock(state().mutex);
    state().injections.clear();
}

void stand_in_go_silent(bool on) {
    Lock lock(state().mutex);
    state().is_silent = on;
}

void stand_in_block_aborts(int how) {
    Lock lock(state().mutex);
    state().abort_block = how;
}

void stand_in_reset(uint64_t seed) {
    Lock lock(state().mutex);
    state().random.seed(seed);
    state().counts.clear();
    state().violations.clear();
    state().injections.clear();
    state().is_silent = false;
    state().abort_block = 0;
    for (const auto &[handle, stream] : streams()) {
        stream->limit = UINT64_MAX;
        stream->is_capturing = false;
    }
}

void stand_in_end_stall() {
    Lock lock(state().mutex);
    for (const auto &[handle, stream] : streams()) stream->limit = UINT64_MAX;
}

CUdeviceptr stand_in_allocate(int device, size_t len) {
    Lock lock(state().mutex);
    return allocate_device(device, len, Owner::TEST);
}

uintptr_t stand_in_create_stream(int device) {
    Lock lock(state().mutex);
    return create_stream(device);
}

uintptr_t stand_in_eager_stream(int device) {
    static uintptr_t handles[MOST_DEVICES];
    Lock lock(state().mutex);
    if (!handles[device]) streams()[handles[device] = create_stream(device)]->is_eager = true;
    return handles[device];
}

// The rest return an empty text, or why they failed.

const char *stand_in_free(CUdeviceptr address) {
    return control([&](Lock &) {
        free_device(address, Owner::TEST);
        return "";
    });
}

const char *stand_in_hold(CUstream handle, bool on) {
    return control([&](Lock &) {
        const StreamPtr stream = program_stream(handle);
        stream->limit = on ? std::min(stream->limit, end_of(stream).position) : UINT64_MAX;
        return "";
    });
}

const char *stand_in_capture(CUstream handle, bool on) {
    return control([&](Lock &) {
        program_stream(handle)->is_capturing = on;
        return "";
    });
}

const char *stand_in_write(CUstream handle, CUdeviceptr to, const void *from, size_t len) {
    return control([&](Lock &) {
        const StreamPtr stream = program_stream(handle);
        const Bytes snapshot = host_bytes(len);
        std::memcpy(snapshot.get(), from, len);
        queue_copy(stream, device_bytes(to, len, stream->device), snapshot, len);
        return "";
    });
}

const char *stand_in_copy(CUstream handle, CUdeviceptr to, CUdeviceptr from, size_t len) {
    return control([&](Lock &) {
        const StreamPtr stream = program_stream(handle);
        const int device = stream->device;
        queue_copy(stream, device_bytes(to, len, device), device_bytes(from, len, device), len);
        return "";
    });
}

const char *stand_in_read(CUstream handle, void *to, CUdeviceptr from, size_t len, double seconds) {
    return control([&](Lock &lock) {
        const StreamPtr stream = program_stream(handle);
        // The work stays queued after a timeout, when `to` is gone.
        const Bytes result = host_bytes(len);
        const Point end = queue_copy(stream, result, device_bytes(from, len, stream->device), len);
        if (!await(lock, end, seconds)) return "timeout";
        std::memcpy(to, result.get(), len);
        return "";
    });
}

}  // extern "C"
