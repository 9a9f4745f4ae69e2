//! Declares NCCL's functions, and looks them up in a library that is loaded at run time.

use std::ffi::{OsStr, c_char, c_int, c_void};
use std::fmt;

use crate::types::*;
use crate::version::Version;

/// Why a library cannot be used.
#[derive(Debug)]
#[non_exhaustive]
pub enum OpenError {
    /// The library cannot be loaded, or lacks a function. The text is the dynamic loader's message.
    Load(String),
    /// The library is older than [`Version::OLDEST`].
    TooOld(Version),
}

impl fmt::Display for OpenError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Load(why) => f.write_str(why),
            Self::TooOld(found) => {
                write!(f, "it is NCCL {found}, and {} or later is needed", Version::OLDEST)
            }
        }
    }
}

impl std::error::Error for OpenError {}

fn load_error(error: libloading::Error) -> OpenError {
    OpenError::Load(std::error::Error::source(&error).unwrap_or(&error).to_string())
}

macro_rules! library {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty;)+) => {
        /// NCCL's functions. The pointers stay valid until the process ends. The library is never
        /// unloaded, because NCCL runs threads of its own.
        #[derive(Clone, Copy, Debug)]
        #[non_exhaustive]
        pub struct Library {
            $(
                #[doc = concat!("`", stringify!($name), "` of `nccl.h`.")]
                pub $name: unsafe extern "C" fn($($argument: $type),*) -> $result,
            )+
            version: Version,
        }

        impl Library {
            /// Loads the library of this name or path.
            ///
            /// # Safety
            ///
            /// The library must be NCCL, or behave like it.
            pub unsafe fn open(path: impl AsRef<OsStr>) -> Result<Self, OpenError> {
                // SAFETY: the caller guarantees that this is NCCL, and the types are those of nccl.h.
                unsafe {
                    let library = libloading::Library::new(path.as_ref()).map_err(load_error)?;
                    let library = std::mem::ManuallyDrop::new(library);
                    let get_version: unsafe extern "C" fn(*mut c_int) -> ncclResult_t =
                        *library.get("ncclGetVersion").map_err(load_error)?;
                    let mut version = Version(0);
                    get_version(&mut version.0);
                    if version < Version::OLDEST {
                        return Err(OpenError::TooOld(version));
                    }
                    Ok(Self { $($name: *library.get(stringify!($name)).map_err(load_error)?,)+ version })
                }
            }

            /// The release that was loaded.
            pub fn version(&self) -> Version {
                self.version
            }
        }
    };
}

library! {
    ncclGetErrorString(result: ncclResult_t) -> *const c_char;
    ncclGetLastError(comm: ncclComm_t) -> *const c_char;
    ncclGetUniqueId(id: *mut ncclUniqueId) -> ncclResult_t;
    ncclCommInitRankConfig(
        comm: *mut ncclComm_t, ranks: c_int, id: ncclUniqueId, rank: c_int, config: *mut ncclConfig_t
    ) -> ncclResult_t;
    ncclCommGetAsyncError(comm: ncclComm_t, error: *mut ncclResult_t) -> ncclResult_t;
    ncclCommCount(comm: ncclComm_t, count: *mut c_int) -> ncclResult_t;
    ncclCommFinalize(comm: ncclComm_t) -> ncclResult_t;
    ncclCommDestroy(comm: ncclComm_t) -> ncclResult_t;
    ncclCommAbort(comm: ncclComm_t) -> ncclResult_t;
    ncclGroupStart() -> ncclResult_t;
    ncclGroupEnd() -> ncclResult_t;
    ncclAllReduce(
        send: *const c_void, receive: *mut c_void, count: usize, dtype: ncclDataType_t,
        op: ncclRedOp_t, comm: ncclComm_t, stream: cudaStream_t
    ) -> ncclResult_t;
    ncclReduceScatter(
        send: *const c_void, receive: *mut c_void, receive_count: usize, dtype: ncclDataType_t,
        op: ncclRedOp_t, comm: ncclComm_t, stream: cudaStream_t
    ) -> ncclResult_t;
    ncclReduce(
        send: *const c_void, receive: *mut c_void, count: usize, dtype: ncclDataType_t,
        op: ncclRedOp_t, root: c_int, comm: ncclComm_t, stream: cudaStream_t
    ) -> ncclResult_t;
    ncclAllGather(
        send: *const c_void, receive: *mut c_void, send_count: usize, dtype: ncclDataType_t,
        comm: ncclComm_t, stream: cudaStream_t
    ) -> ncclResult_t;
    ncclBroadcast(
        send: *const c_void, receive: *mut c_void, count: usize, dtype: ncclDataType_t,
        root: c_int, comm: ncclComm_t, stream: cudaStream_t
    ) -> ncclResult_t;
    ncclSend(
        send: *const c_void, count: usize, dtype: ncclDataType_t, peer: c_int, comm: ncclComm_t,
        stream: cudaStream_t
    ) -> ncclResult_t;
    ncclRecv(
        receive: *mut c_void, count: usize, dtype: ncclDataType_t, peer: c_int, comm: ncclComm_t,
        stream: cudaStream_t
    ) -> ncclResult_t;
}
