// What all kernels share: the plan that is their one argument, and the 16-bit types.
//
// `make ptx` compiles each .cu file to PTX, without fused multiply-add. They include no header of
// NVIDIA's, so the tests can also compile them for the host.
#pragma once

typedef unsigned long long Word;

// kernel.rs writes this. A weight for each term follows it, and then the runs.
struct Plan {
    // Nonzero if what was to be received never came. The output is then a copy of the base.
    Word is_void;
    Word terms;
    Word runs;
    // The bytes of a run that one block handles. Launch a block for each such tile.
    Word tile;
    Word seed;
    // A sum's common factor, or a codec's setting.
    double setting;
};

// A stretch in which every operand's bytes adjoin. An address for each term follows it.
struct Run {
    Word first_tile;
    Word len;
    Word values;
    Word base;
};

__device__ inline const double *weights_of(const Plan *plan) {
    return reinterpret_cast<const double *>(plan + 1);
}

__device__ inline const Word *terms_of(const Run *run) {
    return reinterpret_cast<const Word *>(run + 1);
}

__device__ inline const Run *run_at(const Plan *plan, Word index) {
    const Word *first = reinterpret_cast<const Word *>(plan + 1) + plan->terms;
    return reinterpret_cast<const Run *>(first + index * (sizeof(Run) / sizeof(Word) + plan->terms));
}

// This block's bytes of a run.
struct Tile {
    const Run *run;
    Word start, end;
};

__device__ inline Tile tile_of(const Plan *plan) {
    Word low = 0, high = plan->runs;
    while (high - low > 1) {
        const Word middle = (low + high) / 2;
        (run_at(plan, middle)->first_tile <= blockIdx.x ? low : high) = middle;
    }
    const Run *run = run_at(plan, low);
    const Word start = (blockIdx.x - run->first_tile) * plan->tile;
    return {run, start, run->len < start + plan->tile ? run->len : start + plan->tile};
}

struct Half {
    static constexpr float MOST = 65504.0f;
#ifdef __CUDA_ARCH__
    static __device__ float widen(unsigned short bits) {
        float number;
        asm("cvt.f32.f16 %0, %1;" : "=f"(number) : "h"(bits));
        return number;
    }
    static __device__ unsigned short narrow(float number) {
        unsigned short bits;
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(number));
        return bits;
    }
#else
    static float widen(unsigned short bits);
    static unsigned short narrow(float number);
#endif
};

struct Brain {
    static constexpr float MOST = 0x1.fep127f;
    static __device__ float widen(unsigned short bits) {
        return __uint_as_float(unsigned(bits) << 16);
    }
    static __device__ unsigned short narrow(float number) {
        const unsigned bits = __float_as_uint(number);
        return number != number ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
};

// The bounds keep the assembler from spilling registers to fit more blocks.
#define KERNEL(name, threads, ...)                                        \
    extern "C" __global__ void __launch_bounds__(threads, 1024 / threads) \
        name(const Plan *__restrict__ plan) {                             \
        __VA_ARGS__(plan, tile_of(plan));                                 \
    }
