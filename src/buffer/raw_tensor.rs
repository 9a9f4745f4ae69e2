//! A borrowed tensor whose element type is a value. Every call reaches the engine as a list of these.
#![allow(unsafe_code)]

use std::marker::PhantomData;

use proto::{DType, TensorMeta};
use smallvec::SmallVec;

use super::{Location, Region, Regions};

/// One tensor of a call: its element type, its shape, its input, and perhaps an output. The memory
/// is borrowed for `'a`.
pub struct RawTensor<'a> {
    pub(crate) meta: TensorMeta,
    pub(crate) regions: Regions,
    /// The element type of the region that was added to the tensor, or else that of `meta`.
    pub(crate) added_dtype: DType,
    /// `N` if the input is a container of `[T; N]`, and 1 otherwise.
    pub(crate) array_len: usize,
    /// Whether the program can read the result without getting the buffer back from the call.
    pub(crate) has_foreign_result: bool,
    borrow: PhantomData<&'a mut ()>,
}

/// The tensors of one call. A single tensor needs no allocation.
pub type RawTensors<'a> = SmallVec<[RawTensor<'a>; 1]>;

impl<'a> RawTensor<'a> {
    /// Borrows contiguous elements in row-major order.
    ///
    /// # Safety
    ///
    /// `start` must point to as many initialised and aligned elements as `shape` says, in the memory
    /// that `location` says. It may be null if there are none. From the call's submission until its
    /// end, the elements must stay where they are, and nothing outside the call may write to them. If
    /// `is_writable`, the elements must be writable, and nothing outside the call may read them either.
    pub unsafe fn new(
        dtype: DType,
        shape: &[usize],
        start: *mut u8,
        location: Location,
        is_writable: bool,
    ) -> Self {
        let meta = TensorMeta::new(dtype, shape);
        let input = Region { start, len: meta.bytes(), is_writable, location };
        let regions = Regions { input, output: None };
        Self {
            meta,
            regions,
            added_dtype: dtype,
            array_len: 1,
            has_foreign_result: false,
            borrow: PhantomData,
        }
    }

    /// Names the elements, if they only travel as their `DType`. The ranks must agree on that name too.
    pub fn with_alias(mut self, alias: &str) -> Self {
        self.meta.alias = Some(alias.into());
        self
    }

    /// Has the result written to the memory of `output`, whose shape is ignored.
    pub fn with_output(mut self, output: RawTensor<'a>) -> Self {
        self.regions.output = Some(output.regions.input.into());
        self.added_dtype = output.meta.dtype;
        self.has_foreign_result = output.has_foreign_result;
        self
    }

    /// For the root of a scatter: this tensor gets its part of `input`, whose shape is ignored.
    pub fn with_input(mut self, input: RawTensor<'a>) -> Self {
        let own = std::mem::replace(&mut self.regions.input, input.regions.input);
        self.regions.output = Some(own.into());
        self.added_dtype = input.meta.dtype;
        self
    }

    /// Says that the writable memory belongs to another framework.
    pub(crate) fn foreign(self) -> Self {
        Self { has_foreign_result: true, ..self }
    }

    /// The size of the input and the output.
    pub(crate) fn bytes(&self) -> usize {
        self.regions.input.len + self.regions.output.as_ref().map_or(0, |output| output.len)
    }

    /// Whether the memory that gets the result was lent for writing.
    pub(crate) fn is_writable(&self) -> bool {
        self.regions.output.as_deref().unwrap_or(&self.regions.input).is_writable
    }
}

/// The indices of tensors that cannot stay in one call, because the call would write to memory that
/// another of its inputs or outputs covers too. Once those tensors have been replaced by copies, no
/// such overlap remains. For example, `[x, x[1:]]` gives `[1]` if both are writable.
pub fn overlapping(tensors: &[RawTensor<'_>]) -> Vec<usize> {
    overlapping_in(tensors, false)
}

/// In an allgather, an input may also lie within its own output.
pub(crate) fn overlapping_in(tensors: &[RawTensor<'_>], is_allgather: bool) -> Vec<usize> {
    let mut regions = SmallVec::<[(usize, &Region); 2]>::new();
    for (index, RawTensor { regions: tensor, .. }) in tensors.iter().enumerate() {
        let is_within = is_allgather && tensor.input_within_output().is_some();
        let input = Some(&tensor.input).filter(|_| !is_within);
        regions.extend(tensor.output.as_deref().into_iter().chain(input).map(|it| (index, it)));
    }
    regions.sort_by_key(|(_, region)| region.address());
    // `end` is where the regions that have been kept end, and `writable_end` where the writable ones do.
    let mut end = 0;
    let mut writable_end = 0;
    let overlaps = |(_, region): &(usize, &Region)| {
        let overlaps = region.address() < if region.is_writable { end } else { writable_end };
        if !overlaps {
            end = end.max(region.address() + region.len);
            writable_end = if region.is_writable { end } else { writable_end };
        }
        overlaps
    };
    let occupied = regions.into_iter().filter(|(_, region)| region.len > 0);
    occupied.filter(overlaps).map(|(index, _)| index).collect()
}
