//! The progress lock, which decides which thread *drives* an engine: runs its event loop.
//!
//! The background thread drives when a wake-up, a socket or a tick gives it a reason. A caller that
//! has to wait for a result takes the lock over, so that a blocking call costs no thread switch. Only
//! one caller drives at a time. Further callers sleep until the driving thread has their results.
//!
//! A thread that releases the lock must set the [`SleepFlag`] and check for work once more, or else
//! wake the background thread. Otherwise a message could arrive with no thread to read it.

use std::time::{Duration, Instant};

use crossbeam_utils::CachePadded;

use crate::primitives::Mutex;
use crate::primitives::atomic::AtomicBool;
use crate::primitives::atomic::Ordering::{AcqRel, Acquire, Release};
use crate::{SleepFlag, SleepState};

/// The engine has finished or failed, and all its operations have their results.
pub struct Ended;

/// Which kind of thread is driving.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Caller,
    Background,
}

/// An engine's event loop, as the progress lock uses it.
pub trait Driven {
    /// Does a bounded amount of work, and returns whether there was any. If there was none, there
    /// will be none until some other thread or process publishes news, or a tick is due.
    fn progress(&mut self) -> Result<bool, Ended>;
    fn sleep_flag(&self) -> SleepFlag<'_>;
    /// Which news must wake the engine if it goes to sleep now.
    fn sleep_state(&self) -> SleepState;
    /// Whether a transfer is under way, so that more work is sure to come soon.
    fn is_moving_data(&self) -> bool;
    fn until_tick(&self) -> Duration;

    /// Called when a thread has taken the lock.
    fn begin(&mut self, role: Role);
    /// Called when `progress` has found no work. It may spin or yield for a moment and return true.
    /// It returns false when the thread should go to sleep instead.
    fn back_off(&mut self, role: Role) -> bool;
    /// Makes a caller sleep until a wake-up comes, a tick is due, or the deadline has passed.
    fn sleep(&mut self, deadline: Option<Instant>);
    /// Called before a caller releases the lock. From then on, wake-ups reach the background thread.
    fn end(&mut self);
    /// Sends a wake-up, whatever the sleep flag says.
    fn wake(&self);
}

pub struct ProgressLock<T> {
    /// `None` once the engine has ended. Dropping the engine closes its links.
    engine: CachePadded<Mutex<Option<Box<T>>>>,
    /// Set while a caller holds the lock or is about to take it. That caller is responsible for the
    /// sleep flag, so the background thread may release the lock without setting the flag.
    is_caller_driving: AtomicBool,
}

impl<T: Driven> ProgressLock<T> {
    pub fn new(engine: T) -> Self {
        let engine = Mutex::new(Some(Box::new(engine))).into();
        Self { engine, is_caller_driving: AtomicBool::new(false) }
    }

    /// Whether the engine is known to have ended. This does not wait for the lock.
    pub fn has_ended(&self) -> bool {
        self.engine.try_lock().is_some_and(|engine| engine.is_none())
    }

    /// Lends the engine to `visit`, unless another thread holds the lock or the engine has ended.
    ///
    /// The sleep flag stays as it is. So `visit` must neither take news nor make work for the engine.
    pub fn try_visit<R>(&self, visit: impl FnOnce(&mut T) -> R) -> Option<R> {
        self.engine.try_lock()?.as_deref_mut().map(visit)
    }

    /// Drives the engine until `is_done`, until the deadline has passed, or until the engine ends.
    ///
    /// Returns false at once if another caller is driving. This caller must then notify the engine
    /// of whatever it has submitted, and sleep until its result is there.
    #[must_use]
    pub fn drive_as_caller(&self, is_done: impl Fn() -> bool, deadline: Option<Instant>) -> bool {
        if self.is_caller_driving.compare_exchange(false, true, AcqRel, Acquire).is_err() {
            return false;
        }
        let mut guard = self.engine.lock();
        if let Some(engine) = guard.as_deref_mut() {
            let is_over = || is_done() || deadline.is_some_and(|end| Instant::now() >= end);
            engine.begin(Role::Caller);
            let driven = drive_until(engine, is_over, deadline).and_then(|()| hand_over(engine));
            engine.end();
            if driven.is_err() {
                // The background thread must wake up in order to exit.
                engine.wake();
                *guard = None;
            }
        }
        // This comes before the lock is released. If the background thread is next, it must not
        // mistake this caller, which has left, for one that is about to take over.
        self.is_caller_driving.store(false, Release);
        true
    }

    /// Drives the engine until it may sleep, or until a caller wants to take over. Returns the time
    /// until the next tick, or `None` if a caller is driving.
    ///
    /// `has_news` is false if the background thread has woken only for a tick. It then does not wait
    /// for the lock, since a caller that holds the lock handles ticks too.
    pub fn drive_in_background(&self, has_news: bool) -> Result<Option<Duration>, Ended> {
        let guard = if has_news { Some(self.engine.lock()) } else { self.engine.try_lock() };
        let Some(mut guard) = guard else { return Ok(None) };
        let engine = guard.as_deref_mut().ok_or(Ended)?;
        let driven = self.drive_while_needed(engine).map(|()| Some(engine.until_tick()));
        driven.inspect_err(|Ended| *guard = None)
    }

    fn drive_while_needed(&self, engine: &mut T) -> Result<(), Ended> {
        engine.sleep_flag().clear();
        engine.begin(Role::Background);
        while !self.is_caller_driving.load(Acquire) {
            if !engine.progress()?
                && (engine.sleep_state() == SleepState::Idle || !engine.back_off(Role::Background))
            {
                if may_sleep(engine, engine.sleep_state())? {
                    break;
                }
                engine.sleep_flag().clear();
            }
        }
        Ok(())
    }
}

/// A caller's loop. It makes progress once even if `is_over` from the start. Otherwise a caller that
/// polls with a timeout of zero would do no work, and only keep the background thread from the lock.
fn drive_until(
    engine: &mut impl Driven,
    is_over: impl Fn() -> bool,
    deadline: Option<Instant>,
) -> Result<(), Ended> {
    if engine.sleep_flag().is(SleepState::Waiting) {
        engine.sleep_flag().clear();
    }
    loop {
        let moved = engine.progress()?;
        if is_over() {
            return Ok(());
        } else if !moved && !engine.back_off(Role::Caller) {
            if may_sleep(engine, SleepState::Waiting)? {
                engine.sleep(deadline);
            }
            engine.sleep_flag().clear();
        }
    }
}

/// Sets the sleep flag and looks for work once more.
///
/// That look may consume a wake-up whose news is of no use yet. The sender of the wake-up has cleared
/// the flag, and nobody would send another. So the flag must still be set after the look.
fn may_sleep(engine: &mut impl Driven, state: SleepState) -> Result<bool, Ended> {
    engine.sleep_flag().set(state);
    Ok(!engine.progress()? && engine.sleep_flag().is(state))
}

/// Leaves the engine asleep with its flag set, or else wakes the background thread to carry on.
fn hand_over(engine: &mut impl Driven) -> Result<(), Ended> {
    // This is the usual end of a short blocking call. The flag has stayed set throughout, so no urgent
    // news has come, and no other news matters to an idle engine.
    if engine.sleep_state() == SleepState::Idle && engine.sleep_flag().is(SleepState::Idle) {
        return Ok(());
    }
    // A look often finds no more than a peer's next request, which is not worth a wake-up.
    for _ in 0..3 {
        if engine.is_moving_data() {
            break;
        }
        if may_sleep(engine, engine.sleep_state())? {
            return Ok(());
        }
    }
    engine.sleep_flag().clear();
    engine.wake();
    Ok(())
}
