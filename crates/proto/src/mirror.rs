//! How public types are serialised. Deriving serde's traits on the types themselves would make the
//! wire format a part of the public API, so each type has a mirror here.

use serde::{Deserialize, Serialize};

macro_rules! mirror_enum {
    ($name:ident, $remote:literal, $($variant:ident)+) => {
        #[derive(Serialize, Deserialize)]
        #[serde(remote = $remote)]
        pub(crate) enum $name { $($variant),+ }
    };
}

mirror_enum! { ReduceOp, "crate::ReduceOp", Sum Average Min Max Product Adasum BitAnd BitOr BitXor }
mirror_enum! { Compression, "crate::Compression", None F16 Bf16 }
mirror_enum! { Divisor, "crate::Divisor", Size Active }
mirror_enum! {
    ErrorKind, "crate::ErrorKind", InvalidArgument Mismatch Joined PeerExited Closed Config Startup
    PeerLost Stalled System Device Checkpoint Superseded
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "crate::ReduceOptions")]
pub(crate) struct ReduceOptions {
    #[serde(with = "ReduceOp")]
    op: crate::ReduceOp,
    prescale: f64,
    postscale: f64,
    #[serde(with = "Compression")]
    compression: crate::Compression,
    #[serde(with = "Divisor")]
    divisor: crate::Divisor,
}
