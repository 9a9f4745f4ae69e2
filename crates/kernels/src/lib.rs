//! The arithmetic of ringfuse's reductions.
//!
//! A reduction has three steps:
//!
//! 1. Each rank *encodes* its elements as *wire values*. It applies the prescale, and converts to
//!    the type that travels: a narrower one for compression, or a wider one for an average of
//!    integers.
//! 2. The wire values of all ranks are *reduced*, either in one pass or hop by hop.
//! 3. Each rank *decodes* the result into elements.
//!
//! Usually the wire values are the elements themselves, and only the second step does any work.

mod copy;
mod isa;
mod kernel;
mod number;
mod reduction;

pub use copy::copy;
pub use isa::instruction_set;
pub use kernel::Operand;
pub use reduction::Reduction;

#[cfg(test)]
mod tests;
