//! How values from different ranks are combined.

/// The function that combines the ranks' values, element by element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ReduceOp {
    /// The sum. Integers wrap on overflow.
    Sum,
    /// The sum divided by the number of ranks (see [`Divisor`]). Integers are summed in a wider
    /// type and the quotient is rounded toward zero. f16 and bf16 do not overflow on the way.
    #[doc(alias = "mean", alias = "avg")]
    Average,
    /// The least value. A NaN on any rank gives NaN.
    Min,
    /// The greatest value. A NaN on any rank gives NaN.
    Max,
    /// The product. Integers wrap on overflow.
    Product,
    /// Adaptive summation, which treats each tensor as one vector. Two orthogonal tensors add up, and two
    /// equal tensors give their mean.
    ///
    /// Tensors `a` and `b` become `(1 - a·b / 2|a|²) a + (1 - a·b / 2|b|²) b`, computed in
    /// f64, along a binary tree: ranks 0 and 1, ranks 2 and 3, those two results, and so on.
    ///
    /// Adasum works only in an allreduce of floats in host memory, with no compression. It needs
    /// working memory of 8 bytes for each element beside a copy of the tensor.
    Adasum,
    /// The bits that are set on all ranks. The bitwise reductions take only integers, and no scales.
    /// They leave out the ranks that have joined.
    #[doc(alias = "BAND", alias = "MPI_BAND")]
    BitAnd,
    /// The bits that are set on any rank.
    #[doc(alias = "BOR", alias = "MPI_BOR")]
    BitOr,
    /// The bits that are set on an odd number of ranks.
    #[doc(alias = "BXOR", alias = "MPI_BXOR")]
    BitXor,
}

impl ReduceOp {
    #[doc(hidden)]
    pub fn is_bitwise(self) -> bool {
        matches!(self, Self::BitAnd | Self::BitOr | Self::BitXor)
    }
}

/// A narrower type in which f32 and f64 values travel between ranks.
///
/// The result has that type's precision and range. Other element types travel as they are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Compression {
    /// Values travel in their own type.
    #[default]
    None,
    /// 11 significant bits, magnitudes up to 65,504.
    F16,
    /// 8 significant bits, the range of f32.
    Bf16,
}

/// What [`ReduceOp::Average`] divides by while some ranks have joined.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Divisor {
    /// The communicator's size: a joined rank counts as zeros.
    #[default]
    Size,
    /// The number of ranks that contributed.
    Active,
}

/// A [`ReduceOp`] with scales, compression and a divisor. Every method that takes a `ReduceOp`
/// takes one of these too.
///
/// Each rank's values are multiplied by the prescale, then reduced, then multiplied by the
/// postscale. Integers are scaled in f64 and rounded toward zero. All ranks must give equal options.
///
/// ```
/// use ringfuse::{Compression, ReduceOp, ReduceOptions};
///
/// let halved_sum = ReduceOptions::new(ReduceOp::Sum).postscale(0.5).compression(Compression::Bf16);
/// ringfuse::launch(2, |comm| {
///     let mut values = [3.0_f32, 5.0];
///     comm.allreduce("values", &mut values, halved_sum)?;
///     assert_eq!(values, [3.0, 5.0]);
///     Ok::<_, ringfuse::Error>(())
/// })?;
/// # Ok::<_, ringfuse::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
#[non_exhaustive]
pub struct ReduceOptions {
    #[doc(hidden)]
    pub op: ReduceOp,
    #[doc(hidden)]
    pub prescale: f64,
    #[doc(hidden)]
    pub postscale: f64,
    #[doc(hidden)]
    pub compression: Compression,
    #[doc(hidden)]
    pub divisor: Divisor,
}

impl ReduceOptions {
    /// `op` with no scaling and no compression.
    pub const fn new(op: ReduceOp) -> Self {
        Self {
            op,
            prescale: 1.0,
            postscale: 1.0,
            compression: Compression::None,
            divisor: Divisor::Size,
        }
    }

    /// Multiplies each rank's values before the reduction. The factor must be finite.
    pub const fn prescale(self, prescale: f64) -> Self {
        Self { prescale, ..self }
    }

    /// Multiplies the reduced values. The factor must be finite.
    pub const fn postscale(self, postscale: f64) -> Self {
        Self { postscale, ..self }
    }

    /// Sends prescaled values in a narrower type, which halves the traffic of f32.
    pub const fn compression(self, compression: Compression) -> Self {
        Self { compression, ..self }
    }

    /// Chooses whether joined ranks count in an average.
    pub const fn divisor(self, divisor: Divisor) -> Self {
        Self { divisor, ..self }
    }

    /// What the sum of `contributors` ranks of a set of `size` is divided by.
    #[doc(hidden)]
    pub fn divisor_for(&self, contributors: usize, size: usize) -> usize {
        match (self.op, self.divisor) {
            (ReduceOp::Average, Divisor::Size) => size,
            (ReduceOp::Average, Divisor::Active) => contributors,
            _ => 1,
        }
    }
}

impl From<ReduceOp> for ReduceOptions {
    fn from(op: ReduceOp) -> Self {
        Self::new(op)
    }
}
