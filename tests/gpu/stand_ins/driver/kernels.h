// The product's kernels, compiled for the host.
#pragma once

#include "state.h"

namespace stand_in {

struct Kernel;

// Null if there is none of that name.
const Kernel *find_kernel(const std::string &name);
// Runs the whole grid on the plan at that device address.
void run_kernel(const Kernel &, unsigned blocks, unsigned threads, CUdeviceptr plan, int device);

}  // namespace stand_in
