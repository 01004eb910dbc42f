// The real nccl.h. The CUDA runtime's headers that it includes need the compiler's wheel, which
// torch does not install, so they are skipped: it takes only two handle types from them.
#pragma once

#include <cuda.h>

#define __CUDA_RUNTIME_H__
#define __CUDA_FP16_H__
typedef CUstream cudaStream_t;
typedef CUevent cudaEvent_t;

#include <nccl.h>
