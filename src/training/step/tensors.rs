//! What the machine asks of a front's tensors. All of it is local, and waits for no other rank.

use serde::{Deserialize, Serialize};

/// One parameter's gradient. The numbers count up from 0 in the order in which the gradients were
/// added to the machine, and are never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GradientId(pub usize);

/// How a gradient is stored. The ranks use the greatest of their layouts, because the sum of a sparse
/// and a dense tensor is dense.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Layout {
    /// Only some rows have values.
    Sparse {
        /// How many leading dimensions the index of a row has.
        dimensions: u8,
    },
    /// Every element has a value.
    Dense,
}

/// What a front sees of a gradient that exists.
#[derive(Clone, Copy, Debug)]
pub struct View {
    /// How it is stored.
    pub layout: Layout,
    /// Whether the program has changed or replaced the tensor since [`Tensors::note_version`].
    pub is_changed: bool,
}

/// What becomes of a tensor whose flight has ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Receipt {
    /// The program has cleared the gradient meanwhile, so the tensor is dropped.
    Discard,
    /// The tensor becomes the gradient again. If autograd has begun another gradient meanwhile, `share`
    /// times the tensor is added to that one instead.
    Keep {
        /// See [`Tensors::scale`].
        share: f64,
    },
}

/// A front's gradients.
///
/// The methods that have a default concern gradients that the program can touch between their reduction
/// and the step. A front that keeps its gradients to itself needs none of them.
pub trait Tensors {
    /// The front's own error.
    type Error: From<crate::Error>;

    /// `None` if the parameter has no gradient, or no longer exists.
    fn look(&mut self, gradient: GradientId) -> Result<Option<View>, Self::Error>;

    /// Whether the program has stopped training the parameter.
    fn is_frozen(&mut self, _: GradientId) -> Result<bool, Self::Error> {
        Ok(false)
    }

    /// Whether the gradient holds only zeros.
    fn is_zero(&mut self, _: GradientId) -> Result<bool, Self::Error> {
        Ok(false)
    }

    /// Makes the gradient as it is now the one with which [`View::is_changed`] compares.
    fn note_version(&mut self, _: GradientId) -> Result<(), Self::Error> {
        Ok(())
    }

    /// Multiplies a reduced gradient by its *share*: the factor with which one more reduction gives the
    /// same gradient back. For a sum over 4 ranks it is 1/4.
    fn scale(&mut self, _: GradientId, _share: f64) -> Result<(), Self::Error> {
        Ok(())
    }

    /// Remembers this multiple of the gradient as its *excess*, or for `None` drops the excess.
    fn note_excess(&mut self, _: GradientId, _factor: Option<f64>) -> Result<(), Self::Error> {
        Ok(())
    }

    /// Subtracts the excess from the gradient, and drops the excess.
    fn subtract_excess(&mut self, _: GradientId) -> Result<(), Self::Error> {
        Ok(())
    }

    /// Takes the tensor that is in flight off its parameter, so that nothing else writes to it. The
    /// parameter gets zeros in its place, or else no gradient.
    fn take_off(&mut self, _: GradientId, _leaves_zeros: bool) -> Result<(), Self::Error> {
        Ok(())
    }

    /// Ends the gradient's flight.
    fn receive(&mut self, _: GradientId, _: Receipt) -> Result<(), Self::Error> {
        Ok(())
    }

    /// A checksum of the values of these gradients, in this order.
    fn checksum(&mut self, _: &[GradientId]) -> Result<u64, Self::Error> {
        Ok(0)
    }
}
