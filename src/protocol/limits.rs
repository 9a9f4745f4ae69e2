//! Limits on size, far above real use. They bound what a peer can make a member allocate.

pub(crate) const RANKS: usize = 1 << 16;
/// The ranks of one process.
#[cfg(feature = "cuda")]
pub(crate) const LOCAL_RANKS: usize = 256;
pub(crate) const NAME_BYTES: usize = 1024;
pub(crate) const DIMENSIONS: usize = 64;
pub(crate) const GROUP_TENSORS: usize = 1 << 16;
/// The size of one tensor, also after gathering: 256 TiB.
pub(crate) const TENSOR_BYTES: usize = 1 << 48;
/// Row counts that one operation tells every rank. An alltoall has one for each pair of ranks.
pub(crate) const EXTENTS: usize = 1 << 24;
pub(crate) const FRAME_BYTES: usize = 1 << 28;
/// A leader of an elastic job holds two connections for each.
pub(crate) const ELASTIC_RANKS: usize = 1024;
/// Each holds three descriptors for each of the others.
pub(crate) const ELASTIC_LOCAL_RANKS: usize = 128;
