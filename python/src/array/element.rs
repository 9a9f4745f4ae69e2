//! The type of an array's elements, and how the engine sees it.

use std::fmt;
use std::sync::Arc;

use ringfuse::ReduceOp;
use ringfuse::erased::DType;

const BOOL: &str = "bool";

/// The families of types that DLPack and Python's buffers tell apart.
#[derive(Clone, Copy)]
pub(super) enum Class {
    Signed,
    Unsigned,
    Float,
    BrainFloat,
    Complex,
    Bool,
}

#[derive(Clone)]
pub struct Element {
    pub dtype: DType,
    /// A complex number travels as its two parts, which have the type `dtype`.
    pub is_complex: bool,
    /// The name of a type that only travels as `dtype`, such as an 8-bit float. The ranks compare it too.
    pub alias: Option<Arc<str>>,
}

impl Element {
    /// `None` if no type of the class has so many bytes.
    pub(super) fn new(class: Class, size: usize) -> Option<Self> {
        let dtype = match (class, size) {
            (Class::Signed, 1) => DType::I8,
            (Class::Signed, 2) => DType::I16,
            (Class::Signed, 4) => DType::I32,
            (Class::Signed, 8) => DType::I64,
            (Class::Unsigned | Class::Bool, 1) => DType::U8,
            (Class::Unsigned, 2) => DType::U16,
            (Class::Unsigned, 4) => DType::U32,
            (Class::Unsigned, 8) => DType::U64,
            (Class::BrainFloat, 2) => DType::Bf16,
            (Class::Float, 2) | (Class::Complex, 4) => DType::F16,
            (Class::Float, 4) | (Class::Complex, 8) => DType::F32,
            (Class::Float, 8) | (Class::Complex, 16) => DType::F64,
            _ => return None,
        };
        let alias = matches!(class, Class::Bool).then(|| BOOL.into());
        Some(Self { dtype, is_complex: matches!(class, Class::Complex), alias })
    }

    pub fn size(&self) -> usize {
        if self.is_complex { 2 * self.dtype.size() } else { self.dtype.size() }
    }

    /// Whether the engine's reduction of the numbers that travel is also one of these elements.
    pub fn can_be_reduced_by(&self, op: ReduceOp) -> bool {
        use ReduceOp::*;
        match self.alias.as_deref() {
            Some(BOOL) => matches!(op, Min | Max | BitAnd | BitOr | BitXor),
            Some(_) => false,
            None => !self.is_complex || matches!(op, Sum | Average | Adasum),
        }
    }
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.alias {
            Some(alias) => f.write_str(alias),
            None if self.is_complex => write!(f, "complex {}", self.dtype),
            None => write!(f, "{}", self.dtype),
        }
    }
}
