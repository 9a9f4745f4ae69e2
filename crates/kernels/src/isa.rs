//! Instruction sets. Every kernel is compiled once for each, and the best is chosen at run time.

use half::f16;
use half::slice::HalfFloatSliceExt;

/// How many elements a kernel handles at once. They are few enough to stay in vector registers.
pub(super) const BLOCK: usize = 32;

/// Describes the instruction set that the kernels use on this processor.
pub fn instruction_set() -> &'static str {
    let best = if cfg!(target_arch = "aarch64") { "NEON" } else { "AVX2 and F16C" };
    detect().map_or("those that every processor of this kind has", |_| best)
}

/// An instruction set. A value of such a type exists only if this processor has the instructions.
pub(super) trait Isa: Copy {
    /// Calls `kernel` from a function that is compiled for this instruction set. Only what is
    /// inlined into it benefits, so kernels are `#[inline(always)]` throughout.
    fn run(self, kernel: impl FnOnce());
    /// Hints that the cache line at `address` will be read. The address need not be valid.
    fn prefetch(self, _address: *const u8) {}
    /// Hints that the cache line at `address` will be written. The address need not be valid.
    fn prefetch_for_write(self, _address: *const u8) {}
    fn widen_f16(self, block: [f16; BLOCK]) -> [f32; BLOCK];
    fn narrow_f16(self, block: [f32; BLOCK]) -> [f16; BLOCK];
}

/// The instructions that the build's target guarantees, such as SSE2 or NEON.
#[derive(Clone, Copy)]
pub(super) struct Baseline;

impl Isa for Baseline {
    #[inline(always)]
    fn run(self, kernel: impl FnOnce()) {
        kernel();
    }

    #[inline(always)]
    fn widen_f16(self, block: [f16; BLOCK]) -> [f32; BLOCK] {
        let mut wide = [0.0; BLOCK];
        block.convert_to_f32_slice(&mut wide);
        wide
    }

    #[inline(always)]
    fn narrow_f16(self, block: [f32; BLOCK]) -> [f16; BLOCK] {
        let mut narrow = [f16::ZERO; BLOCK];
        narrow.convert_from_f32_slice(&block);
        narrow
    }
}

#[cfg(target_arch = "x86_64")]
pub(super) use avx2::detect;
#[cfg(target_arch = "aarch64")]
pub(super) use neon::detect;

/// Returns an instruction set that is faster than [`Baseline`], if this processor has one.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
pub(super) fn detect() -> Option<Baseline> {
    None
}

/// AVX2 with F16C. Reductions are bound by memory, so AVX-512 would add nothing.
#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
mod avx2 {
    use std::arch::x86_64::{
        __m128i, __m256, _MM_FROUND_TO_NEAREST_INT, _mm256_cvtph_ps, _mm256_cvtps_ph,
    };

    use bytemuck::{Zeroable, cast};

    use super::{BLOCK, Isa, f16};

    const VECTORS: usize = BLOCK / 8;

    #[derive(Clone, Copy)]
    pub struct Avx2(());

    pub fn detect() -> Option<Avx2> {
        (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c")).then_some(Avx2(()))
    }

    impl Isa for Avx2 {
        #[inline(always)]
        fn run(self, kernel: impl FnOnce()) {
            #[target_feature(enable = "avx2,f16c")]
            fn with_features(kernel: impl FnOnce()) {
                kernel();
            }
            // SAFETY: only `detect` makes an `Avx2`, after finding both features.
            unsafe { with_features(kernel) }
        }

        #[inline(always)]
        fn prefetch(self, address: *const u8) {
            use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
            // SAFETY: every x86-64 processor has the instruction, and no address makes it fault.
            unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
        }

        #[inline(always)]
        fn prefetch_for_write(self, address: *const u8) {
            // SAFETY: every processor with AVX2 either has the instruction or ignores it, and no
            // address makes it fault.
            unsafe {
                std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags))
            }
        }

        #[inline(always)]
        fn widen_f16(self, block: [f16; BLOCK]) -> [f32; BLOCK] {
            let narrow: [__m128i; VECTORS] = cast(block);
            let mut wide = [__m256::zeroed(); VECTORS];
            for index in 0..VECTORS {
                // SAFETY: an `Avx2` exists only if the processor has F16C.
                wide[index] = unsafe { _mm256_cvtph_ps(narrow[index]) };
            }
            cast(wide)
        }

        #[inline(always)]
        fn narrow_f16(self, block: [f32; BLOCK]) -> [f16; BLOCK] {
            let wide: [__m256; VECTORS] = cast(block);
            let mut narrow = [__m128i::zeroed(); VECTORS];
            for index in 0..VECTORS {
                // SAFETY: an `Avx2` exists only if the processor has F16C.
                narrow[index] =
                    unsafe { _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(wide[index]) };
            }
            cast(narrow)
        }
    }
}

/// NEON, which every aarch64 processor has. The compiler uses it for [`Baseline`] too. This adds the
/// prefetch, and conversions of f16 that are inlined. Those of the `half` crate test for an extension
/// at run time, which they do not need.
#[cfg(target_arch = "aarch64")]
#[allow(unsafe_code)]
mod neon {
    use std::arch::aarch64::{float32x4_t, uint16x8_t};
    use std::arch::asm;

    use bytemuck::{Zeroable, cast};

    use super::{BLOCK, Isa, f16};

    const VECTORS: usize = BLOCK / 8;

    #[derive(Clone, Copy)]
    pub struct Neon;

    pub fn detect() -> Option<Neon> {
        Some(Neon)
    }

    impl Isa for Neon {
        #[inline(always)]
        fn run(self, kernel: impl FnOnce()) {
            kernel();
        }

        #[inline(always)]
        fn prefetch_for_write(self, address: *const u8) {
            // SAFETY: no address makes this instruction fault.
            unsafe {
                asm!("prfm pstl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags))
            }
        }

        #[inline(always)]
        fn widen_f16(self, block: [f16; BLOCK]) -> [f32; BLOCK] {
            let narrow: [uint16x8_t; VECTORS] = cast(block);
            let mut wide = [[float32x4_t::zeroed(); 2]; VECTORS];
            for index in 0..VECTORS {
                // SAFETY: these instructions are part of NEON, and touch only the named registers.
                unsafe {
                    asm!(
                        "fcvtl {low:v}.4s, {all:v}.4h",
                        "fcvtl2 {high:v}.4s, {all:v}.8h",
                        all = in(vreg) narrow[index],
                        low = out(vreg) wide[index][0],
                        high = out(vreg) wide[index][1],
                        options(pure, nomem, nostack),
                    );
                }
            }
            cast(wide)
        }

        #[inline(always)]
        fn narrow_f16(self, block: [f32; BLOCK]) -> [f16; BLOCK] {
            let wide: [[float32x4_t; 2]; VECTORS] = cast(block);
            let mut narrow = [uint16x8_t::zeroed(); VECTORS];
            for index in 0..VECTORS {
                // SAFETY: these instructions are part of NEON, and touch only the named registers.
                unsafe {
                    asm!(
                        "fcvtn {all:v}.4h, {low:v}.4s",
                        "fcvtn2 {all:v}.8h, {high:v}.4s",
                        all = out(vreg) narrow[index],
                        low = in(vreg) wide[index][0],
                        high = in(vreg) wide[index][1],
                        options(pure, nomem, nostack),
                    );
                }
            }
            cast(narrow)
        }
    }
}
