//! Stands in for the `device` module in a build without the `cuda` feature.

pub enum Span {}

impl Span {
    pub(crate) fn len(&self) -> usize {
        match *self {}
    }
}

#[derive(Debug)]
pub enum Allocation {}
