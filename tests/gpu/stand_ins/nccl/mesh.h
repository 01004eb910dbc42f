// Ordered messages between the ranks of one communicator, a rank's to itself included.
//
// The sockets have abstract names, so a process that is killed leaves nothing behind. Nothing here
// blocks. Messages to a dead rank vanish, and none says that it has died.
#pragma once

#include <poll.h>

#include <list>
#include <string>
#include <string_view>
#include <vector>

namespace stand_in {

struct Message {
    enum Kind : int {
        // Carries a `Hello`.
        HELLO,
        // The new edges of a group, as its sender sees them.
        OPEN,
        // A send or a receive has begun to run. These carry its `Shape`.
        SENDING,
        RECEIVING,
        DATA,
        DELIVERED,
        FINALIZED,
    };

    Kind kind;
    int from;
    std::string body;
};

class Mesh {
public:
    // Throws a `Misuse` if another process has taken this rank.
    Mesh(const std::string &name, int rank, int size);

    void post(int peer, Message::Kind kind, std::string_view body = {});
    // Connects, writes and reads as far as that goes now.
    std::vector<Message> exchange();
    // Whether the peer will get all that has been posted, even if this rank goes away.
    bool is_flushed(int peer) const;
    bool is_connected() const;
    // What to poll before the next exchange.
    std::vector<pollfd> interests() const;
    // Ends that poll.
    void ring();

private:
    struct Descriptor {
        int fd;
        explicit Descriptor(int fd = -1) : fd(fd) {}
        Descriptor(const Descriptor &) = delete;
        ~Descriptor();
    };

    // Each socket carries one direction, so closing it never discards what it has sent.
    struct Outlet {
        Descriptor socket;
        bool is_connected = false;
        std::string bytes;
        size_t written = 0;
    };

    struct Inlet {
        Descriptor socket;
        std::string bytes;
        explicit Inlet(int fd) : socket(fd) {}
    };

    void flush(int peer);
    // Returns false once the other end has closed.
    bool drain(Inlet &inlet, std::vector<Message> &messages);

    const std::string name;
    const int rank;
    Descriptor listener, bell;
    std::vector<Outlet> outlets;
    std::list<Inlet> inlets;
};

}  // namespace stand_in
