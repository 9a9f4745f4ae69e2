//! The faults of NCCL's releases that ringfuse cannot work around. They come from NCCL's release notes
//! and source.
//!
//! Where a variable of NCCL avoids a fault, the user must set it. A library cannot, because `setenv`
//! races with other threads, and because NCCL may have read the variable already.

use nccl_sys::Version;

use crate::config::Environment;

pub(crate) struct KnownFault {
    /// What can happen, and the remedy.
    pub text: String,
    /// Whether it can give a hang or a wrong result, so that the release is refused. The other faults
    /// end in an error from NCCL.
    pub is_silent: bool,
}

/// The fault of this release, unless a variable of NCCL avoids it.
pub(crate) fn known_fault(version: Version, environment: &Environment) -> Option<KnownFault> {
    let is_off = |name| environment.get(name) == Some("0");
    let (is_silent, text) = match version.0 {
        2_22_00..2_23_00 if !is_off("NCCL_RUNTIME_CONNECT") => (
            true,
            "connects inside a call that cannot be aborted, so a rank that dies then can leave the \
             others hanging. Upgrade NCCL, or set NCCL_RUNTIME_CONNECT=0",
        ),
        2_24_00..2_26_03 if !is_off("NCCL_CUMEM_HOST_ENABLE") => (
            false,
            "can fail to allocate host memory in a container without NUMA support, which is Docker's \
             default. If it does, upgrade to 2.26.3 or later, or set NCCL_CUMEM_HOST_ENABLE=0",
        ),
        2_29_02 if cfg!(target_arch = "aarch64") => {
            (true, "can hang on ARM processors. Upgrade to 2.29.3 or later")
        }
        _ => return None,
    };
    Some(KnownFault { text: format!("NCCL {version} {text}"), is_silent })
}
