//! The version of an NCCL release.

use std::ffi::c_int;
use std::fmt;

/// A version in the encoding of `ncclGetVersion`. For example, 2.18.1 is `Version(2_18_01)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub c_int);

impl Version {
    /// The oldest release that has everything which this crate declares.
    pub const OLDEST: Self = Self(2_18_00);
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Before 2.9, the encoding had only one digit for the minor number.
        let major = if self.0 < 10_000 { 1000 } else { 10_000 };
        write!(f, "{}.{}.{}", self.0 / major, self.0 % major / 100, self.0 % 100)
    }
}
