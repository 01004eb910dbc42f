// The weighted sum on a GPU, in one pass. It rounds as the CPU's does, so both give the same bits.
//
// `make ptx` compiles this to mix.ptx, without fused multiply-add. It includes no header, and
// uses no barrier or shared memory, so the tests can also compile it for the host.

typedef unsigned long long Word;

const Word THREADS = 256;
// The bytes that one block sums.
const Word TILE = 16384;
// The bytes that a thread loads at once, where all addresses allow it.
const Word WIDE = 16;

// kernel.rs writes this. A weight for each term follows it, and then the runs.
struct Plan {
    // Nonzero if what was to be received never came. The output is then the own term, unweighted.
    Word is_void;
    Word own;
    Word terms;
    Word runs;
    double scale;
};

// A stretch in which every operand's bytes adjoin. An address for each term follows it.
struct Run {
    Word first_tile;
    Word len;
    Word output;
};

template <class T> struct Plain {
    typedef T Element;
    typedef T Sum;
    static __device__ Sum weight(double weight) { return Sum(weight); }
    static __device__ Sum widen(Element element) { return element; }
    static __device__ Element narrow(Sum sum) { return sum; }
};

// Integers are added, wrapping, and their weights ignored.
template <class T> struct Whole : Plain<T> {
    static __device__ T weight(double) { return 1; }
};

struct Half : Plain<float> {
    typedef unsigned short Element;
#ifdef __CUDA_ARCH__
    static __device__ float widen(Element element) {
        float sum;
        asm("cvt.f32.f16 %0, %1;" : "=f"(sum) : "h"(element));
        return sum;
    }
    static __device__ Element narrow(float sum) {
        Element element;
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(element) : "f"(sum));
        return element;
    }
#else
    static float widen(Element element);
    static Element narrow(float sum);
#endif
};

struct Brain : Plain<float> {
    typedef unsigned short Element;
    static __device__ float widen(Element element) {
        return __uint_as_float(unsigned(element) << 16);
    }
    static __device__ Element narrow(float sum) {
        const unsigned bits = __float_as_uint(sum);
        return sum != sum ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
};

template <class Element, int N> struct alignas(sizeof(Element) * N) Pack {
    Element lanes[N];
};

// Sums `N` elements. All reads precede the write, since a term may be the output.
template <class Type, int N> __device__ void sum_at(const Plan *plan, const Run *run, Word offset) {
    typedef Pack<typename Type::Element, N> Elements;
    const double *weights = reinterpret_cast<const double *>(plan + 1);
    const Word *sources = reinterpret_cast<const Word *>(run + 1);
    Elements *output = reinterpret_cast<Elements *>(run->output + offset);
    if (plan->is_void) {
        if (sources[plan->own] != run->output)
            *output = *reinterpret_cast<const Elements *>(sources[plan->own] + offset);
        return;
    }
    typename Type::Sum sums[N] = {};
    for (Word term = 0; term < plan->terms; ++term) {
        const Elements values = *reinterpret_cast<const Elements *>(sources[term] + offset);
        const typename Type::Sum weight = Type::weight(weights[term]);
        for (int lane = 0; lane < N; ++lane) {
            const typename Type::Sum product = Type::widen(values.lanes[lane]) * weight;
            sums[lane] = term == 0 ? product : sums[lane] + product;
        }
    }
    Elements result;
    for (int lane = 0; lane < N; ++lane)
        result.lanes[lane] = Type::narrow(sums[lane] * Type::weight(plan->scale));
    *output = result;
}

__device__ const Run *run_at(const Plan *plan, Word index) {
    const Word *first = reinterpret_cast<const Word *>(plan + 1) + plan->terms;
    return reinterpret_cast<const Run *>(first + index * (sizeof(Run) / sizeof(Word) + plan->terms));
}

template <class Type> __device__ void sum_tile(const Plan *plan) {
    const Word size = sizeof(typename Type::Element);
    Word low = 0, high = plan->runs;
    while (high - low > 1) {
        const Word middle = (low + high) / 2;
        (run_at(plan, middle)->first_tile <= blockIdx.x ? low : high) = middle;
    }
    const Run *run = run_at(plan, low);
    const Word start = (blockIdx.x - run->first_tile) * TILE;
    const Word end = run->len < start + TILE ? run->len : start + TILE;
    Word addresses = run->output;
    for (Word term = 0; term < plan->terms; ++term)
        addresses |= reinterpret_cast<const Word *>(run + 1)[term];
    const Word rest = addresses % WIDE == 0 ? end / WIDE * WIDE : start;
    for (Word offset = start + threadIdx.x * WIDE; offset < rest; offset += THREADS * WIDE)
        sum_at<Type, WIDE / size>(plan, run, offset);
    for (Word offset = rest + threadIdx.x * size; offset < end; offset += THREADS * size)
        sum_at<Type, 1>(plan, run, offset);
}

// Launch one block of `THREADS` for each tile.
#define KERNEL(name, Type) \
    extern "C" __global__ void name(const Plan *__restrict__ plan) { sum_tile<Type>(plan); }

KERNEL(mix_f16, Half)
KERNEL(mix_bf16, Brain)
KERNEL(mix_f32, Plain<float>)
KERNEL(mix_f64, Plain<double>)
KERNEL(mix_u8, Whole<unsigned char>)
KERNEL(mix_u16, Whole<unsigned short>)
KERNEL(mix_u32, Whole<unsigned>)
KERNEL(mix_u64, Whole<Word>)
