// The product's own kernel source, compiled for the host. A kernel's threads share no memory, so
// they can run one after the other.

#include <string.h>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)

struct alignas(16) uint4 {
    unsigned x, y, z, w;
};

static thread_local struct { unsigned x; } blockIdx, threadIdx;

static float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
static unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }

extern "C" float f16_to_float(unsigned short bits);
extern "C" unsigned short float_to_f16(float value);
extern "C" void check_kernel_access(const void* address, size_t bytes, int device);

#include "kernels.cu"

typedef void (*Kernel)(Work);

extern "C" Kernel find_kernel(const char* name) {
#define KERNEL(kernel) if (!strcmp(name, #kernel)) return kernel;
    KERNEL(copy) KERNEL(floats) KERNEL(integers) KERNEL(bitwise)
    KERNEL(f16_to_f16) KERNEL(bf16_to_bf16) KERNEL(f32_to_f32) KERNEL(f64_to_f64)
    KERNEL(f32_to_f16) KERNEL(f16_to_f32) KERNEL(f32_to_bf16) KERNEL(bf16_to_f32)
    return nullptr;
}

extern "C" size_t parameter_bytes() { return sizeof(Work); }

extern "C" void run_kernel(Kernel kernel, const void* parameter, unsigned blocks, unsigned threads, int device) {
    static const size_t sizes[] = {2, 2, 4, 8, 1, 2, 4, 8, 1, 2, 4, 8, 4, 8, 16};
    Work work;
    memcpy(&work, parameter, sizeof work);
    for (u32 index = 0; index < work.pieces; index++) {
        const Piece& piece = work.piece[index];
        if (piece.from || kernel != copy)
            check_kernel_access(piece.from, piece.count * (kernel == copy ? 1 : sizes[work.from]), device);
        check_kernel_access(piece.to, piece.count * (kernel == copy ? 1 : sizes[work.to]), device);
    }
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
        for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) kernel(work);
}
