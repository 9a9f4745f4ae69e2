//! What candle's tensors need on their way into ringfuse, on the host and on a GPU alike.

use crate::error::error;
use crate::training::front::DType;
use crate::{BufferMut, Communicator, Element, Pending, ReduceOptions};

/// Runs `$body` with `$T` as the tensor's element type.
macro_rules! with_type {
    ($tensor:expr, $T:ident => $body:expr) => {
        with_type!($tensor, $T => $body; U8 u8, U32 u32, I16 i16, I32 i32, I64 i64, BF16 half::bf16, F16 half::f16, F32 f32, F64 f64)
    };
    ($tensor:expr, $T:ident => $body:expr; $($dtype:ident $type:ty),+) => {
        match $tensor.dtype() {
            $(candle_core::DType::$dtype => {
                type $T = $type;
                $body
            })+
            other => candle_core::bail!("ringfuse takes no tensors of {other:?}"),
        }
    };
}
pub(super) use with_type;

/// A collective that can be started on a buffer of any type.
#[derive(Clone, Copy)]
pub(super) enum Collective {
    Allreduce(ReduceOptions),
    Broadcast { root: usize },
}

impl Collective {
    pub fn start<B>(self, comm: &Communicator, name: &str, buffer: B) -> Pending<B>
    where
        B: BufferMut + Send + 'static,
    {
        match self {
            Self::Allreduce(options) => comm.allreduce_async(name, buffer, options),
            Self::Broadcast { root } => comm.broadcast_async(name, buffer, root),
        }
    }
}

/// A collective whose result has another length than its input. Both have one dimension.
#[derive(Clone, Copy)]
pub(super) enum Resizing {
    Reducescatter(ReduceOptions),
    Allgather,
}

/// Returns ringfuse's name for the type of a tensor's elements.
pub(super) fn dtype(tensor: &candle_core::Tensor) -> candle_core::Result<DType> {
    fn of<T: Element>() -> DType {
        T::DTYPE
    }
    with_type!(tensor, T => Ok(of::<T>()))
}

/// Turns an error of candle into an error of ringfuse.
pub(super) fn from_candle<T>(result: candle_core::Result<T>) -> crate::Result<T> {
    result.map_err(|why| error!(InvalidArgument, "candle has failed: {why}"))
}

impl From<crate::Error> for candle_core::Error {
    fn from(error: crate::Error) -> Self {
        // An elastic job looks for ringfuse's error among the sources of an error, and of candle's
        // errors only `Io` passes a source on.
        match error.is_about_members() {
            true => Self::Io(std::io::Error::other(WithSource(error))),
            false => Self::wrap(error),
        }
    }
}

/// Reads as the error that it holds, and gives that error as its source.
#[derive(Debug)]
struct WithSource(crate::Error);

impl std::fmt::Display for WithSource {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for WithSource {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&self.0)
    }
}
