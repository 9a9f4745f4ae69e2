//! What a collective can read and write, and what it hands back.
//!
//! Programs use the typed [`Buffer`] traits. The engine sees every buffer as a [`RawTensor`], which
//! carries its element type as a value.

mod element;
mod foreign;
mod gathered;
mod owned;
mod raw_tensor;
mod region;
mod shaped;
mod shared;
mod slices;
mod storage;
mod traits;

pub use self::element::{Element, Sealed};
pub use self::foreign::Foreign;
pub use self::gathered::Gathered;
pub(crate) use self::owned::{Owned, Reclaimer};
pub(crate) use self::raw_tensor::overlapping_in;
pub use self::raw_tensor::{RawTensor, RawTensors, overlapping};
pub use self::region::Location;
pub(crate) use self::region::{Region, Regions};
pub use self::shaped::Shaped;
pub use self::shared::Shared;
pub use self::storage::{Output, Storage};
pub use self::traits::{Buffer, BufferMut, Readable, Writable};
