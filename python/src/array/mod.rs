//! The callers' memory, which any library can lend through DLPack or a buffer.

mod buffer;
mod dlpack;
mod element;
mod footprint;
mod layout;
mod lent;
pub mod shared;

pub use self::dlpack::Bytes;
pub use self::footprint::Footprint;
pub use self::lent::Array;
