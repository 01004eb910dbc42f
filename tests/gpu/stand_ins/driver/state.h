// What all of the stand-ins share: one lock, and what a test can count, read and inject.
//
// Everything in this namespace expects the lock to be held, unless it takes the lock itself.
#pragma once

#include <cuda.h>

#include <chrono>
#include <cstdint>
#include <list>
#include <map>
#include <mutex>
#include <random>
#include <sstream>
#include <string>
#include <vector>

namespace stand_in {

using Lock = std::unique_lock<std::mutex>;
using Clock = std::chrono::steady_clock;

constexpr int MOST_DEVICES = 64;

struct Injection {
    std::string function;
    int code;
    int skip;
};

struct State {
    std::mutex mutex;
    std::mt19937_64 random;
    std::map<std::string, int64_t> counts;
    int64_t device_bytes = 0, pinned_bytes = 0;
    std::vector<std::string> violations;
    std::list<Injection> injections;
    bool is_silent = false;
    // While it is set, ncclCommAbort does not return: with 1 once it has freed the stream, with 2 before.
    int abort_block = 0;
    // By device, over all communicators that have not been aborted.
    int unfinished_groups[MOST_DEVICES] = {};
};

// This and the other singletons are never destroyed, since threads may outlive `main`.
State &state();

// A call broke a rule. It returns the code, and the reason becomes a violation.
struct Misuse {
    int code;
    std::string reason;
};

template <class... Parts> std::string text(const Parts &...parts) {
    std::ostringstream out;
    (out << ... << parts);
    return out.str();
}

template <class... Parts> void require(bool condition, int code, const Parts &...reason) {
    if (!condition) throw Misuse{code, text(reason...)};
}

std::string setting(const char *name, const std::string &otherwise);
double patience();
double seconds_since(Clock::time_point start);
void violate(const std::string &where, const std::string &reason);
// A seeded number below `limit`.
size_t draw(size_t limit);
// How often to answer "not yet" about something that could be ready.
int draw_delay();
// The code that a test wants from this call, or 0.
int take_injection(const std::string &function);
// A handle that has never been given out, so that a stale one is always noticed.
uintptr_t new_handle();

// The device of this thread's context, which must exist.
int current_device();
// For a call that may wait for the whole device, and so for peers. The call still succeeds.
void check_no_group(const char *function, int device);

// The frame of every exported function: it locks, counts, injects and reports misuse.
template <class Result, class Body> Result serve(const char *function, Body body) {
    Lock lock(state().mutex);
    ++state().counts[function];
    // A negative code stands for a call that has been left out.
    if (int code = take_injection(function)) return Result(code < 0 ? 0 : code);
    try {
        return body(lock);
    } catch (const Misuse &misuse) {
        violate(function, misuse.reason);
        return Result(misuse.code);
    }
}

template <class Body> CUresult driver_call(const char *function, Body body) {
    return serve<CUresult>(function, body);
}

// What a handle stands for.
template <class Map> auto &look_up(Map &map, const void *handle, const char *kind) {
    auto found = map.find(uintptr_t(handle));
    require(found != map.end(), CUDA_ERROR_INVALID_HANDLE, handle, " is no live ", kind);
    return found->second;
}

inline void require_device(int device, int expected, const char *kind) {
    require(device == expected, CUDA_ERROR_INVALID_HANDLE, "the ", kind, " is of device ", device,
            ", but is used on device ", expected);
}

}  // namespace stand_in
