// How a group runs on its stream.
//
// Both ends announce a transfer once its group runs. The sender then sends the data, and finishes
// only when it hears of their delivery. So nothing is buffered, as far as a caller can tell.
#include <cstring>
#include <utility>

#include "../driver/memory.h"
#include "communicator.h"

namespace stand_in {

void Communicator::fire_injection() {
    // Only the oldest group fails, so that those before it finish as usual.
    if (error != ncclSuccess || groups.empty() || !groups.front()->injected) return;
    error = ncclResult_t(groups.front()->injected);
    last_error() = "a test has injected this error";
}

bool Communicator::step(Group &group) {
    if (is_aborted) {
        for (const Transfer &transfer : group.transfers)
            if (transfer.stage != Transfer::DONE) spoil(transfer);
        if (group.collective) spoil(*group.collective);
        return true;
    }
    fire_injection();
    if (!group.started || state().is_silent) group.started = Clock::now();
    if (error != ncclSuccess || state().is_silent) return false;
    if (!std::exchange(group.is_announced, true)) {
        for (const Transfer &transfer : group.transfers) {
            spoil(transfer);
            const auto kind = transfer.direction == SEND ? Message::SENDING : Message::RECEIVING;
            mesh->post(transfer.peer, kind, bytes_of(transfer.shape));
        }
    }
    for (Transfer &transfer : group.transfers)
        if (error == ncclSuccess) move(transfer);
    // A peer's send must still finish if this rank aborts as soon as its own group has.
    for (const Transfer &transfer : group.transfers)
        if (transfer.stage != Transfer::DONE || !mesh->is_flushed(transfer.peer)) return false;
    if (group.collective) finish(*group.collective, group.transfers);
    groups.pop_front();
    --state().unfinished_groups[device];
    return true;
}

// From the start of a receive until its end, its memory holds garbage.
void Communicator::spoil(const Transfer &transfer) {
    if (transfer.direction == SEND || transfer.shape.collective) return;
    if (Bytes bytes = device_bytes_or_report("ncclRecv", transfer.address, transfer.len, device))
        std::memset(bytes.get(), POISON, transfer.len);
}

void Communicator::move(Transfer &transfer) {
    const bool is_send = transfer.direction == SEND;
    auto memory = [&] {
        const char *name = is_send ? "ncclSend" : "ncclRecv";
        return device_bytes_or_report(name, transfer.address, transfer.len, device);
    };
    Peer &peer = peers[transfer.peer];
    std::deque<Shape> &offers = peer.offers[transfer.direction];
    if (transfer.stage == Transfer::UNMATCHED && !offers.empty()) {
        const Shape ours = transfer.shape, theirs = offers.front();
        if (ours.collective != theirs.collective)
            return fail(ncclInvalidUsage, text("mismatch: rank ", transfer.peer, " makes another call"));
        if (ours.count != theirs.count || ours.type != theirs.type)
            return fail(ncclInvalidUsage,
                        text("mismatch: it ", is_send ? "sends " : "receives ", ours.count,
                             " of type ", ours.type, ", but rank ", transfer.peer,
                             is_send ? " receives " : " sends ", theirs.count, " of type ",
                             theirs.type));
        offers.pop_front();
        transfer.stage = Transfer::MATCHED;
        if (is_send) {
            if (Bytes bytes = memory())
                mesh->post(transfer.peer, Message::DATA, {bytes.get(), transfer.len});
            else mesh->post(transfer.peer, Message::DATA, std::string(transfer.len, char(POISON)));
            state().counts["nccl_bytes_sent"] += transfer.len;
        }
    }
    if (transfer.stage != Transfer::MATCHED) return;
    if (is_send && peer.deliveries > 0) {
        --peer.deliveries;
        // The source must have lived until now, although it has been read.
        memory();
        transfer.stage = Transfer::DONE;
    } else if (!is_send && !peer.data.empty()) {
        if (transfer.shape.collective) transfer.received = std::move(peer.data.front());
        else if (Bytes bytes = memory()) peer.data.front().copy(bytes.get(), transfer.len);
        peer.data.pop_front();
        mesh->post(transfer.peer, Message::DELIVERED);
        transfer.stage = Transfer::DONE;
    }
}

void Communicator::serve_peers() {
    Point needed;
    // By peer and direction, the offers that earlier transfers will take.
    std::map<std::pair<int, Direction>, size_t> taken;
    for (const GroupPtr &group : groups) {
        if (group->started) needed = group->end;
        for (const Transfer &transfer : group->transfers) {
            if (transfer.stage != Transfer::UNMATCHED) continue;
            const size_t offered = peers[transfer.peer].offers[transfer.direction].size();
            if (taken[{transfer.peer, transfer.direction}]++ < offered) needed = group->end;
        }
    }
    advance(needed);
}

}  // namespace stand_in
