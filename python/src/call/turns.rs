//! Keeps the calls that callbacks make in the same order on all ranks.
//!
//! Calls match by their order, and a communication hook such as PowerSGD's makes calls from callbacks.
//! Those run on several threads, beside the backward pass. So a call in a callback first waits until the
//! callbacks of the earlier calls have returned, and a call in a backward pass waits for all callbacks of
//! its communicator. Nothing else waits: a callback starts as soon as its call has ended.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use pyo3::prelude::*;

use crate::waiting::{Deadline, wait_until};

const WARNING_TIME: Duration = Duration::from_secs(10);
pub const ADVICE: &str =
    "A callback must not wait for a later callback that makes a collective call";

/// A callback that another callback has added comes directly after that one, whose place is a prefix of
/// its own.
type Place = Vec<u64>;

thread_local! {
    static RUNNING: RefCell<Option<Arc<Turn>>> = const { RefCell::new(None) };
}

/// The callbacks of one communicator that have not returned, each with whether it has begun.
#[derive(Default)]
pub struct Turns {
    open: Mutex<BTreeMap<Place, bool>>,
    changed: Condvar,
}

pub struct Turn {
    turns: Arc<Turns>,
    place: Place,
}

impl Turns {
    pub fn add(self: &Arc<Self>) -> Turn {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let mut place = RUNNING
            .with_borrow(|outer| outer.as_ref().map(|it| it.place.clone()))
            .unwrap_or_default();
        place.push(COUNT.fetch_add(1, Relaxed));
        self.open.lock().insert(place.clone(), false);
        Turn { turns: self.clone(), place }
    }

    /// Comes before each collective. Returns false if a callback has taken longer than `timeout`.
    pub fn wait(&self, py: Python<'_>, is_in_backward: bool, timeout: Duration) -> PyResult<bool> {
        match RUNNING.with_borrow(Clone::clone) {
            Some(own) => {
                let is_earlier =
                    |place: &Place| *place < own.place && !own.place.starts_with(place);
                own.turns.wait_for_all(py, is_earlier, timeout)
            }
            None if is_in_backward => self.wait_for_all(py, |_| true, timeout),
            None => Ok(true),
        }
    }

    fn wait_for_all(
        &self,
        py: Python<'_>,
        is_awaited: impl Fn(&Place) -> bool,
        timeout: Duration,
    ) -> PyResult<bool> {
        let next = || self.open.lock().keys().find(|place| is_awaited(place)).cloned();
        while let Some(place) = next() {
            // The call of a callback that has not begun has a timeout of its own.
            self.wait_while(py, Deadline::NEVER, |open| open.get(&place) == Some(&false))?;
            let deadline = Deadline::after(timeout);
            let is_open = |open: &BTreeMap<Place, bool>| open.contains_key(&place);
            if timeout > WARNING_TIME
                && !self.wait_while(py, Deadline::after(WARNING_TIME), is_open)?
            {
                tracing::warn!(
                    "a call has waited {WARNING_TIME:?} for a future's callback. {ADVICE}"
                );
            }
            if !self.wait_while(py, deadline, is_open)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn wait_while(
        &self,
        py: Python<'_>,
        deadline: Deadline,
        goes_on: impl Fn(&BTreeMap<Place, bool>) -> bool + Sync,
    ) -> PyResult<bool> {
        let block = |time| {
            self.changed.wait_while_for(&mut self.open.lock(), |open| goes_on(open), time);
        };
        wait_until(py, deadline, || !goes_on(&self.open.lock()), block)
    }
}

impl Turn {
    pub fn take<T>(self, callback: impl FnOnce() -> T) -> T {
        self.turns.open.lock().insert(self.place.clone(), true);
        self.turns.changed.notify_all();
        RUNNING.set(Some(self.into()));
        let result = callback();
        RUNNING.take();
        result
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.turns.open.lock().remove(&self.place);
        self.turns.changed.notify_all();
    }
}
