// Compression on a GPU. The messages are those of core/tensor/src/codec/formats.rs, byte for byte
// but for random rounding, so the two ends of an edge may be on different kinds of device.
//
// A run is one tensor, and the address of a term is where that tensor begins in the term's message.
// An encoder writes the message of the first term.
#include "plan.cuh"

typedef unsigned char Byte;

// A tensor is encoded in pieces of these many numbers, as in formats.rs.
const Word BLOCK = 1024, FIELD = 1 << 20;

// A scale may lie at any address.
template <class T> __device__ T read(const Byte *address) {
    T value;
    memcpy(&value, address, sizeof value);
    return value;
}

template <class T> __device__ void write(Byte *address, T value) {
    memcpy(address, &value, sizeof value);
}

// Magnitudes sort as these bits do, with NaN above all.
__device__ inline unsigned magnitude(float number) { return __float_as_uint(number) << 1; }
__device__ inline Word magnitude(double number) { return Word(__double_as_longlong(number)) << 1; }

// How many of a tensor's `count` numbers are in the piece that begins at `first`.
__device__ inline Word piece_count(Word first, Word count, Word longest) {
    return count - first < longest ? count - first : longest;
}

// Each codec has three functions, in which `count` is the length of the tensor. `len` gives the
// bytes of its message, by which the tests check its bounds. `encode` writes numbers `first` to
// `end`, and `decode` reads one number.

template <class T, class Format> struct Cast {
    static __device__ Word len(const Plan *, Word count) { return 2 * count; }

    static __device__ void encode(const Plan *, const T *v, Word first, Word end, Byte *message) {
        for (Word index = first + threadIdx.x; index < end; index += blockDim.x) {
            const T number = __ldg(v + index), size = fabs(number), most = Format::MOST;
            const bool is_beyond = size > most && size - size == 0;
            reinterpret_cast<unsigned short *>(message)[index] =
                Format::narrow(float(is_beyond ? copysign(most, number) : number));
        }
    }

    static __device__ T decode(const Plan *, const Byte *message, Word index, Word) {
        return Format::widen(__ldg(reinterpret_cast<const unsigned short *>(message) + index));
    }
};

template <class T> struct Sign {
    static __device__ unsigned block(const Plan *plan) { return plan->setting; }

    static __device__ Word len(const Plan *plan, Word count) {
        return (count + block(plan) - 1) / block(plan) * sizeof(T) + (count + 7) / 8;
    }

    // A thread for each piece, which adds the magnitudes in the CPU's order.
    static __device__ void encode(const Plan *plan, const T *v, Word first, Word end, Byte *message) {
        const unsigned longest = block(plan);
        for (first += threadIdx.x * longest; first < end; first += blockDim.x * longest) {
            const Word count = piece_count(first, end, longest);
            Byte *piece = message + len(plan, first);
            double total = 0;
            for (Word start = 0; start < count; start += 8) {
                Byte signs = 0;
                for (Word index = start; index < start + 8 && index < count; ++index) {
                    const T number = __ldg(v + first + index);
                    total += fabs(number);
                    signs |= (number < 0) << index % 8;
                }
                piece[sizeof(T) + start / 8] = signs;
            }
            write(piece, T(total / count));
        }
    }

    static __device__ T decode(const Plan *plan, const Byte *message, Word index, Word) {
        const Word place = index / block(plan), within = index - place * block(plan);
        const Byte *piece = message + place * (sizeof(T) + block(plan) / 8);
        const T scale = read<T>(piece);
        return piece[sizeof(T) + within / 8] >> index % 8 & 1 ? -scale : scale;
    }
};

// As in four_bits.rs.
template <class T> struct FourBits {
    static const unsigned ROW = 64, PACKED = ROW / 2, ROW_LEN = PACKED + 2;
    static const int TOP = 7;

    static __device__ Word len(const Plan *, Word count) { return (count + ROW - 1) / ROW * ROW_LEN; }

    // A thread for each row.
    static __device__ void encode(const Plan *, const T *v, Word first, Word end, Byte *message) {
        for (first += threadIdx.x * ROW; first < end; first += blockDim.x * ROW) {
            auto number = [=](unsigned at) { return first + at < end ? __ldg(v + first + at) : 0; };
            T scale = 1e-36;
            for (unsigned at = 0; at < ROW; ++at) scale = fmax(scale, fabs(number(at)));
            const T factor = TOP * TOP / scale;
            auto level = [=](unsigned at) {
                return int(rint(copysign(sqrt(fabs(number(at)) * factor), number(at)))) + TOP;
            };
            Byte *row = message + first / ROW * ROW_LEN;
            for (unsigned at = 0; at < PACKED; ++at) row[at] = level(at) | level(at + PACKED) << 4;
            write<unsigned short>(row + PACKED, __float_as_uint(scale) >> 16);
        }
    }

    static __device__ T decode(const Plan *, const Byte *message, Word index, Word) {
        const Byte *row = message + index / ROW * ROW_LEN;
        const float unit = Brain::widen(read<unsigned short>(row + PACKED)) / (TOP * TOP);
        const int root = (row[index % PACKED] >> index % ROW / PACKED * 4 & 15) - TOP;
        return T(root * (root < 0 ? -root : root)) * unit;
    }
};

// In [0, 1). The steps are those of the SplitMix64 generator.
__device__ inline double uniform(Word seed, Word index) {
    Word bits = seed + (index + 1) * 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return ((bits ^ bits >> 31) >> 11) * 0x1p-53;
}

template <class T> struct Quantized {
    static const Word PIECE = sizeof(T) + BLOCK;
    static const unsigned THREADS = 256;

    static __device__ Word len(const Plan *, Word count) {
        return (count + BLOCK - 1) / BLOCK * sizeof(T) + count;
    }

    // A block for each piece.
    static __device__ void encode(const Plan *plan, const T *v, Word first, Word end, Byte *message) {
        __shared__ double squares[THREADS];
        double own = 0;
        for (Word index = first + threadIdx.x; index < end; index += THREADS)
            own += double(v[index]) * v[index];
        squares[threadIdx.x] = own;
        __syncthreads();
        for (unsigned reach = THREADS / 16; reach > 0; reach /= 16) {
            for (unsigned other = 1; other < 16 && threadIdx.x < reach; ++other)
                squares[threadIdx.x] += squares[threadIdx.x + other * reach];
            __syncthreads();
        }
        const double norm = sqrt(squares[0]), levels = plan->setting;
        Byte *piece = message + first / BLOCK * PIECE;
        if (threadIdx.x == 0) {
            const double ratio = sqrt(double(end - first)) / levels;
            write(piece, T(1 / (1 + fmin(ratio, ratio * ratio)) * norm / levels));
        }
        const double factor = norm > 0 ? levels / norm : 0;
        for (Word index = first + threadIdx.x; index < end; index += THREADS) {
            const double chance = uniform(plan->seed, blockIdx.x * BLOCK + index - first);
            const double level = fmin(fabs(double(v[index])) * factor + chance, levels);
            piece[sizeof(T) + index - first] = int(copysign(level, double(v[index])));
        }
    }

    static __device__ T decode(const Plan *, const Byte *message, Word index, Word) {
        const Byte *piece = message + index / BLOCK * PIECE;
        return read<T>(piece) * static_cast<signed char>(piece[sizeof(T) + index % BLOCK]);
    }
};

template <class T> struct TopK {
    typedef decltype(magnitude(T())) Key;
    static const Word ENTRY = sizeof(unsigned) + sizeof(T);
    static const unsigned THREADS = 1024, DIGITS = 256;

    static __device__ unsigned kept(const Plan *plan, Word count) {
        return fmax(ceil(plan->setting * count - 1e-9), 1.0);
    }

    static __device__ Word len(const Plan *plan, Word count) {
        const Word rest = count % FIELD;
        return (count / FIELD * kept(plan, FIELD) + (rest ? kept(plan, rest) : 0)) * ENTRY;
    }

    // The least of the `wanted` largest magnitudes, found byte by byte from the top. `wanted`
    // becomes how many of exactly that magnitude are among them.
    static __device__ Key select(const T *v, unsigned count, unsigned &wanted) {
        __shared__ unsigned counts[DIGITS];
        Key least = 0, known = 0;
        for (int shift = 8 * sizeof(Key) - 8; shift >= 0; shift -= 8) {
            if (threadIdx.x < DIGITS) counts[threadIdx.x] = 0;
            __syncthreads();
#pragma unroll 8
            for (unsigned index = threadIdx.x; index < count; index += THREADS)
                if (const Key key = magnitude(__ldg(v + index)); (key & known) == least)
                    atomicAdd(&counts[key >> shift & (DIGITS - 1)], 1u);
            __syncthreads();
            Key digit = DIGITS - 1;
            while (counts[digit] < wanted) wanted -= counts[digit--];
            least |= digit << shift;
            known |= Key(DIGITS - 1) << shift;
            __syncthreads();
        }
        return least;
    }

    // A block for each piece. Each thread takes a stretch of it, so that positions ascend.
    static __device__ void encode(const Plan *plan, const T *v, Word first, Word end, Byte *message) {
        __shared__ unsigned larger[THREADS], equal[THREADS];
        const unsigned count = end - first, share = (count + THREADS - 1) / THREADS;
        const unsigned from = threadIdx.x * share, to = from + share < count ? from + share : count;
        unsigned ties = kept(plan, count), above = 0, level = 0;
        v += first;
        const Key least = select(v, count, ties);
        for (unsigned index = from; index < to; ++index) {
            above += magnitude(__ldg(v + index)) > least;
            level += magnitude(__ldg(v + index)) == least;
        }
        larger[threadIdx.x] = above;
        equal[threadIdx.x] = level;
        __syncthreads();
        above = level = 0;
        for (unsigned earlier = 0; earlier < threadIdx.x && from < to; ++earlier) {
            above += larger[earlier];
            level += equal[earlier];
        }
        Byte *entry = message + len(plan, first) + (above + (level < ties ? level : ties)) * ENTRY;
        for (unsigned index = from; index < to; ++index) {
            const T number = __ldg(v + index);
            if (magnitude(number) > least || (magnitude(number) == least && level++ < ties)) {
                write(entry, index);
                write(entry + sizeof index, number);
                entry += ENTRY;
            }
        }
    }

    static __device__ T decode(const Plan *plan, const Byte *message, Word index, Word count) {
        const Word first = index / FIELD * FIELD;
        const Byte *piece = message + len(plan, first);
        auto position = [=](unsigned entry) {
            return __ldg(reinterpret_cast<const unsigned *>(piece + entry * ENTRY));
        };
        unsigned low = 0, high = kept(plan, piece_count(first, count, FIELD));
        while (high - low > 1) {
            const unsigned middle = (low + high) / 2;
            (position(middle) <= index - first ? low : high) = middle;
        }
        return position(low) == index - first ? read<T>(piece + low * ENTRY + sizeof(unsigned)) : 0;
    }
};

template <class T, class Codec> __device__ void encode_tile(const Plan *plan, Tile tile) {
    Codec::encode(plan, reinterpret_cast<const T *>(tile.run->values), tile.start / sizeof(T),
                  tile.end / sizeof(T), reinterpret_cast<Byte *>(terms_of(tile.run)[0]));
}

// Adds weight * (message - base) for each term. The base's address is 0 if there is none.
template <class T, class Codec> __device__ void add_tile(const Plan *plan, Tile tile) {
    T *sums = reinterpret_cast<T *>(tile.run->values);
    const Word end = tile.end / sizeof(T), count = tile.run->len / sizeof(T);
    for (Word index = tile.start / sizeof(T) + threadIdx.x; index < end; index += blockDim.x) {
        auto decode = [=](Word message) {
            return Codec::decode(plan, reinterpret_cast<const Byte *>(message), index, count);
        };
        T sum = sums[index];
        const T base = tile.run->base ? decode(tile.run->base) : 0;
        for (Word term = 0; term < plan->terms; ++term)
            sum += T(weights_of(plan)[term]) * (decode(terms_of(tile.run)[term]) - base);
        sums[index] = sum;
    }
}

template <class T> using ToBrain = Cast<T, Brain>;
template <class T> using ToHalf = Cast<T, Half>;

#define CODEC(name, threads, Codec)                                            \
    KERNEL(encode_##name##_f32, threads, encode_tile<float, Codec<float>>)     \
    KERNEL(encode_##name##_f64, threads, encode_tile<double, Codec<double>>)   \
    KERNEL(add_##name##_f32, 256, add_tile<float, Codec<float>>)               \
    KERNEL(add_##name##_f64, 256, add_tile<double, Codec<double>>)

CODEC(bfloat16, 256, ToBrain)
CODEC(float16, 256, ToHalf)
CODEC(sign, 256, Sign)
CODEC(four_bits, 256, FourBits)
CODEC(quantized, 256, Quantized)
CODEC(top_k, 1024, TopK)
