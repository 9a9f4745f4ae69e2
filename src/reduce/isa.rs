//! Instruction sets. Every kernel is compiled once for each, and the best is chosen at run time.

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::number::BLOCK;

/// Proof that this processor has an instruction set.
pub(super) trait Isa: Copy {
    /// Calls `kernel` from a function that is compiled for this instruction set. Only what is
    /// inlined into it benefits, so kernels are `#[inline(always)]` throughout.
    fn run(self, kernel: impl FnOnce());
    /// A hint that any address may be given to.
    fn prefetch_for_write(self, _address: *const u8) {}
    fn widen_f16(self, block: [f16; BLOCK]) -> [f32; BLOCK];
    fn narrow_f16(self, block: [f32; BLOCK]) -> [f16; BLOCK];
}

/// What the build's target guarantees, such as SSE2 or NEON.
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

/// An instruction set that beats [`Baseline`], if this processor has one.
#[cfg(not(target_arch = "x86_64"))]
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
                // SAFETY: `self` proves F16C.
                wide[index] = unsafe { _mm256_cvtph_ps(narrow[index]) };
            }
            cast(wide)
        }

        #[inline(always)]
        fn narrow_f16(self, block: [f32; BLOCK]) -> [f16; BLOCK] {
            let wide: [__m256; VECTORS] = cast(block);
            let mut narrow = [__m128i::zeroed(); VECTORS];
            for index in 0..VECTORS {
                // SAFETY: `self` proves F16C.
                narrow[index] =
                    unsafe { _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(wide[index]) };
            }
            cast(narrow)
        }
    }
}
