//! Limits on size, far above real use. They bound what a peer can make a member allocate.

pub const RANKS: usize = 1 << 16;
/// The ranks of one process.
pub const LOCAL_RANKS: usize = 256;
pub const NAME_BYTES: usize = 1024;
pub const DIMENSIONS: usize = 64;
pub const GROUP_TENSORS: usize = 1 << 16;
/// The size of one tensor, also after gathering: 256 TiB.
pub const TENSOR_BYTES: usize = 1 << 48;
/// The row counts that every rank learns in one operation. An alltoall has one for each pair of ranks.
pub const ROW_COUNTS: usize = 1 << 24;
/// The size of one control message.
pub const FRAME_BYTES: usize = 1 << 28;
/// The ranks of an elastic job. One of them holds two connections for each of the others.
pub const ELASTIC_RANKS: usize = 1024;
/// The ranks of an elastic job on one host. Each holds three file descriptors for each of the others.
pub const ELASTIC_LOCAL_RANKS: usize = 128;
