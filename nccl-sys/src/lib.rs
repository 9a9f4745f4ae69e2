//! The part of NCCL's C API that ringfuse uses, for NCCL 2.18 or later.
//!
//! The library is loaded at run time, so this crate builds without CUDA. The names are those of
//! `nccl.h`, which documents them. Enumerations are plain integers, because new releases add values.
//!
//! ```no_run
//! // SAFETY: the system's libnccl is NCCL.
//! let nccl = unsafe { nccl_sys::Library::open("libnccl.so.2") }?;
//! println!("NCCL {}", nccl.version());
//! # Ok::<_, nccl_sys::OpenError>(())
//! ```
#![allow(non_camel_case_types, non_snake_case, non_upper_case_globals)]

mod library;
mod types;
mod version;

pub use library::{Library, OpenError};
pub use types::*;
pub use version::Version;
