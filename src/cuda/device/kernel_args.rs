//! The arguments of the kernels in `kernels.cu`, which has the same constants and layouts.
//!
//! Every kernel copies elements from one place to another, and may scale and convert them on the way,
//! or combine their bits with those that are there.
//! A *run* is a contiguous range of elements, and a [`Pass`] applies one [`Conversion`] to many runs.
//! The kernels see a run as one or more *pieces*. They cut each piece into *tiles*, and each thread
//! block handles one tile.

use bytemuck::{Pod, Zeroable};

pub const PTX: &str = concat!(include_str!("kernels.ptx"), "\0");
/// The number of threads in a block.
pub const THREADS: u32 = 256;
/// The size of a tile in elements, for all kernels but `copy`.
const TILE: usize = 4096;
/// The size of a tile in bytes, for the kernel `copy`.
const COPY_TILE: usize = 16384;
/// The most pieces in one launch. More would exceed CUDA's limit of 4 KiB for a kernel's arguments.
const PIECES: usize = 168;
/// A piece's count has 32 bits, so a longer run is cut into several pieces.
const LONGEST_PIECE: usize = 1 << 30;

pub const KERNELS: [&str; 12] = [
    "copy",
    "f16_to_f16",
    "bf16_to_bf16",
    "f32_to_f32",
    "f64_to_f64",
    "f32_to_f16",
    "f16_to_f32",
    "f32_to_bf16",
    "bf16_to_f32",
    "floats",
    "integers",
    "bitwise",
];

/// How a value is represented in device memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    F16,
    Bf16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    /// A float encoded as an `i32`, in such a way that the integers have the order of the floats.
    Key32,
    /// The same for an `f64`, encoded as an `i64`.
    Key64,
    /// The two 32-bit halves of a 64-bit integer. Each is stored in 64 bits, so sums cannot overflow.
    Halves,
}

impl Format {
    pub fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 => 1,
            Self::F16 | Self::Bf16 | Self::I16 | Self::U16 => 2,
            Self::F32 | Self::I32 | Self::U32 | Self::Key32 => 4,
            Self::F64 | Self::I64 | Self::U64 | Self::Key64 => 8,
            Self::Halves => 16,
        }
    }

    pub fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16 | Self::F32 | Self::F64)
    }
}

/// What becomes of the value that is already at the destination.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Combine {
    Replace,
    And,
    Or,
    Xor,
}

/// Reads a value in the format `from`, divides it by `divisor`, multiplies it by `factor`, and writes
/// it in the format `to`.
#[derive(Clone, Copy, Debug)]
pub struct Conversion {
    pub from: Format,
    pub to: Format,
    /// The format of the caller's tensor, which is either `from` or `to`.
    pub element: Format,
    pub divisor: f64,
    pub factor: f64,
    /// For a fill, the bytes to repeat. For a conversion to `Key32` or `Key64`, the key of a NaN.
    pub pattern: u64,
    /// Anything but `Replace` is only for `U32`, with no scaling.
    pub combine: Combine,
}

impl Conversion {
    pub const fn copy(format: Format) -> Self {
        Self {
            from: format,
            to: format,
            element: format,
            divisor: 1.0,
            factor: 1.0,
            pattern: 0,
            combine: Combine::Replace,
        }
    }

    pub fn is_copy(&self) -> bool {
        self.from == self.to
            && self.divisor == 1.0
            && self.factor == 1.0
            && self.combine == Combine::Replace
    }

    fn kernel(&self) -> &'static str {
        use Format::{Bf16, F16, F32, F64};
        match (self.from, self.to) {
            _ if self.is_copy() => "copy",
            _ if self.combine != Combine::Replace => "bitwise",
            (F16, F16) => "f16_to_f16",
            (Bf16, Bf16) => "bf16_to_bf16",
            (F32, F32) => "f32_to_f32",
            (F64, F64) => "f64_to_f64",
            (F32, F16) => "f32_to_f16",
            (F16, F32) => "f16_to_f32",
            (F32, Bf16) => "f32_to_bf16",
            (Bf16, F32) => "bf16_to_f32",
            _ if self.element.is_float() => "floats",
            _ => "integers",
        }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Piece {
    from: u64,
    to: u64,
    count: u32,
    /// The index of the first thread block that works on this piece.
    first_tile: u32,
}

/// The single argument of every kernel. It is `struct Work` in `kernels.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct KernelArgs {
    factor: f64,
    divisor: f64,
    pattern: u64,
    pieces: u32,
    formats: [u8; 4],
    piece: [Piece; PIECES],
}

const _: () = assert!(size_of::<KernelArgs>() <= 4096);

/// One launch of a kernel, with `blocks` blocks of [`THREADS`] threads.
pub struct KernelLaunch {
    pub kernel: &'static str,
    pub blocks: u32,
    pub args: KernelArgs,
}

/// One conversion of many runs of elements.
pub struct Pass {
    conversion: Conversion,
    pieces: Vec<Piece>,
}

impl Pass {
    pub fn new(conversion: Conversion) -> Self {
        Self { conversion, pieces: Vec::new() }
    }

    /// Adds a run of `count` elements, unless that would only copy the run onto itself.
    ///
    /// A copy from address 0 is a *fill*, which writes the conversion's pattern. A fill must cover whole,
    /// aligned 16-byte vectors.
    pub fn add(&mut self, from: u64, to: u64, count: usize) {
        if from == to && self.conversion.is_copy() {
            return;
        }
        let sizes = [self.conversion.from.size(), self.conversion.to.size()];
        let (count, [from_size, to_size]) =
            if self.conversion.is_copy() { (count * sizes[0], [1, 1]) } else { (count, sizes) };
        self.pieces.extend((0..count).step_by(LONGEST_PIECE).map(|start| Piece {
            from: if from == 0 { 0 } else { from + (start * from_size) as u64 },
            to: to + (start * to_size) as u64,
            count: LONGEST_PIECE.min(count - start) as u32,
            first_tile: 0,
        }));
    }

    pub fn launches(&self) -> impl Iterator<Item = KernelLaunch> + '_ {
        let Conversion { from, to, element, divisor, factor, pattern, combine } = self.conversion;
        let tile = if self.conversion.is_copy() { COPY_TILE } else { TILE } as u32;
        self.pieces.chunks(PIECES).map(move |pieces| {
            let mut piece = [Piece::zeroed(); PIECES];
            let mut blocks = 0;
            for (slot, given) in piece.iter_mut().zip(pieces) {
                *slot = Piece { first_tile: blocks, ..*given };
                blocks += given.count.div_ceil(tile);
            }
            let pieces = pieces.len() as u32;
            let formats = [from as u8, to as u8, element as u8, combine as u8];
            let args = KernelArgs { factor, divisor, pattern, pieces, formats, piece };
            KernelLaunch { kernel: self.conversion.kernel(), blocks, args }
        })
    }
}
