#include "kernels.h"

#include <cmath>
#include <cstring>

#include "memory.h"
#include "threads.h"

namespace stand_in::device_code {

struct {
    unsigned x;
} blockIdx, blockDim, threadIdx;

template <class To, class From> To same_bits(From from) {
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}

float __uint_as_float(unsigned bits) { return same_bits<float>(bits); }
unsigned __float_as_uint(float value) { return same_bits<unsigned>(value); }
long long __double_as_longlong(double value) { return same_bits<long long>(value); }
template <class T> T __ldg(const T *address) { return *address; }
void atomicAdd(unsigned *sum, unsigned term) { *sum += term; }
void __syncthreads() { wait_at_barrier(); }
using std::ceil, std::copysign, std::fabs, std::fmax, std::fmin, std::rint, std::sqrt;

#define __device__
#define __global__
#define __shared__ static
#define __launch_bounds__(...)
#include <codecs.cu>
#include <mix.cu>

#ifdef __aarch64__
using Float16 = __fp16;
#else
using Float16 = _Float16;
#endif

// A table, since the compiler's own conversion is a slow call on most processors.
float Half::widen(unsigned short element) {
    static const float *const table = [] {
        float *values = new float[1 << 16];
        for (int bits = 0; bits < 1 << 16; ++bits) values[bits] = same_bits<Float16, short>(bits);
        return values;
    }();
    return table[element];
}

unsigned short Half::narrow(float sum) {
    // The GPU gives one NaN for all.
    return sum != sum ? 0x7fff : same_bits<unsigned short, Float16>(sum);
}

}  // namespace stand_in::device_code

namespace stand_in {

using device_code::Plan;
using device_code::Run;
using device_code::Word;

struct Kernel {
    const char *name;
    void (*entry)(const Plan *);
    size_t element_size;
    // For a codec, the bytes of the message of so many numbers.
    Word (*message_len)(const Plan *, Word) = nullptr;
    unsigned threads = 256;
    bool has_barriers = false;
};

namespace {

#define ENTRY(name, ...) {#name, device_code::name, __VA_ARGS__}
#define CODINGS(name, Codec, bits, T, ...)                                              \
    ENTRY(encode_##name##_f##bits, sizeof(T), device_code::Codec<T>::len, __VA_ARGS__), \
        ENTRY(add_##name##_f##bits, sizeof(T), device_code::Codec<T>::len)
#define BOTH(name, Codec, ...) \
    CODINGS(name, Codec, 32, float, __VA_ARGS__), CODINGS(name, Codec, 64, double, __VA_ARGS__)

constexpr Kernel KERNELS[] = {
    ENTRY(mix_f16, 2),           ENTRY(mix_bf16, 2),
    ENTRY(mix_f32, 4),           ENTRY(mix_f64, 8),
    ENTRY(mix_u8, 1),            ENTRY(mix_u16, 2),
    ENTRY(mix_u32, 4),           ENTRY(mix_u64, 8),
    BOTH(bfloat16, ToBrain, 256), BOTH(float16, ToHalf, 256),
    BOTH(sign, Sign, 256),       BOTH(quantized, Quantized, 256, true),
    BOTH(four_bits, FourBits, 256), BOTH(top_k, TopK, 1024, true),
};

std::vector<Word> fetch_plan(CUdeviceptr address, int device) {
    require(address % sizeof(Word) == 0, CUDA_ERROR_MISALIGNED_ADDRESS, "the plan is misaligned");
    const Plan head = *reinterpret_cast<Plan *>(device_bytes(address, sizeof(Plan), device).get());
    constexpr Word MOST = 1 << 28;
    require(head.tile > 0 && head.terms < MOST && head.runs > 0 && head.runs < MOST,
            CUDA_ERROR_ILLEGAL_ADDRESS, "the plan is garbage; it may not have been uploaded");
    const size_t per_term = head.terms * sizeof(Word);
    const size_t len = sizeof(Plan) + per_term + head.runs * (sizeof(Run) + per_term);
    const auto *words = reinterpret_cast<Word *>(device_bytes(address, len, device).get());
    return {words, words + len / sizeof(Word)};
}

// Puts host addresses in a copy of a plan. Scratch poison stands in for an operand that is invalid.
class Translator {
    const Kernel &kernel;
    const int device;
    std::list<std::vector<char>> scratch;

    void translate(Word &address, Word len, size_t alignment) {
        require(address % alignment == 0 && len % alignment == 0, CUDA_ERROR_MISALIGNED_ADDRESS,
                "an operand of ", kernel.name, " is misaligned");
        require(len < Word(1) << 34, CUDA_ERROR_ILLEGAL_ADDRESS, "a run has ", len, " bytes");
        const Bytes bytes = device_bytes_or_report("cuLaunchKernel", address, len, device);
        address = Word(bytes ? bytes.get() : scratch.emplace_back(len, char(POISON)).data());
    }

public:
    Translator(const Kernel &kernel, int device) : kernel(kernel), device(device) {}

    void translate(const Plan &plan, Run &run) {
        Word *sources = reinterpret_cast<Word *>(&run + 1);
        const size_t size = kernel.element_size;
        translate(run.values, run.len, size);
        if (kernel.message_len) {
            const Word len = kernel.message_len(&plan, run.len / size);
            // Only these read more than a byte of a message at once.
            const std::string_view name = kernel.name;
            const size_t alignment = name.find("top_k") != name.npos     ? 4
                                     : name.find("float16") != name.npos ? 2
                                                                         : 1;
            if (run.base) translate(run.base, len, alignment);
            for (Word term = 0; term < plan.terms; ++term) translate(sources[term], len, alignment);
            return;
        }
        translate(run.base, run.len, size);
        for (Word term = 0; term < plan.terms && !plan.is_void; ++term)
            translate(sources[term], run.len, size);
        if (plan.is_void && run.base == run.values) return;
        state().counts["kernel_bytes_read"] += run.len * (plan.is_void ? 1 : plan.terms);
        state().counts["kernel_bytes_written"] += run.len;
    }
};

}  // namespace

const Kernel *find_kernel(const std::string &name) {
    for (const Kernel &kernel : KERNELS)
        if (name == kernel.name) return &kernel;
    return nullptr;
}

void run_kernel(const Kernel &kernel, unsigned blocks, unsigned threads, CUdeviceptr address,
                int device) {
    using namespace device_code;
    std::vector<Word> words = fetch_plan(address, device);
    const Plan *plan = reinterpret_cast<Plan *>(words.data());
    Translator translator(kernel, device);
    Word tiles = 0;
    for (Word index = 0; index < plan->runs; ++index) {
        Run &run = *const_cast<Run *>(run_at(plan, index));
        require(run.first_tile == tiles, CUDA_ERROR_ILLEGAL_ADDRESS, "run ", index,
                " begins at tile ", run.first_tile, " instead of ", tiles);
        tiles += (run.len + plan->tile - 1) / plan->tile;
        translator.translate(*plan, run);
    }
    require(blocks == tiles && threads == kernel.threads, CUDA_ERROR_INVALID_VALUE, "the grid is ",
            blocks, " by ", threads, ", but the plan needs ", tiles, " by ", kernel.threads);
    blockDim.x = threads;
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
        if (kernel.has_barriers)
            run_block(threads, [](unsigned x) { threadIdx.x = x; }, [&] { kernel.entry(plan); });
        else
            for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) kernel.entry(plan);
    }
}

}  // namespace stand_in
