// The driver's calls about streams and events.
#include "queue.h"

using namespace stand_in;

namespace {

struct Event {
    int device;
    Point record;
    // The queries that are still to be answered without running anything.
    int delay;
};

std::map<uintptr_t, Event> &events() {
    static auto *const only = new std::map<uintptr_t, Event>;
    return *only;
}

Event &find_event(CUevent handle) {
    const int device = current_device();
    Event &event = look_up(events(), handle, "event");
    require_device(event.device, device, "event");
    return event;
}

}  // namespace

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    return driver_call(__func__, [&](Lock &) {
        const int device = current_device();
        require(flags == CU_STREAM_NON_BLOCKING, CUDA_ERROR_INVALID_VALUE,
                "the stream would wait for the default one, and make that one wait");
        *stream = CUstream(create_stream(device));
        return CUDA_SUCCESS;
    });
}

CUresult cuStreamDestroy_v2(CUstream stream) {
    return driver_call(__func__, [&](Lock &) {
        find_stream(stream);
        require(streams().erase(uintptr_t(stream)), CUDA_ERROR_INVALID_HANDLE,
                "this is the default stream");
        return CUDA_SUCCESS;
    });
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    return driver_call(__func__, [&](Lock &) {
        *status = find_stream(stream)->is_capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE
                                                    : CU_STREAM_CAPTURE_STATUS_NONE;
        return CUDA_SUCCESS;
    });
}

// As with the real driver, the event may be of another device.
CUresult cuStreamWaitEvent(CUstream handle, CUevent event, unsigned flags) {
    return driver_call(__func__, [&](Lock &lock) {
        const StreamPtr stream = stream_for_work(handle);
        require(flags == 0, CUDA_ERROR_INVALID_VALUE, "the flags must be 0");
        const Point record = look_up(events(), event, "event").record;
        // Only this caller waits: other threads' records on an eager stream stay complete.
        if (stream->is_eager) await_or_refuse(lock, record);
        else enqueue(stream, {"cuStreamWaitEvent", record, nullptr});
        return CUDA_SUCCESS;
    });
}

CUresult cuEventCreate(CUevent *event, unsigned) {
    return driver_call(__func__, [&](Lock &) {
        const int device = current_device();
        *event = CUevent(new_handle());
        events()[uintptr_t(*event)] = {device, {}, 0};
        return CUDA_SUCCESS;
    });
}

CUresult cuEventDestroy_v2(CUevent event) {
    return driver_call(__func__, [&](Lock &) {
        find_event(event);
        events().erase(uintptr_t(event));
        return CUDA_SUCCESS;
    });
}

CUresult cuEventRecord(CUevent event_handle, CUstream handle) {
    return driver_call(__func__, [&](Lock &) {
        const StreamPtr stream = stream_for_work(handle);
        Event &event = find_event(event_handle);
        event.record = stream->is_eager ? Point() : enqueue(stream, {"cuEventRecord", {}, nullptr});
        event.delay = draw_delay();
        return CUDA_SUCCESS;
    });
}

// Both take the context to be the current one.
CUresult cuCtxRecordEvent(CUcontext, CUevent handle) {
    return driver_call(__func__, [&](Lock &) {
        Event &event = find_event(handle);
        const StreamPtr all = std::make_shared<Stream>();
        for (const auto &[_, stream] : streams())
            if (stream->device == event.device) enqueue(all, {"a context", end_of(stream), nullptr});
        event.record = end_of(all);
        event.delay = draw_delay();
        return CUDA_SUCCESS;
    });
}

CUresult cuCtxWaitEvent(CUcontext, CUevent handle) {
    return driver_call(__func__, [&](Lock &lock) {
        const Event event = find_event(handle);
        bool has_eager = false;
        for (const auto &[_, stream] : streams()) {
            if (stream->device != event.device) continue;
            if (stream->is_eager) has_eager = true;
            else enqueue(stream, {"cuCtxWaitEvent", event.record, nullptr});
        }
        if (has_eager) await_or_refuse(lock, event.record);
        return CUDA_SUCCESS;
    });
}

CUresult cuEventQuery(CUevent handle) {
    return driver_call(__func__, [&](Lock &) {
        Event &event = find_event(handle);
        if (event.record.is_reached()) return CUDA_SUCCESS;
        if (event.delay == 0) return advance(event.record) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
        --event.delay;
        return CUDA_ERROR_NOT_READY;
    });
}

CUresult cuEventSynchronize(CUevent event) {
    return driver_call(__func__, [&](Lock &lock) {
        // A copy, since the event may change while the lock is let go.
        await_or_refuse(lock, Point(find_event(event).record));
        return CUDA_SUCCESS;
    });
}

CUresult cuStreamSynchronize(CUstream stream) {
    return driver_call(__func__, [&](Lock &lock) {
        await_or_refuse(lock, end_of(stream_for_work(stream)));
        return CUDA_SUCCESS;
    });
}

CUresult cuCtxSynchronize() {
    return driver_call(__func__, [&](Lock &lock) {
        const int device = current_device();
        std::vector<Point> ends;
        for (const auto &[handle, stream] : streams())
            if (stream->device == device) ends.push_back(end_of(stream));
        for (const Point &end : ends) await_or_refuse(lock, end);
        return CUDA_SUCCESS;
    });
}
