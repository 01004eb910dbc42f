#include "queue.h"

#include <algorithm>
#include <thread>

namespace stand_in {
namespace {

// How far one stream must run. A vector of these keeps the order of draws free of addresses.
struct Need {
    StreamPtr stream;
    uint64_t position;
    bool is_stuck;
};

// Unless it `ignores_holds`, work behind one is left out: what that waits for is not needed yet.
void gather(const Point &point, std::vector<Need> &needs, bool ignores_holds = false) {
    if (point.is_reached()) return;
    const Stream &stream = *point.stream;
    auto is_same = [&](const Need &need) { return need.stream == point.stream; };
    auto need = std::find_if(needs.begin(), needs.end(), is_same);
    if (need == needs.end()) need = needs.insert(need, {point.stream, stream.done, false});
    const uint64_t from = need->position;
    const uint64_t to = ignores_holds ? point.position : std::min(point.position, stream.limit);
    need->position = std::max(from, to);
    for (uint64_t at = from; at < to; ++at)
        gather(stream.queue[at - stream.done].after, needs, ignores_holds);
}

bool run_first(Stream &stream) {
    Work &work = stream.queue.front();
    try {
        if (work.step && !work.step()) return false;
    } catch (const Misuse &misuse) {
        violate(text(work.name, ", when it ran"), misuse.reason);
    }
    stream.queue.pop_front();
    ++stream.done;
    return true;
}

}  // namespace

bool Point::is_reached() const { return !stream || stream->done >= position; }

std::map<uintptr_t, StreamPtr> &streams() {
    static auto *const only = new std::map<uintptr_t, StreamPtr>;
    return *only;
}

uintptr_t create_stream(int device) {
    const uintptr_t handle = new_handle();
    (streams()[handle] = std::make_shared<Stream>())->device = device;
    return handle;
}

StreamPtr find_stream(CUstream handle) {
    static uintptr_t defaults[MOST_DEVICES];
    const int device = current_device();
    if (!handle || handle == CU_STREAM_LEGACY || handle == CU_STREAM_PER_THREAD) {
        if (!defaults[device]) defaults[device] = create_stream(device);
        handle = CUstream(defaults[device]);
    }
    const StreamPtr stream = look_up(streams(), handle, "stream");
    require_device(stream->device, device, "stream");
    return stream;
}

StreamPtr stream_for_work(CUstream handle) {
    const StreamPtr stream = find_stream(handle);
    require(!stream->is_capturing, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
            "the stream is capturing a graph");
    return stream;
}

Point end_of(const StreamPtr &stream) { return {stream, stream->done + stream->queue.size()}; }

Point enqueue(const StreamPtr &stream, Work work) {
    stream->queue.push_back(std::move(work));
    return end_of(stream);
}

void submit(Lock &lock, const StreamPtr &stream, Work work) {
    const Point end = enqueue(stream, std::move(work));
    if (stream->is_eager) await_or_refuse(lock, end);
}

bool follows(const Point &later, const Point &earlier) {
    std::vector<Need> needs;
    gather(later, needs, true);
    auto covers = [&](const Need &need) {
        return need.stream == earlier.stream && need.position >= earlier.position;
    };
    return earlier.is_reached() || std::any_of(needs.begin(), needs.end(), covers);
}

bool advance(const Point &point) {
    std::vector<Need> needs;
    gather(point, needs);
    for (;;) {
        std::vector<Need *> ready;
        for (Need &need : needs)
            if (!need.is_stuck && need.stream->done < need.position &&
                need.stream->queue.front().after.is_reached())
                ready.push_back(&need);
        if (ready.empty()) return point.is_reached();
        Need &chosen = *ready[ready.size() == 1 ? 0 : draw(ready.size())];
        chosen.is_stuck = !run_first(*chosen.stream);
    }
}

bool await(Lock &lock, const Point &point, double seconds) {
    const auto start = Clock::now();
    while (!advance(point)) {
        if (seconds_since(start) > seconds) return false;
        lock.unlock();
        std::this_thread::sleep_for(std::chrono::microseconds(200));
        lock.lock();
    }
    return true;
}

void await_or_refuse(Lock &lock, const Point &point) {
    // Longer than NCCL's patience, whose diagnosis says more and leads to an abort.
    const double seconds = 3 * patience();
    require(await(lock, point, seconds), CUDA_ERROR_LAUNCH_TIMEOUT, "it has waited ", seconds,
            " s for a stream that is held or stuck");
}

}  // namespace stand_in
