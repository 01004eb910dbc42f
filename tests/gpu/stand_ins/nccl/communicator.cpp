#include "communicator.h"

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "../driver/memory.h"

namespace stand_in {
namespace {

template <class Value> Value value_of(const std::string &bytes) {
    Value value = {};
    bytes.copy(reinterpret_cast<char *>(&value), sizeof value);
    return value;
}

// More can deadlock NCCL before 2.29.7.
constexpr size_t MOST_TRANSFERS = 254;

std::set<const Communicator *> &live_communicators() {
    static auto *const only = new std::set<const Communicator *>;
    return *only;
}

// The same edges, as their other end sees them.
int mirrored(int edges) { return (edges >> SEND & 1) << RECEIVE | (edges >> RECEIVE & 1) << SEND; }

}  // namespace

int nccl_version() { return std::atoi(setting("STAND_IN_NCCL_VERSION", "22809").c_str()); }

std::string &last_error() {
    static auto *const only = new std::string;
    return *only;
}

Communicator::Communicator(const std::string &name, int rank, int size, int device)
    : rank(rank), size(size), device(device), mesh(new Mesh(name, rank, size)), peers(size) {
    char hostname[sizeof Hello::host] = {};
    gethostname(hostname, sizeof hostname - 1);
    Hello hello = {size, nccl_version(), device, {}};
    setting("NCCL_HOSTID", hostname).copy(hello.host, sizeof hello.host - 1);
    for (int peer = 0; peer < size; ++peer) mesh->post(peer, Message::HELLO, bytes_of(hello));
}

void Communicator::start() {
    live_communicators().insert(this);
    listener = std::thread(&Communicator::listen, this);
}

void Communicator::require_own_thread() const {
    require(std::this_thread::get_id() == owner, ncclInvalidUsage,
            "a second thread uses the communicator");
}

void Communicator::fail(ncclResult_t code, const std::string &reason) {
    if (error != ncclSuccess) return;
    error = code;
    last_error() = reason;
    violate(text("NCCL rank ", rank), reason);
}

void Communicator::admit(const Transfer &transfer, const StreamPtr &given) {
    require(!is_finalizing, ncclInvalidUsage, "the communicator has been finalized");
    require(!is_joining && !opening, ncclInvalidArgument, "the last call is still in progress");
    require(transfer.peer >= 0 && transfer.peer < size, ncclInvalidArgument, "there is no rank ",
            transfer.peer);
    require_device(given->device, device, "stream");
    require(!stream || stream == given, ncclInvalidUsage, "the communicator has another stream");
    device_bytes(transfer.address, transfer.len, device);
    stream = given;
}

void Communicator::require_order_with_others() const {
    for (const Communicator *other : live_communicators()) {
        if (other == this || other->device != device) continue;
        const bool is_behind = other->groups.empty() || follows(end_of(stream), other->groups.back()->end);
        require(is_behind && !other->opening, ncclInvalidUsage,
                "another communicator has an unfinished group on device ", device);
    }
}

ncclResult_t Communicator::launch(std::vector<Transfer> transfers,
                                  std::optional<Collective> collective) {
    require_order_with_others();
    require(collective || transfers.size() <= MOST_TRANSFERS, ncclInvalidUsage, "the group has ",
            transfers.size(), " transfers");
    int own[2] = {};
    for (const Transfer &transfer : transfers) own[transfer.direction] += transfer.peer == rank;
    require(own[SEND] == own[RECEIVE], ncclInvalidUsage, "the group has ", own[SEND],
            " sends to its own rank, but ", own[RECEIVE], " receives from it");

    opening = std::make_shared<Group>();
    opening->transfers = std::move(transfers);
    opening->collective = collective;
    opening->injected = take_injection("async");
    for (const Transfer &transfer : opening->transfers) {
        if (collective) break;
        const int edge = 1 << transfer.direction;
        int &open = peers[transfer.peer].open_edges;
        if (!(open & edge)) opening->new_edges[transfer.peer] |= edge;
        state().counts["nccl_peers"] += !open;
        open |= edge;
    }
    for (const auto &[peer, edges] : opening->new_edges)
        mesh->post(peer, Message::OPEN, bytes_of(edges));
    ++state().unfinished_groups[device];
    called = Clock::now();
    delay = draw_delay();
    return delay == 0 && opening->new_edges.empty() && finish_opening() ? ncclSuccess
                                                                        : ncclInProgress;
}

ncclResult_t Communicator::poll() {
    fire_injection();
    if (error == ncclSuccess && is_finalizing) return is_finalized() ? ncclSuccess : ncclInProgress;
    if (error != ncclSuccess || (!is_joining && !opening)) return error;
    if (delay > 0) {
        --delay;
        return ncclInProgress;
    }
    const bool has_ended = is_joining ? finish_joining() : finish_opening();
    return has_ended || error != ncclSuccess ? error : ncclInProgress;
}

bool Communicator::finish_joining() {
    // Until all have our hello, an error here could keep them from finding the same one.
    if (!mesh->is_connected()) return false;
    for (const Peer &peer : peers)
        if (!peer.hello) return false;
    for (int one = 0; one < size; ++one) {
        const Hello &hello = *peers[one].hello;
        if (hello.version != peers[rank].hello->version)
            fail(ncclInvalidUsage, text("rank ", one, " has version ", hello.version));
        for (int other = 0; other < one; ++other) {
            const Hello &earlier = *peers[other].hello;
            if (hello.device == earlier.device && !std::strcmp(hello.host, earlier.host))
                fail(ncclInvalidUsage, text("Duplicate GPU detected: ranks ", other, " and ", one,
                                            " are both on device ", hello.device));
        }
    }
    is_joining = false;
    return true;
}

bool Communicator::finish_opening() {
    auto &edges = opening->new_edges;
    for (auto edge = edges.begin(); edge != edges.end(); edge = edges.erase(edge)) {
        std::deque<int> &theirs = peers[edge->first].openings;
        if (theirs.empty()) return false;
        if (mirrored(theirs.front()) != edge->second) {
            fail(ncclInvalidUsage, text("rank ", edge->first, " opens other edges in its group"));
            return false;
        }
        theirs.pop_front();
    }
    const GroupPtr group = groups.emplace_back(std::move(opening));
    auto step = [self = shared_from_this(), group] { return self->step(*group); };
    group->end = enqueue(stream, {"ncclGroupEnd", {}, step});
    mesh->ring();
    return true;
}

void Communicator::finalize() {
    require(groups.empty() && !opening, ncclInvalidUsage, "a group is unfinished");
    is_finalizing = true;
    for (int peer = 0; peer < size; ++peer) mesh->post(peer, Message::FINALIZED);
}

bool Communicator::is_finalized() const {
    return std::all_of(peers.begin(), peers.end(), [](auto &peer) { return peer.has_finalized; });
}

void Communicator::abort(Lock &lock) {
    live_communicators().erase(this);
    is_aborted = true;
    // For a group that some thread still has open.
    error = ncclInvalidUsage;
    state().unfinished_groups[device] -= groups.size() + bool(opening);
    // Those that have not begun follow when the stream gets to them.
    if (!groups.empty() && groups.front()->started) advance(groups.front()->end);
    groups.clear();
    opening.reset();
    mesh->ring();
    lock.unlock();
    listener.join();
    lock.lock();
    mesh.reset();
}

void Communicator::listen() {
    Lock lock(state().mutex);
    while (!is_aborted) {
        for (Message &message : mesh->exchange()) hear(message);
        serve_peers();
        check_patience();
        // Nothing rings when a peer begins to listen, or when a test releases a stream.
        const int milliseconds = !mesh->is_connected() || !groups.empty() ? 2 : 50;
        std::vector<pollfd> interests = mesh->interests();
        lock.unlock();
        ::poll(interests.data(), interests.size(), milliseconds);
        lock.lock();
    }
}

void Communicator::hear(Message &message) {
    if (message.kind == Message::HELLO) {
        const int theirs = value_of<Hello>(message.body).size;
        if (theirs != size)
            fail(ncclInvalidUsage, text("rank ", message.from, " counts ", theirs, " ranks"));
    }
    if (message.from >= size) return;
    Peer &peer = peers[message.from];
    switch (message.kind) {
    case Message::HELLO: peer.hello = value_of<Hello>(message.body); break;
    case Message::OPEN: peer.openings.push_back(value_of<int>(message.body)); break;
    case Message::SENDING: peer.offers[RECEIVE].push_back(value_of<Shape>(message.body)); break;
    case Message::RECEIVING: peer.offers[SEND].push_back(value_of<Shape>(message.body)); break;
    case Message::DATA: peer.data.push_back(std::move(message.body)); break;
    case Message::DELIVERED: ++peer.deliveries; break;
    case Message::FINALIZED: peer.has_finalized = true; break;
    }
}

void Communicator::check_patience() {
    if (error != ncclSuccess || state().is_silent) return;
    std::string waits;
    const Group *running = groups.empty() ? nullptr : groups.front().get();
    if (running && running->started && seconds_since(*running->started) > seconds) {
        for (const Transfer &transfer : running->transfers)
            if (transfer.stage != Transfer::DONE)
                waits += text("; for rank ", transfer.peer, " to ",
                              transfer.direction == SEND ? "receive " : "send ", transfer.len,
                              " bytes");
    } else if (is_joining && seconds_since(called) > seconds) {
        for (int peer = 0; peer < size; ++peer)
            if (!peers[peer].hello) waits += text("; for rank ", peer, " to join");
    } else if (opening && seconds_since(called) > seconds) {
        for (const auto &[peer, edges] : opening->new_edges)
            if (peers[peer].openings.empty())
                waits += text("; for rank ", peer, " to open a new edge");
    }
    if (!waits.empty()) fail(ncclRemoteError, text("has waited ", seconds, " s", waits.substr(1)));
}

}  // namespace stand_in
