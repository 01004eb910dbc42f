// Device and pinned memory. No address is ever reused, so a stale one is always noticed.
#pragma once

#include <memory>

#include "state.h"

namespace stand_in {

// Bits 48 to 55 tag a device address. The host faults on any of them, even where it ignores the
// top byte. A posed address has the device's number there too, above its host address.
constexpr int TAG_SHIFT = 48;
constexpr uint64_t ALLOCATED = 0x40, POSED = 0x80;

// It reads as NaN in every floating-point type.
constexpr int POISON = 0xff;

// Holding this keeps the hidden memory, but does not keep its address valid.
using Bytes = std::shared_ptr<char>;

enum class Owner { DRIVER_API, TEST };

// These two give 0 if there is no room.
CUdeviceptr allocate_device(int device, size_t len, Owner owner);
void *allocate_pinned(size_t len);
void free_device(CUdeviceptr address, Owner owner);
void free_pinned(void *address);

// The memory behind an address, which must be live, in bounds and on that device.
Bytes device_bytes(CUdeviceptr address, size_t len, int device);
// The same for work that is running, which has no caller to refuse: null after a violation.
Bytes device_bytes_or_report(const char *work, CUdeviceptr address, size_t len, int device);
// If the address has ever been pinned, it must be live and in bounds.
bool is_pinned(const void *address, size_t len);

}  // namespace stand_in
