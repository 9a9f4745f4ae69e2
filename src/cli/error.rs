//! The command only prints its errors, so it takes errors of any type.

pub type Result<T, E = Box<dyn std::error::Error>> = std::result::Result<T, E>;
