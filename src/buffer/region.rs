//! A caller's memory as the engine sees it: an address and a size, with no element type.
#![allow(unsafe_code)]

use std::any::Any;
use std::ptr::NonNull;
use std::sync::Arc;

use crate::sys::SharedBlock;

/// Where a tensor's memory lies.
#[derive(Clone)]
pub enum Location {
    /// In this process's own memory.
    Host,
    /// In a shared buffer, which the other ranks of this host can map.
    Shared(Arc<SharedBlock>),
    /// On a device. The value is the stream on which the caller uses the memory, and only the device
    /// backend knows its type.
    Device(Arc<dyn Any + Send + Sync>),
}

/// Memory that a caller has lent to the engine for one operation.
///
/// Until the region is dropped, the memory stays where it is and nothing else writes to it. If the
/// region is writable, nothing else reads the memory either. [`RawTensor`](super::RawTensor) makes
/// all regions, and upholds this.
pub(crate) struct Region {
    pub(super) start: *mut u8,
    pub(super) len: usize,
    pub(super) is_writable: bool,
    pub(super) location: Location,
}

// SAFETY: a region is a borrow of plain numbers, which any thread may use.
unsafe impl Send for Region {}

/// The memory of one tensor of an operation.
pub(crate) struct Regions {
    pub input: Region,
    /// Where the caller wants the result. Without it, a result that keeps the input's shape overwrites
    /// the input, and any other result is allocated. The box keeps the many calls that have no
    /// output small.
    pub output: Option<Box<Region>>,
}

impl Regions {
    /// The memory for a result that has the shape of the input.
    pub fn result_mut(&mut self) -> &mut [u8] {
        self.output.as_deref_mut().unwrap_or(&mut self.input).bytes_mut()
    }

    /// Where the input starts within the output, if it is a part of the output. Only an
    /// allgather allows that. No slice of such an input may exist beside one of the output.
    pub fn input_within_output(&self) -> Option<usize> {
        let input = &self.input;
        let output = self.output.as_ref()?;
        let offset = input.address().checked_sub(output.address())?;
        (offset + input.len <= output.len).then_some(offset)
    }
}

impl Region {
    /// The size in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn location(&self) -> &Location {
        &self.location
    }

    pub fn is_on_device(&self) -> bool {
        matches!(self.location, Location::Device(_))
    }

    pub fn address(&self) -> usize {
        self.start.addr()
    }

    /// The first byte in host memory. Use this for memory that peers write to as well, since no
    /// reference may cover such memory.
    pub fn start(&self) -> NonNull<u8> {
        assert!(!self.is_on_device(), "the host touches only its own memory");
        // An empty tensor may have a null address. Any non-null one that is aligned will do then.
        NonNull::new(self.start).unwrap_or(NonNull::<u64>::dangling().cast())
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the memory of a region is valid and has no other writer.
        unsafe { std::slice::from_raw_parts(self.start().as_ptr(), self.len) }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        assert!(self.is_writable, "an operation writes only to memory that was lent for writing");
        // SAFETY: nothing else uses the memory of a writable region, and any bytes are a valid value
        // of any element type.
        unsafe { std::slice::from_raw_parts_mut(self.start().as_ptr(), self.len) }
    }
}
