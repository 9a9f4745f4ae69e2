// The kernels that pack tensors into a fusion buffer and unpack them again, converting on the way.
//
// One launch handles many pieces, each a contiguous range of elements. A piece is cut into tiles, and
// each thread block handles one tile. `kernel_args.rs` has the same layouts and constants.
//
// `scripts/build-ptx` turns this file into `kernels.ptx`. The file includes no headers, so that NVRTC
// can compile it. The test double also compiles it for the host.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;

#define INLINE static __device__ __forceinline__

enum { THREADS = 256, TILE = 4096, COPY_TILE = 16384, PIECES = 168 };

enum Format {
    F16, BF16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64,
    // Floats encoded as integers, in such a way that the integers have the order of the floats.
    KEY32, KEY64,
    // The two halves of a 64-bit integer, each in 64 bits, so that their sums cannot overflow.
    HALVES,
};

enum Combine { REPLACE, AND, OR, XOR };

struct Piece {
    const char* from;
    char* to;
    u32 count;  // elements, or bytes for `copy`
    u32 first_tile;
};

struct Work {
    double factor;
    double divisor;
    // What `copy` writes where a piece has no source. Also the key that stands for NaN.
    u64 pattern;
    u32 pieces;
    u8 from, to, element, combine;
    Piece piece[PIECES];
};

template <class To, class From>
INLINE To bits_as(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

#ifdef __CUDA_ARCH__
INLINE float f16_to_float(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

INLINE u16 float_to_f16(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
#endif

struct Half {
    u16 bits;
    __device__ float get() const { return f16_to_float(bits); }
    __device__ void set(float value) { bits = float_to_f16(value); }
};

// A bfloat16. It is converted with integer arithmetic, because the instruction for that needs sm_80.
struct Brain {
    u16 bits;
    __device__ float get() const { return __uint_as_float(u32(bits) << 16); }
    __device__ void set(float value) {
        u32 wide = __float_as_uint(value);
        bits = (value != value ? wide | 0x00400000 : wide + 0x7fff + (wide >> 16 & 1)) >> 16;
    }
};

template <class T>
struct Plain {
    T value;
    __device__ T get() const { return value; }
    __device__ void set(T given) { value = given; }
};

// The part of a piece that this block handles.
struct Tile {
    const char* from;
    char* to;
    u64 first;
    u32 count;
};

INLINE Tile find_tile(const Work& work, u32 size) {
    u32 low = 0;
    for (u32 high = work.pieces; high - low > 1;) {
        u32 middle = (low + high) / 2;
        if (work.piece[middle].first_tile <= blockIdx.x) low = middle; else high = middle;
    }
    const Piece& piece = work.piece[low];
    u32 first = (blockIdx.x - piece.first_tile) * size;
    return {piece.from, piece.to, first, piece.count - first < size ? piece.count - first : size};
}

// Copies as many whole units as fit into `bytes`, with several loads in flight. Returns the bytes copied.
template <class Unit>
INLINE u32 copy_units(const char* from, char* to, u32 bytes) {
    enum { DEPTH = 4 };
    u32 units = bytes / sizeof(Unit);
#pragma unroll 1
    for (u32 base = threadIdx.x; base < units; base += DEPTH * THREADS) {
        Unit held[DEPTH];
#pragma unroll
        for (u32 k = 0; k < DEPTH; k++)
            if (base + k * THREADS < units) held[k] = ((const Unit*)from)[base + k * THREADS];
#pragma unroll
        for (u32 k = 0; k < DEPTH; k++)
            if (base + k * THREADS < units) ((Unit*)to)[base + k * THREADS] = held[k];
    }
    return units * sizeof(Unit);
}

// A piece without a source is filled with the pattern. Such a piece is always in the fusion buffer, so it
// consists of whole, aligned vectors.
extern "C" __global__ void __launch_bounds__(THREADS) copy(const Work work) {
    Tile tile = find_tile(work, COPY_TILE);
    char* to = tile.to + tile.first;
    if (!tile.from) {
        u32 low = u32(work.pattern), high = u32(work.pattern >> 32);
        for (u32 at = threadIdx.x; at < tile.count / 16; at += THREADS)
            ((uint4*)to)[at] = uint4{low, high, low, high};
        return;
    }
    const char* from = tile.from + tile.first;
    u64 addresses = (u64)from | (u64)to;
    u32 done = addresses % 16 == 0 ? copy_units<uint4>(from, to, tile.count)
               : addresses % 4 == 0 ? copy_units<u32>(from, to, tile.count)
                                    : 0;
    copy_units<u8>(from + done, to + done, tile.count - done);
}

template <class T, int N>
union Lanes {
    uint4 vector[N * sizeof(T) / 16];
    T element[N];
};

// Scales and converts floats with 16-byte accesses. The source may be the same as the destination.
template <class From, class To, class Number>
INLINE void convert(const Work& work) {
    enum { N = 16 / (sizeof(From) < sizeof(To) ? sizeof(From) : sizeof(To)) };
    enum { DEPTH = TILE / THREADS / N, IN = N * sizeof(From) / 16, OUT = N * sizeof(To) / 16 };
    Tile tile = find_tile(work, TILE);
    const From* from = (const From*)tile.from + tile.first;
    To* to = (To*)tile.to + tile.first;
    Number factor = Number(work.factor), divisor = Number(work.divisor);
    u32 groups = ((u64)from | (u64)to) % 16 == 0 ? tile.count / N : 0;

    Lanes<From, N> held[DEPTH];
#pragma unroll
    for (u32 k = 0; k < DEPTH; k++) {
        u32 group = threadIdx.x + k * THREADS;
#pragma unroll
        for (u32 v = 0; v < IN; v++)
            if (group < groups) held[k].vector[v] = ((const uint4*)from)[group * IN + v];
    }
#pragma unroll
    for (u32 k = 0; k < DEPTH; k++) {
        u32 group = threadIdx.x + k * THREADS;
        if (group >= groups) break;
        Number value[N];
#pragma unroll
        for (u32 i = 0; i < N; i++) value[i] = held[k].element[i].get();
        if (divisor != 1) {
#pragma unroll
            for (u32 i = 0; i < N; i++) value[i] /= divisor;
        }
        Lanes<To, N> result;
#pragma unroll
        for (u32 i = 0; i < N; i++) result.element[i].set(value[i] * factor);
#pragma unroll
        for (u32 v = 0; v < OUT; v++) ((uint4*)to)[group * OUT + v] = result.vector[v];
    }
#pragma unroll 1
    for (u32 at = groups * N + threadIdx.x; at < tile.count; at += THREADS)
        to[at].set(from[at].get() / divisor * factor);
}

#define CONVERT(name, From, To, Number) \
    extern "C" __global__ void __launch_bounds__(THREADS) name(const Work work) { \
        convert<From, To, Number>(work); \
    }

CONVERT(f16_to_f16, Half, Half, float)
CONVERT(bf16_to_bf16, Brain, Brain, float)
CONVERT(f32_to_f32, Plain<float>, Plain<float>, float)
CONVERT(f64_to_f64, Plain<double>, Plain<double>, double)
CONVERT(f32_to_f16, Plain<float>, Half, float)
CONVERT(f16_to_f32, Half, Plain<float>, float)
CONVERT(f32_to_bf16, Plain<float>, Brain, float)
CONVERT(bf16_to_f32, Brain, Plain<float>, float)

// The remaining conversions are rare in training. They go one element at a time.

// Flips all bits but the sign of a negative float. Floats then have the same order as their bits have as
// integers. Flipping again restores the float.
INLINE i32 flip(i32 bits) { return bits < 0 ? bits ^ 0x7fffffff : bits; }
INLINE i64 flip(i64 bits) { return bits < 0 ? bits ^ 0x7fffffffffffffff : bits; }

INLINE double load_float(u32 format, const char* data, u64 at) {
    switch (format) {
        case F16: return ((const Half*)data)[at].get();
        case BF16: return ((const Brain*)data)[at].get();
        case F32: return ((const float*)data)[at];
        case KEY32: return bits_as<float>(flip(((const i32*)data)[at]));
        case KEY64: return bits_as<double>(flip(((const i64*)data)[at]));
        default: return ((const double*)data)[at];
    }
}

INLINE void store_float(u32 format, char* data, u64 at, double value, u64 nan_key) {
    bool is_nan = value != value;
    switch (format) {
        case F16: ((Half*)data)[at].set(float(value)); break;
        case BF16: ((Brain*)data)[at].set(float(value)); break;
        case F32: ((float*)data)[at] = float(value); break;
        case KEY32: ((i32*)data)[at] = is_nan ? i32(nan_key) : flip(bits_as<i32>(float(value))); break;
        case KEY64: ((i64*)data)[at] = is_nan ? i64(nan_key) : flip(bits_as<i64>(value)); break;
        default: ((double*)data)[at] = value;
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) floats(const Work work) {
    Tile tile = find_tile(work, TILE);
#pragma unroll 1
    for (u64 at = tile.first + threadIdx.x; at < tile.first + tile.count; at += THREADS) {
        double value = load_float(work.from, tile.from, at) / work.divisor * work.factor;
        store_float(work.to, tile.to, at, value, work.pattern);
    }
}

// An integer of any type is held in 64 bits, with its sign extended.
INLINE bool is_signed(u32 format) { return format <= I64; }
INLINE u32 width(u32 format) { return 8u << (format - I8) % 4; }

INLINE u64 wrap(u32 format, u64 value) {
    u32 spare = 64 - width(format);
    return is_signed(format) ? u64(i64(value << spare) >> spare) : value << spare >> spare;
}

INLINE u64 load_integer(u32 format, const char* data, u64 at) {
    switch (width(format)) {
        case 8: return wrap(format, ((const u8*)data)[at]);
        case 16: return wrap(format, ((const u16*)data)[at]);
        case 32: return wrap(format, ((const u32*)data)[at]);
        default: return ((const u64*)data)[at];
    }
}

INLINE void store_integer(u32 format, char* data, u64 at, u64 value) {
    switch (width(format)) {
        case 8: ((u8*)data)[at] = u8(value); break;
        case 16: ((u16*)data)[at] = u16(value); break;
        case 32: ((u32*)data)[at] = u32(value); break;
        default: ((u64*)data)[at] = value;
    }
}

// Multiplies in f64, rounds toward zero and saturates, as the host does.
INLINE u64 scale(u32 format, u64 value, double factor) {
    if (is_signed(format)) {
        i64 most = i64(~0ull >> (65 - width(format)));
        double scaled = double(i64(value)) * factor;
        return scaled >= double(most) ? most : scaled <= double(~most) ? ~most : i64(scaled);
    }
    u64 most = ~0ull >> (64 - width(format));
    double scaled = double(value) * factor;
    return scaled >= double(most) ? most : scaled <= 0 ? 0 : u64(scaled);
}

// (high * 2^32 + low) / divisor, rounded toward zero.
INLINE u64 divide(i64 high, u64 low, u32 divisor) {
    high += low >> 32;
    low &= 0xffffffff;
    bool is_negative = high < 0;
    if (is_negative) {
        high = -high - (low != 0);
        low = -low & 0xffffffff;
    }
    u64 quotient = (u64(high) / divisor << 32) + ((u64(high) % divisor << 32 | low) / divisor);
    return is_negative ? -quotient : quotient;
}

INLINE i64 high_half(u32 format, u64 value) {
    return is_signed(format) ? i64(value) >> 32 : i64(value >> 32);
}

extern "C" __global__ void __launch_bounds__(THREADS) integers(const Work work) {
    Tile tile = find_tile(work, TILE);
    u32 divisor = u32(work.divisor);
#pragma unroll 1
    for (u64 at = tile.first + threadIdx.x; at < tile.first + tile.count; at += THREADS) {
        u64 value;
        if (work.from == HALVES) {
            const u64* halves = (const u64*)tile.from + 2 * at;
            value = divide(i64(halves[0]), halves[1], divisor);
        } else {
            value = load_integer(work.from, tile.from, at);
            if (divisor != 1) value = divide(high_half(work.from, value), u32(value), divisor);
        }
        value = wrap(work.element, value);
        if (work.factor != 1) value = scale(work.element, value, work.factor);
        if (work.to == HALVES) {
            u64* halves = (u64*)tile.to + 2 * at;
            halves[0] = u64(high_half(work.element, value));
            halves[1] = u32(value);
        } else {
            store_integer(work.to, tile.to, at, value);
        }
    }
}

// Combines 32-bit words with those at the destination. NCCL has no bitwise reductions.
extern "C" __global__ void __launch_bounds__(THREADS) bitwise(const Work work) {
    Tile tile = find_tile(work, TILE);
    const u32* from = (const u32*)tile.from + tile.first;
    u32* to = (u32*)tile.to + tile.first;
#pragma unroll 1
    for (u32 at = threadIdx.x; at < tile.count; at += THREADS) {
        u32 a = to[at], b = from[at];
        to[at] = work.combine == AND ? a & b : work.combine == OR ? a | b : a ^ b;
    }
}
