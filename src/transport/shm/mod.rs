//! Links and wake-ups between the members of one host, through shared memory.

mod link;
mod notifier;
mod segment;

pub(crate) use self::link::ShmLink;
pub(crate) use self::notifier::{Notifier, WakeSocket};
pub(crate) use self::segment::{GatherSlots, Segment};
