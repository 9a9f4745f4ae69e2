//! What the kernels of `kernels.cu` are told: a conversion, and the pieces to apply it to.

use bytemuck::{Pod, Zeroable};

pub const PTX: &str = concat!(include_str!("kernels.ptx"), "\0");
pub const THREADS: u32 = 256;
const TILE: usize = 4096;
const COPY_TILE: usize = 16384;
/// As many as keep a kernel's parameters under the limit of 4 KiB.
const PIECES: usize = 168;
/// Counts have 32 bits, so a longer run is cut into several pieces.
const LONGEST_PIECE: usize = 1 << 30;

pub const KERNELS: [&str; 11] = [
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
];

/// How values lie in device memory.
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
    /// Integers that are ordered like the floats for which they stand.
    Key32,
    Key64,
    /// The two halves of a 64-bit integer, each in 64 bits.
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

/// Reads `from`, divides, multiplies, and writes `to`. One of the two formats is `element`.
#[derive(Clone, Copy, Debug)]
pub struct Conversion {
    pub from: Format,
    pub to: Format,
    pub element: Format,
    pub divisor: f64,
    pub factor: f64,
    /// The bytes that a fill repeats, or the key that stands for NaN.
    pub pattern: u64,
}

impl Conversion {
    pub const fn copy(format: Format) -> Self {
        Self { from: format, to: format, element: format, divisor: 1.0, factor: 1.0, pattern: 0 }
    }

    pub fn is_copy(&self) -> bool {
        self.from == self.to && self.divisor == 1.0 && self.factor == 1.0
    }

    fn kernel(&self) -> &'static str {
        use Format::{Bf16, F16, F32, F64};
        match (self.from, self.to) {
            _ if self.is_copy() => "copy",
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
    first_tile: u32,
}

/// A kernel's one parameter.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Work {
    factor: f64,
    divisor: f64,
    pattern: u64,
    pieces: u32,
    formats: [u8; 4],
    piece: [Piece; PIECES],
}

const _: () = assert!(size_of::<Work>() <= 4096);

pub struct Launch {
    pub kernel: &'static str,
    pub blocks: u32,
    pub work: Work,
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

    /// A copy from address 0 fills whole 16-byte vectors with the pattern.
    pub fn add(&mut self, from: u64, to: u64, count: usize) {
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

    pub fn launches(&self) -> impl Iterator<Item = Launch> + '_ {
        let Conversion { from, to, element, divisor, factor, pattern } = self.conversion;
        let tile = if self.conversion.is_copy() { COPY_TILE } else { TILE } as u32;
        self.pieces.chunks(PIECES).map(move |pieces| {
            let (mut piece, mut blocks) = ([Piece::zeroed(); PIECES], 0);
            for (slot, given) in piece.iter_mut().zip(pieces) {
                *slot = Piece { first_tile: blocks, ..*given };
                blocks += given.count.div_ceil(tile);
            }
            let formats = [from as u8, to as u8, element as u8, 0];
            let work =
                Work { factor, divisor, pattern, pieces: pieces.len() as u32, formats, piece };
            Launch { kernel: self.conversion.kernel(), blocks, work }
        })
    }
}
