#include "memory.h"

#include <sys/mman.h>

#include <cstdlib>
#include <cstring>

namespace stand_in {
namespace {

constexpr size_t ALIGNMENT = 256;
constexpr size_t LARGEST = size_t(16) << 30;
constexpr int PINNED = -1;

struct Block {
    uint64_t start;
    size_t len;
    int device;
    Owner owner;
    // Null once the block has been freed.
    Bytes bytes;
};

std::map<uint64_t, Block> &blocks() {
    static auto *const only = new std::map<uint64_t, Block>;
    return *only;
}

Block *block_at(uint64_t address) {
    auto after = blocks().upper_bound(address);
    if (after == blocks().begin()) return nullptr;
    Block &block = std::prev(after)->second;
    return address == block.start || address - block.start < block.len ? &block : nullptr;
}

void require_inside(const Block &block, uint64_t address, size_t len) {
    require(block.bytes != nullptr, CUDA_ERROR_INVALID_VALUE, (void *)address, " has been freed");
    const size_t offset = address - block.start;
    require(len <= block.len - offset, CUDA_ERROR_INVALID_VALUE, len, " bytes at offset ", offset,
            " are out of bounds of a block of ", block.len);
}

Block &whole_block(uint64_t address, bool pinned, Owner owner) {
    Block *block = block_at(address);
    require(block && block->start == address && (block->device == PINNED) == pinned &&
                block->owner == owner,
            CUDA_ERROR_INVALID_VALUE, (void *)address, " is not the caller's to free this way");
    require_inside(*block, address, 0);
    return *block;
}

}  // namespace

CUdeviceptr allocate_device(int device, size_t len, Owner owner) {
    static uint64_t next = ALLOCATED << TAG_SHIFT;
    if (len > LARGEST) return 0;
    // The gap keeps an address just past one block out of the next.
    const size_t room = (len / ALIGNMENT + 2) * ALIGNMENT;
    Bytes bytes(static_cast<char *>(std::aligned_alloc(ALIGNMENT, room)), std::free);
    if (!bytes) return 0;
    std::memset(bytes.get(), POISON, room);
    const uint64_t start = next;
    next += room;
    blocks()[start] = {start, len, device, owner, bytes};
    if (owner == Owner::DRIVER_API) state().device_bytes += len;
    return start;
}

void free_device(CUdeviceptr address, Owner owner) {
    Block &block = whole_block(address, false, owner);
    if (owner == Owner::DRIVER_API) state().device_bytes -= block.len;
    block.bytes.reset();
}

void *allocate_pinned(size_t len) {
    if (len > LARGEST) return nullptr;
    constexpr int FLAGS = MAP_PRIVATE | MAP_ANONYMOUS;
    void *start = mmap(nullptr, len, PROT_READ | PROT_WRITE, FLAGS, -1, 0);
    if (start == MAP_FAILED) return nullptr;
    std::memset(start, POISON, len);
    // Freeing gives up the pages but keeps their addresses, where the host then faults.
    auto retire = [len](char *at) { mmap(at, len, PROT_NONE, FLAGS | MAP_FIXED, -1, 0); };
    const Bytes bytes(static_cast<char *>(start), retire);
    blocks()[uint64_t(start)] = {uint64_t(start), len, PINNED, Owner::DRIVER_API, bytes};
    state().pinned_bytes += len;
    return start;
}

void free_pinned(void *address) {
    Block &block = whole_block(uint64_t(address), true, Owner::DRIVER_API);
    state().pinned_bytes -= block.len;
    block.bytes.reset();
}

Bytes device_bytes(CUdeviceptr address, size_t len, int device) {
    static char nothing;
    if (len == 0) return Bytes(Bytes(), &nothing);
    const uint64_t tag = address >> TAG_SHIFT;
    if (tag >= POSED && tag < POSED + MOST_DEVICES) {
        require_device(tag - POSED, device, "memory");
        return Bytes(Bytes(), reinterpret_cast<char *>(address - (tag << TAG_SHIFT)));
    }
    const Block *block = block_at(address);
    require(block && block->device != PINNED, CUDA_ERROR_INVALID_VALUE, (void *)address,
            " is not device memory");
    require_inside(*block, address, len);
    require_device(block->device, device, "memory");
    return Bytes(block->bytes, block->bytes.get() + (address - block->start));
}

Bytes device_bytes_or_report(const char *work, CUdeviceptr address, size_t len, int device) {
    try {
        return device_bytes(address, len, device);
    } catch (const Misuse &misuse) {
        violate(text(work, ", when it ran"), misuse.reason);
        return nullptr;
    }
}

bool is_pinned(const void *address, size_t len) {
    require(address && uint64_t(address) >> TAG_SHIFT == 0, CUDA_ERROR_INVALID_VALUE, address,
            " is not host memory");
    const Block *block = block_at(uint64_t(address));
    if (block) require_inside(*block, uint64_t(address), len);
    return block != nullptr;
}

}  // namespace stand_in
