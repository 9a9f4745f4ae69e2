//! The types and constants of `nccl.h`.
#![expect(missing_docs, reason = "nccl.h documents its own names")]

use std::ffi::{c_char, c_int, c_uint, c_void};

use crate::version::Version;

pub type ncclComm_t = *mut c_void;
/// The same handle as the driver API's `CUstream`.
pub type cudaStream_t = *mut c_void;

macro_rules! enumeration {
    ($type:ident: $($name:ident = $value:literal),+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(transparent)]
        pub struct $type(pub c_int);
        $(pub const $name: $type = $type($value);)+
    };
}

enumeration!(ncclResult_t:
    ncclSuccess = 0,
    ncclUnhandledCudaError = 1,
    ncclSystemError = 2,
    ncclInternalError = 3,
    ncclInvalidArgument = 4,
    ncclInvalidUsage = 5,
    ncclRemoteError = 6,
    ncclInProgress = 7
);

enumeration!(ncclDataType_t:
    ncclInt8 = 0,
    ncclUint8 = 1,
    ncclInt32 = 2,
    ncclUint32 = 3,
    ncclInt64 = 4,
    ncclUint64 = 5,
    ncclFloat16 = 6,
    ncclFloat32 = 7,
    ncclFloat64 = 8,
    ncclBfloat16 = 9
);

enumeration!(ncclRedOp_t: ncclSum = 0, ncclProd = 1, ncclMax = 2, ncclMin = 3, ncclAvg = 4);

pub const NCCL_UNIQUE_ID_BYTES: usize = 128;
pub const NCCL_CONFIG_UNDEF_INT: c_int = c_int::MIN;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct ncclUniqueId {
    pub internal: [u8; NCCL_UNIQUE_ID_BYTES],
}

/// This is the layout of NCCL 2.18. Every later release accepts it, because NCCL reads only the fields
/// that `size` and `version` cover. `Default` gives the value of `NCCL_CONFIG_INITIALIZER`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[non_exhaustive]
pub struct ncclConfig_t {
    pub size: usize,
    pub magic: c_uint,
    pub version: c_uint,
    pub blocking: c_int,
    pub cgaClusterSize: c_int,
    pub minCTAs: c_int,
    pub maxCTAs: c_int,
    pub netName: *const c_char,
    pub splitShare: c_int,
    /// This is padding in 2.18. Later releases read it anyway, so it must be `NCCL_CONFIG_UNDEF_INT`.
    pub trafficClass: c_int,
}

impl Default for ncclConfig_t {
    fn default() -> Self {
        Self {
            size: size_of::<Self>(),
            magic: 0xcafe_beef,
            version: Version::OLDEST.0 as c_uint,
            blocking: NCCL_CONFIG_UNDEF_INT,
            cgaClusterSize: NCCL_CONFIG_UNDEF_INT,
            minCTAs: NCCL_CONFIG_UNDEF_INT,
            maxCTAs: NCCL_CONFIG_UNDEF_INT,
            netName: std::ptr::null(),
            splitShare: NCCL_CONFIG_UNDEF_INT,
            trafficClass: NCCL_CONFIG_UNDEF_INT,
        }
    }
}
