//! The messages between the engine and the NCCL thread.

use std::collections::BTreeMap;
use std::sync::Arc;

use proto::{Batch, NcclComm, NcclCommId, Rank};

use crate::cuda::stream_sync::StreamSync;
use crate::error::Error;

/// The operations of each local rank that contributes to a batch, one for each item of the batch.
pub(crate) type LocalOperations = BTreeMap<Rank, Vec<Arc<StreamSync>>>;

/// A decision of the coordinator that the NCCL thread carries out. Tasks come in the global order.
pub(crate) enum Task {
    /// Has the device of each rank of the communicator.
    CreateComm(NcclComm, Vec<u16>),
    Launch(Batch, LocalOperations),
    DestroyComm(NcclCommId),
    /// Copies the tensor of a rank's send. This concerns no other rank, and has no place in the order.
    CopySend {
        rank: Rank,
        send: Arc<StreamSync>,
        copy: Arc<StreamSync>,
    },
}

pub(crate) enum ToNcclThread {
    /// A task and its number, by which the thread's messages refer to it.
    Task(u64, Task),
    /// The `ncclUniqueId` of a communicator that is being created.
    UniqueId(NcclCommId, Vec<u8>),
    /// References to the buffers of operations that have ended, and the size of their batch in bytes.
    /// Dropping the references may free device memory, so the thread does it when the devices are idle.
    DropWhenIdle(Box<dyn Send>, usize),
}

pub(crate) enum FromNcclThread {
    /// The `ncclUniqueId` that the other ranks need to create this communicator.
    UniqueId(NcclComm, Vec<u8>),
    /// All kernels of this task's batch have been queued on their streams.
    Launched(u64),
    /// This task has ended without an error on all local devices.
    Ended(u64),
    Failed(Error),
}
