//! The limits of the four paths on which a small allreduce saves hops. All give the same bits.
//!
//! | Path | For | Where | Limit |
//! |---|---|---|---|
//! | Unnegotiated | A call of a whole job on one host that is waited for at once. It serves the other collectives too | `engine/unnegotiated.rs` | [`SLOT_GATHER_BYTES`] |
//! | Inline values | Any other blocking call, or one whose ranks came far apart | `api/submit.rs` | [`INLINE_VALUES_BYTES`] |
//! | One hop | A batch on one host | `collective/allreduce/mod.rs` | [`ONE_HOP_BYTES`] |
//! | Few hops | A batch between hosts | `collective/allreduce/few_hops.rs` | [`FEW_HOPS_BYTES`], [`FEW_HOPS_GATHERED_BYTES`] |
//!
//! Plans replace none of them, because a blocking call has no burst, and a bucket's data must still move.
//! A call takes the first path that it fits. The limits count the values as they are on the wire.

/// The most that a rank reads from the shared slots of the other ranks in one unnegotiated call.
pub const SLOT_GATHER_BYTES: usize = 8 << 10;

/// The values of a negotiated blocking allreduce travel in the requests if those of all ranks
/// together are no larger than this. The decision then brings them to every rank.
pub const INLINE_VALUES_BYTES: usize = 4 << 10;

/// Within a host, a batch is reduced in one hop if each rank then sends at most this many bytes.
/// That takes more traffic than two hops do, which matters only for larger batches.
pub const ONE_HOP_BYTES: usize = 8 << 10;

/// Up to this many bytes from each host, on average, the number of hops matters more than traffic.
/// The few-hops allreduce is built on an allgather, so that follows the same limit.
pub const FEW_HOPS_BYTES: usize = 32 << 10;

/// The most that a participant gathers in few hops. A batch for which it would gather more takes
/// the ring.
pub const FEW_HOPS_GATHERED_BYTES: usize = 4 << 20;
