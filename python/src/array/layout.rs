//! Where an array's elements lie.

use ringfuse::erased::Shape;
use smallvec::SmallVec;

use super::element::Element;

pub(super) type Strides = SmallVec<[isize; 4]>;

pub struct Layout {
    pub address: usize,
    pub element: Element,
    pub shape: Shape,
    /// In bytes. `None` if the elements follow each other in row-major order.
    pub(super) strides: Option<Strides>,
    /// The CUDA device that has the memory, or `None` for the host.
    pub gpu: Option<usize>,
    pub is_writable: bool,
}

impl Layout {
    /// Writable memory on the host.
    pub(super) fn new(
        address: usize,
        element: Element,
        shape: Shape,
        strides: Option<Strides>,
    ) -> Self {
        let strides = strides.filter(|strides| !is_row_major(&shape, strides, element.size()));
        Self { address, element, shape, strides, gpu: None, is_writable: true }
    }

    pub fn elements(&self) -> usize {
        self.shape.iter().copied().fold(1, usize::saturating_mul)
    }

    /// Whether the engine can use the memory as it is. Lazy zeros, for example, have none at all.
    pub fn is_contiguous(&self) -> bool {
        let is_aligned = self.address.is_multiple_of(self.element.dtype.size());
        self.elements() == 0 || (self.strides.is_none() && self.address != 0 && is_aligned)
    }
}

fn is_row_major(shape: &[usize], strides: &[isize], element_size: usize) -> bool {
    let mut expected = element_size;
    for (&length, &stride) in shape.iter().zip(strides).rev() {
        if length != 1 && usize::try_from(stride) != Ok(expected) {
            return false;
        }
        expected = expected.saturating_mul(length);
    }
    true
}
