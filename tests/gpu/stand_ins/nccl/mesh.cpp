#include "mesh.h"

#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "../driver/state.h"
#include "interface.h"

namespace stand_in {
namespace {

struct Header {
    Message::Kind kind;
    int from;
    size_t len;
};

constexpr int SOCKET_FLAGS = SOCK_NONBLOCK | SOCK_CLOEXEC;

int opened(int fd) {
    require(fd >= 0, ncclSystemError, "cannot open a descriptor: ", std::strerror(errno));
    return fd;
}

// Binds or connects.
template <class Call> bool at_address(Call call, int fd, const std::string &name, int rank) {
    sockaddr_un address = {AF_UNIX, {}};
    text(name, "-", rank).copy(address.sun_path + 1, sizeof address.sun_path - 1);
    return call(fd, reinterpret_cast<sockaddr *>(&address), sizeof address) == 0;
}

}  // namespace

Mesh::Descriptor::~Descriptor() {
    if (fd >= 0) close(fd);
}

Mesh::Mesh(const std::string &name, int rank, int size) : name(name), rank(rank), outlets(size) {
    bell.fd = opened(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC));
    listener.fd = opened(socket(AF_UNIX, SOCK_STREAM | SOCKET_FLAGS, 0));
    require(at_address(bind, listener.fd, name, rank), ncclInvalidUsage, "rank ", rank,
            " of this communicator exists already");
    listen(listener.fd, SOMAXCONN);
    for (Outlet &outlet : outlets)
        outlet.socket.fd = opened(socket(AF_UNIX, SOCK_STREAM | SOCKET_FLAGS, 0));
}

void Mesh::post(int peer, Message::Kind kind, std::string_view body) {
    const Header header = {kind, rank, body.size()};
    outlets[peer].bytes.append(reinterpret_cast<const char *>(&header), sizeof header).append(body);
    flush(peer);
    if (!is_flushed(peer)) ring();
}

void Mesh::flush(int peer) {
    auto &[socket, is_connected, bytes, written] = outlets[peer];
    is_connected = is_connected || at_address(connect, socket.fd, name, peer);
    if (!is_connected) return;
    while (written < bytes.size()) {
        const ssize_t len = send(socket.fd, &bytes[written], bytes.size() - written, MSG_NOSIGNAL);
        if (len >= 0) written += len;
        else if (errno == EAGAIN || errno == EINTR) return;
        else break;
    }
    bytes.clear();
    written = 0;
}

bool Mesh::drain(Inlet &inlet, std::vector<Message> &messages) {
    char chunk[1 << 16];
    ssize_t len;
    while ((len = read(inlet.socket.fd, chunk, sizeof chunk)) > 0) inlet.bytes.append(chunk, len);
    const bool is_open = len < 0 && (errno == EAGAIN || errno == EINTR);
    size_t used = 0;
    for (Header header; inlet.bytes.size() - used >= sizeof header;) {
        std::memcpy(&header, &inlet.bytes[used], sizeof header);
        const size_t start = used + sizeof header;
        if (inlet.bytes.size() - start < header.len) break;
        messages.push_back({header.kind, header.from, inlet.bytes.substr(start, header.len)});
        used = start + header.len;
    }
    inlet.bytes.erase(0, used);
    return is_open;
}

std::vector<Message> Mesh::exchange() {
    eventfd_t rings;
    eventfd_read(bell.fd, &rings);
    for (size_t peer = 0; peer < outlets.size(); ++peer) flush(peer);
    for (int fd; (fd = accept4(listener.fd, nullptr, nullptr, SOCKET_FLAGS)) >= 0;)
        inlets.emplace_back(fd);
    std::vector<Message> messages;
    inlets.remove_if([&](Inlet &inlet) { return !drain(inlet, messages); });
    return messages;
}

bool Mesh::is_flushed(int peer) const { return outlets[peer].bytes.empty(); }

bool Mesh::is_connected() const {
    auto is_connected = [](const Outlet &outlet) { return outlet.is_connected; };
    return std::all_of(outlets.begin(), outlets.end(), is_connected);
}

std::vector<pollfd> Mesh::interests() const {
    std::vector<pollfd> all = {{bell.fd, POLLIN, 0}, {listener.fd, POLLIN, 0}};
    for (const Inlet &inlet : inlets) all.push_back({inlet.socket.fd, POLLIN, 0});
    for (const Outlet &outlet : outlets)
        if (outlet.is_connected && !outlet.bytes.empty())
            all.push_back({outlet.socket.fd, POLLOUT, 0});
    return all;
}

void Mesh::ring() { eventfd_write(bell.fd, 1); }

}  // namespace stand_in
