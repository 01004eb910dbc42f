// The threads of one block of a kernel, as coroutines that take turns from barrier to barrier.
#pragma once

#include <functional>

namespace stand_in {

// Runs `body` for each thread. `enter` hears whose turn it is. The order of the turns is drawn
// anew after each barrier, so a missing one gives wrong numbers.
void run_block(unsigned threads, const std::function<void(unsigned)> &enter,
               const std::function<void()> &body);
// What `__syncthreads` does.
void wait_at_barrier();

}  // namespace stand_in
