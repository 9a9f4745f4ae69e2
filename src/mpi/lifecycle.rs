//! Initialises MPI, and finalises it when the process exits.
//!
//! If the program has initialised MPI itself, ringfuse uses MPI on the calling thread and never
//! finalises it. Otherwise a thread of ringfuse initialises MPI, runs the MPI calls of each job's
//! start-up, and finalises MPI at exit. That thread is kept in a static, because a process can
//! initialise MPI only once, however many jobs it runs.

use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::sync::Once;
use std::thread::JoinHandle;

use crossbeam::channel::{Sender, bounded, unbounded};
use mpi::environment::{self, Threading};
use mpi::ffi;
use parking_lot::Mutex;

use crate::error::{Result, error};
use crate::sys::exit::at_exit;

static OWNED: Mutex<Option<OwnedMpi>> = Mutex::new(None);
/// Whether some thread has entered `MPI_Finalize`. `MPI_Finalized` may tell that only afterwards.
static IS_FINALIZING: Mutex<bool> = Mutex::new(false);

/// The thread that has initialised MPI on behalf of ringfuse.
struct OwnedMpi {
    /// Functions for the thread to run. Dropping the sender makes the thread finalise MPI.
    calls: Sender<Box<dyn FnOnce() + Send>>,
    thread: JoinHandle<()>,
    hooks: Vec<Box<dyn FnOnce() -> bool + Send>>,
    /// The process that has initialised MPI. A forked child must not finalise it.
    pid: u32,
}

/// Runs `hook` at exit, if ringfuse has initialised MPI. MPI is finalised only if all hooks return
/// true.
pub(crate) fn before_finalize(hook: impl FnOnce() -> bool + Send + 'static) {
    if let Some(owned) = &mut *OWNED.lock() {
        owned.hooks.push(Box::new(hook));
    }
}

/// Registers the exit handler a second time, so that it runs before all that have been registered
/// meanwhile. Only the first call has an effect. The handler does nothing when it runs again.
#[cfg(feature = "cuda")]
pub(crate) fn finalize_first_at_exit() {
    static REGISTERED: Once = Once::new();
    REGISTERED.call_once(|| at_exit(finalize));
}

/// Runs `call` on a thread that may use MPI, and first initialises MPI if nothing has done so yet.
/// If `call` fails, ringfuse will not finalise MPI.
pub(super) fn with_mpi<T: Send + 'static>(
    call: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let mut owned = OWNED.lock();
    let owned = match &mut *owned {
        Some(owned) => owned,
        None if environment::is_initialized() => return call(),
        none => none.insert(initialize()?),
    };
    let (reply, answer) = bounded(1);
    let _ = owned.calls.send(Box::new(move || drop(reply.send(call()))));
    let result = answer.recv().map_err(|_| error!(Startup, "MPI could not be initialised"));
    result.flatten().inspect_err(|_| owned.hooks.push(Box::new(|| false)))
}

/// Makes [`unless_finalizing`] work. MPI must run at `MPI_THREAD_MULTIPLE`.
///
/// The first thing that `MPI_Finalize` does is to delete the attributes of `MPI_COMM_SELF`.
#[allow(unsafe_code)]
pub(super) fn watch_for_finalize() {
    type Data = *mut c_void;
    unsafe extern "C" fn copy(
        _: ffi::MPI_Comm,
        _: c_int,
        _: Data,
        _: Data,
        _: Data,
        is_copied: *mut c_int,
    ) -> c_int {
        // SAFETY: MPI passes a place for the answer.
        unsafe { is_copied.write(0) };
        0
    }
    extern "C" fn delete(_: ffi::MPI_Comm, _: c_int, _: Data, _: Data) -> c_int {
        *IS_FINALIZING.lock() = true;
        0
    }
    static WATCHING: Once = Once::new();
    // SAFETY: the callbacks have the declared types, and ignore the null pointers.
    WATCHING.call_once(|| unsafe {
        let mut key = 0;
        let none = std::ptr::null_mut();
        ffi::MPI_Comm_create_keyval(Some(copy), Some(delete), &mut key, none);
        ffi::MPI_Comm_set_attr(ffi::RSMPI_COMM_SELF, key, none);
    });
}

/// Runs `call` unless MPI is being finalised, and keeps that from beginning meanwhile. This is for
/// calls that the program has not asked for, and so cannot know to wait for.
pub(super) fn unless_finalizing(call: impl FnOnce()) {
    let is_finalizing = IS_FINALIZING.lock();
    if !*is_finalizing {
        call();
    }
}

/// Starts a thread for MPI calls, with as large a stack as a main thread has.
pub(super) fn spawn(body: impl FnOnce() + Send + 'static) -> std::io::Result<JoinHandle<()>> {
    std::thread::Builder::new().name("ringfuse-mpi".to_owned()).stack_size(8 << 20).spawn(body)
}

fn initialize() -> Result<OwnedMpi> {
    let (calls, inbox) = unbounded::<Box<dyn FnOnce() + Send>>();
    let thread = spawn(move || {
        // `Multiple` lets the program and each job's transport thread use MPI too. Dropping the
        // universe finalises MPI. A panic must not do that, because it would wait for the other
        // ranks.
        let mpi = ManuallyDrop::new(environment::initialize_with_threading(Threading::Multiple));
        // Exit handlers run in reverse order of registration. Ours is registered after MPI has been
        // initialised, so that it runs before any handler of MPI's.
        at_exit(finalize);
        inbox.into_iter().for_each(|call| call());
        drop(ManuallyDrop::into_inner(mpi));
    });
    let thread = thread.map_err(|why| error!(System, "cannot start a thread for MPI: {why}"))?;
    Ok(OwnedMpi { calls, thread, hooks: Vec::new(), pid: std::process::id() })
}

/// `MPI_Finalize` waits for all ranks. So a rank that has failed skips it, and mpirun ends the job.
fn finalize(status: c_int) {
    let Some(owned) = OWNED.try_lock().and_then(|mut owned| owned.take()) else { return };
    let is_healthy = status == 0 && owned.pid == std::process::id() && !environment::is_finalized();
    if is_healthy && owned.hooks.into_iter().all(|hook| hook()) {
        drop(owned.calls);
        let _ = owned.thread.join();
    } else {
        std::mem::forget((owned.calls, owned.thread));
    }
}
