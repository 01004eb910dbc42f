// Streams, as queues that run as late as they may.
//
// Nothing runs by itself. Whoever needs a point calls `advance`, which runs only what that point
// depends on. So work that lacks a wait overtakes the work it should have waited for.
#pragma once

#include <deque>
#include <functional>
#include <memory>

#include "state.h"

namespace stand_in {

struct Stream;

// The end of a stream's first `position` pieces of work.
struct Point {
    std::shared_ptr<Stream> stream;
    uint64_t position = 0;

    bool is_reached() const;
};

struct Work {
    // The exported function that queued it.
    const char *name;
    Point after;
    // Returns false if it must be called again. It may throw a `Misuse`, which ends it.
    std::function<bool()> step;
};

struct Stream {
    int device = 0;
    std::deque<Work> queue;
    uint64_t done = 0;
    // A test holds back all work past this position.
    uint64_t limit = UINT64_MAX;
    bool is_capturing = false;
    // It stands for code that the host runs at once, so its callers wait for what they queue.
    bool is_eager = false;
};

using StreamPtr = std::shared_ptr<Stream>;

// By handle.
std::map<uintptr_t, StreamPtr> &streams();
uintptr_t create_stream(int device);
// A stream of the current context, or its default one.
StreamPtr find_stream(CUstream handle);
// The same, for a caller that is going to queue work.
StreamPtr stream_for_work(CUstream handle);

Point end_of(const StreamPtr &stream);
Point enqueue(const StreamPtr &stream, Work work);
// Enqueues, and waits if the stream is eager.
void submit(Lock &lock, const StreamPtr &stream, Work work);

// Whether `later` cannot be reached before `earlier` has been.
bool follows(const Point &later, const Point &earlier);
// Runs what the point depends on, as far as that goes now. Returns whether it has been reached.
bool advance(const Point &point);
// Advances until it has been reached, unlocking in between. Returns false if time ran out.
bool await(Lock &lock, const Point &point, double seconds);
// The same for a driver call, which would have hung.
void await_or_refuse(Lock &lock, const Point &point);

}  // namespace stand_in
