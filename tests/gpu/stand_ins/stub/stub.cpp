// What a CUDA toolkit has as libcuda.so, for linking. The product must never load it.
#include <cuda.h>

CUresult cuInit(unsigned) { return CUDA_ERROR_STUB_LIBRARY; }
