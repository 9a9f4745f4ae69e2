//! The short way for *plain* tensors of PyTorch: contiguous real numbers, in a `Tensor` or a
//! `Parameter`. Most tensors are plain, and for a small one Python's own steps would take longer than the call.
//!
//! Whatever is not plain goes through `ringfuse/torch/_tensors.py`.

mod api;
mod calls;
mod sharing;
mod streams;
mod tensor;

pub use self::api::Torch;
pub use self::calls::{
    plain_allgather, plain_allreduce, plain_alltoall, plain_broadcast, plain_reducescatter,
};
pub use self::sharing::{is_shared, unshare_gradient};
pub use self::streams::{current_stream, stream_for, stream_of};
pub use self::tensor::{
    lend_all_plain, lend_plain, lend_with_storage, mark_overwritten, stage_plain, storage_of,
    tensor_of,
};
