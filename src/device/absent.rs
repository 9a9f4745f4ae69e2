//! Stands in for the `device` module in a build without the `cuda` feature.

pub enum Span {}

impl Span {
    pub(crate) fn len(&self) -> usize {
        match *self {}
    }
}

#[derive(Debug)]
pub enum Allocation {}

#[cfg(feature = "cli")]
pub(crate) fn survey(_: Option<&std::path::Path>) -> [(&'static str, String); 1] {
    [("CUDA and NCCL", "none: this build lacks the `cuda` feature".to_owned())]
}
