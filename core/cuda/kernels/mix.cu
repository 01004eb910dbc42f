// The weighted sum on a GPU, in one pass. It rounds as the CPU's does, so both give the same bits.
// With one term of integers it copies, which is how scattered tensors are packed and unpacked.
#include "plan.cuh"

// The bytes that a thread moves at once, where the address allows it.
const Word WIDE = 16;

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

template <class Format> struct Short : Format {
    typedef unsigned short Element;
    typedef float Sum;
    static __device__ Sum weight(double weight) { return Sum(weight); }
};

template <class Element, int N> struct alignas(sizeof(Element) * N) Pack {
    Element lanes[N];

    // A packed tensor begins where the last has ended, so only its elements need be aligned.
    static __device__ Pack load(Word address) {
        if (address % sizeof(Pack) == 0) return *reinterpret_cast<const Pack *>(address);
        Pack pack;
        for (int lane = 0; lane < N; ++lane)
            pack.lanes[lane] = reinterpret_cast<const Element *>(address)[lane];
        return pack;
    }

    __device__ void store(Word address) const {
        if (address % sizeof(Pack) == 0) *reinterpret_cast<Pack *>(address) = *this;
        else
            for (int lane = 0; lane < N; ++lane)
                reinterpret_cast<Element *>(address)[lane] = lanes[lane];
    }
};

// Sums `N` elements. All reads precede the write, since a term may be the output.
template <class Type, int N> __device__ void sum_at(const Plan *plan, const Run *run, Word offset) {
    typedef Pack<typename Type::Element, N> Elements;
    if (plan->is_void) {
        if (run->base != run->values) Elements::load(run->base + offset).store(run->values + offset);
        return;
    }
    typename Type::Sum sums[N] = {};
    // Each term is loaded a turn early, so that two loads are under way at once.
    Elements next = Elements::load(terms_of(run)[0] + offset);
#pragma unroll 1
    for (unsigned term = 0, terms = plan->terms; term < terms; ++term) {
        const Elements values = next;
        if (term + 1 < terms) next = Elements::load(terms_of(run)[term + 1] + offset);
        const typename Type::Sum weight = Type::weight(weights_of(plan)[term]);
        for (int lane = 0; lane < N; ++lane) {
            const typename Type::Sum product = Type::widen(values.lanes[lane]) * weight;
            sums[lane] = term == 0 ? product : sums[lane] + product;
        }
    }
    Elements result;
    for (int lane = 0; lane < N; ++lane)
        result.lanes[lane] = Type::narrow(sums[lane] * Type::weight(plan->setting));
    result.store(run->values + offset);
}

template <class Type> __device__ void sum_tile(const Plan *plan, Tile tile) {
    const Word size = sizeof(typename Type::Element), rest = tile.end / WIDE * WIDE;
#pragma unroll 1
    for (Word at = tile.start + threadIdx.x * WIDE; at < rest; at += blockDim.x * WIDE)
        sum_at<Type, WIDE / size>(plan, tile.run, at);
    if (const Word at = rest + threadIdx.x * size; at < tile.end) sum_at<Type, 1>(plan, tile.run, at);
}

KERNEL(mix_f16, 256, sum_tile<Short<Half>>)
KERNEL(mix_bf16, 256, sum_tile<Short<Brain>>)
KERNEL(mix_f32, 256, sum_tile<Plain<float>>)
KERNEL(mix_f64, 256, sum_tile<Plain<double>>)
KERNEL(mix_u8, 256, sum_tile<Whole<unsigned char>>)
KERNEL(mix_u16, 256, sum_tile<Whole<unsigned short>>)
KERNEL(mix_u32, 256, sum_tile<Whole<unsigned>>)
KERNEL(mix_u64, 256, sum_tile<Whole<Word>>)
