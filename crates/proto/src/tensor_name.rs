//! The name that a caller has given to an operation on tensors.

use std::fmt;
use std::hash::{BuildHasher, Hash, Hasher};
use std::ops::Deref;
use std::sync::Arc;

use foldhash::fast::FixedState;
use serde::{Deserialize, Serialize};

/// A text with its hash. Each request looks its name up in several tables, and the stored hash saves
/// those lookups a cache miss each. That matters in a step with many small tensors.
#[derive(Clone, Eq, Serialize, Deserialize)]
#[serde(from = "Arc<str>", into = "Arc<str>")]
pub struct TensorName {
    hash: u64,
    text: Arc<str>,
}

impl From<Arc<str>> for TensorName {
    fn from(text: Arc<str>) -> Self {
        Self { hash: FixedState::default().hash_one(&text), text }
    }
}

impl From<TensorName> for Arc<str> {
    fn from(name: TensorName) -> Self {
        name.text
    }
}

impl Deref for TensorName {
    type Target = str;

    fn deref(&self) -> &str {
        &self.text
    }
}

impl PartialEq for TensorName {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.text, &other.text) || self.text == other.text
    }
}

impl Hash for TensorName {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.hash);
    }
}

impl fmt::Debug for TensorName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(f)
    }
}
