// What a collective sends, and what it makes of what has come.
#include <cstring>

#include "../driver/memory.h"
#include "communicator.h"

namespace stand_in {
namespace {

#ifdef __aarch64__
using Half = __fp16;
#else
using Half = _Float16;
#endif

struct Brain {
    uint16_t bits;
    Brain(float number = 0) {
        uint32_t wide;
        std::memcpy(&wide, &number, sizeof wide);
        bits = number != number ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
    }
    operator float() const {
        const uint32_t wide = uint32_t(bits) << 16;
        float number;
        std::memcpy(&number, &wide, sizeof number);
        return number;
    }
};

template <class T, class Wide = T> std::string reduce_as(const std::vector<std::string> &terms) {
    std::string result = terms[0];
    for (size_t at = 0; at < result.size(); at += sizeof(T)) {
        T sum = T(0), term;
        for (size_t rank = terms.size(); rank-- > 0;) {
            std::memcpy(&term, &terms[rank][at], sizeof term);
            sum = T(Wide(sum) + Wide(term));
        }
        std::memcpy(&result[at], &sum, sizeof sum);
    }
    return result;
}

}  // namespace

size_t size_of(ncclDataType_t type) {
    switch (type) {
    case ncclInt8: case ncclUint8: return 1;
    case ncclFloat16: case ncclBfloat16: return 2;
    case ncclInt32: case ncclUint32: case ncclFloat32: return 4;
    case ncclInt64: case ncclUint64: case ncclFloat64: return 8;
    default: throw Misuse{ncclInvalidArgument, text("there is no type ", type)};
    }
}

std::string reduce(const std::vector<std::string> &terms, ncclDataType_t type) {
    switch (type) {
    case ncclFloat16: return reduce_as<Half, float>(terms);
    case ncclBfloat16: return reduce_as<Brain, float>(terms);
    case ncclFloat32: return reduce_as<float>(terms);
    case ncclFloat64: return reduce_as<double>(terms);
    case ncclInt8: case ncclUint8: return reduce_as<uint8_t>(terms);
    case ncclInt32: case ncclUint32: return reduce_as<uint32_t>(terms);
    default: return reduce_as<uint64_t>(terms);
    }
}

size_t Communicator::output_len(const Collective &collective) const {
    const size_t len = collective.count * size_of(collective.type);
    return collective.kind == Collective::ALLGATHER ? len * size : len;
}

std::vector<Transfer> Communicator::expand(const Collective &collective, const StreamPtr &given) {
    const auto &[kind, input, output, count, type, argument] = collective;
    const size_t len = count * size_of(type);
    const bool is_broadcast = kind == Collective::BROADCAST;
    require(is_broadcast ? argument >= 0 && argument < size : argument == ncclSum,
            ncclInvalidArgument, "the root or operator is ", argument);
    require(input == output || input + len <= output || output + output_len(collective) <= input,
            ncclInvalidArgument, "the input and the output overlap");
    device_bytes(output, output_len(collective), device);
    const Shape shape = {count, type, kind + 4 * argument};
    std::vector<Transfer> transfers;
    for (int peer = 0; peer < size; ++peer) {
        if (!is_broadcast || rank == argument) transfers.push_back({SEND, peer, input, len, shape});
        if (!is_broadcast || peer == argument) transfers.push_back({RECEIVE, peer, output, len, shape});
    }
    for (const Transfer &transfer : transfers) admit(transfer, given);
    return transfers;
}

void Communicator::spoil(const Collective &collective) {
    const bool is_source = collective.kind == Collective::BROADCAST && collective.argument == rank;
    if (is_source && collective.input == collective.output) return;
    const size_t len = output_len(collective);
    if (Bytes bytes = device_bytes_or_report("a collective", collective.output, len, device))
        std::memset(bytes.get(), POISON, len);
}

void Communicator::finish(const Collective &collective, const std::vector<Transfer> &transfers) {
    std::vector<std::string> parts;
    for (const Transfer &transfer : transfers)
        if (transfer.direction == RECEIVE) parts.push_back(transfer.received);
    if (collective.kind == Collective::ALLREDUCE)
        parts = {reduce(parts, collective.type)};
    const size_t len = output_len(collective);
    const Bytes bytes = device_bytes_or_report("a collective", collective.output, len, device);
    for (size_t index = 0; bytes && index < parts.size(); ++index)
        parts[index].copy(bytes.get() + index * parts[index].size(), parts[index].size());
}

}  // namespace stand_in
