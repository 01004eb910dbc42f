// A nonblocking communicator. communicator.cpp has its life, and transfers.cpp moves its data.
//
// A call in progress ends only when it is polled, so a caller that does not poll gets nowhere.
// A thread of its own answers the peers, and runs the stream as far as they need it.
#pragma once

#include <optional>
#include <thread>

#include "../driver/queue.h"
#include "interface.h"
#include "mesh.h"

namespace stand_in {

// These also index what is kept by direction.
enum Direction { SEND, RECEIVE };

// What both ends of a transfer must agree on.
struct Shape {
    size_t count;
    ncclDataType_t type;
    // Zero for a send, and otherwise which collective it is a part of, with its operator or root.
    int collective = 0;
};

struct Transfer {
    Direction direction;
    int peer;
    CUdeviceptr address;
    size_t len;
    Shape shape;
    enum { UNMATCHED, MATCHED, DONE } stage = UNMATCHED;
    // What a collective has received.
    std::string received = {};
};

// It runs as a transfer of each input to every rank that needs it.
struct Collective {
    enum Kind { ALLREDUCE = 1, BROADCAST, ALLGATHER } kind;
    CUdeviceptr input, output;
    size_t count;
    ncclDataType_t type;
    // The operator, or the root.
    int argument;
};

size_t size_of(ncclDataType_t type);
// Adds as a ring may: in another order than the ranks', and rounding after each term.
std::string reduce(const std::vector<std::string> &terms, ncclDataType_t type);

struct Group {
    std::vector<Transfer> transfers;
    std::optional<Collective> collective;
    // By peer, a bit for each direction that this group is the first to use.
    std::map<int, int> new_edges;
    // The asynchronous error that a test wants of it.
    int injected = 0;
    Point end;
    // When it became the stream's running work.
    std::optional<Clock::time_point> started;
    bool is_announced = false;
};

struct Hello {
    int size;
    int version;
    // A device's UUID is made of its number.
    int device;
    char host[256];
};

// What has come from one rank, and has yet to be used.
struct Peer {
    std::optional<Hello> hello;
    std::deque<int> openings;
    // Its running transfers, by the direction of ours that would match them.
    std::deque<Shape> offers[2];
    std::deque<std::string> data;
    int deliveries = 0;
    // A bit for each direction that we have used.
    int open_edges = 0;
    bool has_finalized = false;
};

template <class Value> std::string_view bytes_of(const Value &value) {
    return {reinterpret_cast<const char *>(&value), sizeof value};
}

int nccl_version();
// For ncclGetLastError.
std::string &last_error();

class Communicator : public std::enable_shared_from_this<Communicator> {
public:
    Communicator(const std::string &name, int rank, int size, int device);

    // Begins to answer peers. From then on it lives until it is aborted.
    void start();
    // Throws unless a transfer may be added to a group now.
    void admit(const Transfer &transfer, const StreamPtr &stream);
    // The transfers of a collective, which it admits.
    std::vector<Transfer> expand(const Collective &collective, const StreamPtr &stream);
    // Ends a group, with success or ncclInProgress.
    ncclResult_t launch(std::vector<Transfer> transfers, std::optional<Collective> collective);
    // From then on, `poll` says whether all ranks have done this.
    void finalize();
    bool is_finalized() const;
    // What ncclCommGetAsyncError gives.
    ncclResult_t poll();
    // This lets go of the lock for a while.
    void abort(Lock &lock);
    void require_own_thread() const;
    // The calling thread is the only one that may use it from now on.
    void take_over() { owner = std::this_thread::get_id(); }

    ncclResult_t error = ncclSuccess;

private:
    using GroupPtr = std::shared_ptr<Group>;

    // Records a violation, and stops all work until the abort.
    void fail(ncclResult_t code, const std::string &reason);
    bool finish_joining();
    bool finish_opening();
    void listen();
    void hear(Message &message);
    void check_patience();

    void fire_injection();
    // The work of a group on its stream. Returns whether it has finished.
    bool step(Group &group);
    void move(Transfer &transfer);
    void spoil(const Transfer &transfer);
    void spoil(const Collective &collective);
    void finish(const Collective &collective, const std::vector<Transfer> &transfers);
    size_t output_len(const Collective &collective) const;
    void require_order_with_others() const;
    // Runs the stream up to the last group that has begun, or that a peer waits for.
    void serve_peers();

    const int rank, size, device;
    const double seconds = patience();
    std::thread::id owner = std::this_thread::get_id();
    // Null after the abort.
    std::unique_ptr<Mesh> mesh;
    std::thread listener;
    bool is_aborted = false;
    std::vector<Peer> peers;
    StreamPtr stream;

    // The call in progress, if any: the init, or the end of a group.
    bool is_joining = true, is_finalizing = false;
    GroupPtr opening;
    Clock::time_point called = Clock::now();
    int delay = draw_delay();

    // Those on the stream, oldest first.
    std::deque<GroupPtr> groups;
};

}  // namespace stand_in
