//! How values from different ranks are combined.

/// The function that combines the ranks' values, element by element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ReduceOp {
    /// Integers wrap.
    Sum,
    /// The sum divided by the number of ranks (see [`Divisor`]). Integers are summed in a wider
    /// type and the quotient is cut toward zero. f16 and bf16 do not overflow on the way.
    Average,
    /// A NaN on any rank gives NaN.
    Min,
    /// A NaN on any rank gives NaN.
    Max,
    /// Integers wrap.
    Product,
    /// Adaptive summation, of each tensor as a whole: two that are orthogonal add up, and two that are
    /// equal give their mean. `a` and `b` become `(1 - a·b / 2|a|²) a + (1 - a·b / 2|b|²) b`, computed in
    /// f64, along a binary tree: ranks 0 and 1, ranks 2 and 3, those two results, and so on.
    ///
    /// It is for an allreduce of floats on the host, with no compression, and needs working memory of
    /// 8 bytes for each element beside a copy of the tensor.
    Adasum,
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

/// A [`ReduceOp`] with scales, compression and a divisor. It goes wherever a `ReduceOp` does.
///
/// Each rank's values are multiplied by the prescale, then reduced, then multiplied by the
/// postscale. Integers are scaled in f64 and cut toward zero. All ranks must give equal options.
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
pub struct ReduceOptions {
    pub(crate) op: ReduceOp,
    pub(crate) prescale: f64,
    pub(crate) postscale: f64,
    pub(crate) compression: Compression,
    pub(crate) divisor: Divisor,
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
    pub(crate) fn divisor_for(&self, contributors: usize, size: usize) -> usize {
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
