//! Start-up through MPI, which tells each process its rank and carries the address and the secret
//! of the meeting. So a job on many hosts needs no settings.
//!
//! If the program has initialised MPI, that MPI is used, on the calling thread, and never
//! finalised. Otherwise one thread of ours initialises it, arranges the meetings, and finalises
//! it when the process exits. MPI cannot be initialised twice, hence the one global of this library.

use std::ffi::{c_int, c_void};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::os::unix::net::UnixListener;
use std::thread::JoinHandle;

use crossbeam::channel::{Sender, bounded, unbounded};
use mpi::collective::SystemOperation;
use mpi::environment::{self, Threading};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Root};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::launcher::{Launcher, Placement};
use super::{Company, Meeting, Venue, check_rank, network};
use crate::config::Settings;
use crate::error::{Result, error};
use crate::linux::{self, unix};
use crate::transport::MpiWorld;

static OWNED: Mutex<Option<OwnedMpi>> = Mutex::new(None);

struct OwnedMpi {
    /// Dropping it makes the thread finalise MPI.
    calls: Sender<Box<dyn FnOnce() + Send>>,
    thread: JoinHandle<()>,
    hooks: Vec<Box<dyn FnOnce() -> bool + Send>>,
    pid: u32,
}

/// Has `hook` run at exit if MPI is ours. MPI is finalised only if all hooks return true.
pub(crate) fn before_finalize(hook: impl FnOnce() -> bool + Send + 'static) {
    if let Some(owned) = &mut *OWNED.lock() {
        owned.hooks.push(Box::new(hook));
    }
}

/// The MPI that this was built for.
pub(super) fn library() -> String {
    let version = environment::library_version().unwrap_or_default();
    let name = version.lines().next().unwrap_or_default().split(',').next().unwrap_or_default();
    name.split_whitespace().collect::<Vec<_>>().join(" ")
}

/// The inner error says why MPI is of no use to this process.
pub(super) fn meet(
    placement: Option<&Placement>,
    settings: &Settings,
) -> Result<Result<Meeting, String>> {
    let Some(placement) = placement.filter(|placement| {
        matches!(
            placement.launcher,
            Launcher::OpenMpi | Launcher::Hydra | Launcher::Slurm { pmi: true } | Launcher::Pmi
        )
    }) else {
        return Ok(Err("its launcher offers no MPI".to_owned()));
    };
    if settings.coordinator.is_some() && placement.size.is_some() {
        return Ok(Err("RINGFUSE_COORDINATOR is set".to_owned()));
    }
    // Under the launcher of another MPI, every process would quietly be rank 0 of 1.
    let library = library();
    let wrong_launcher =
        if library.contains("Open MPI") { Launcher::Hydra } else { Launcher::OpenMpi };
    if placement.launcher == wrong_launcher {
        return Ok(Err(format!("this program was built for another MPI ({library})")));
    }
    if environment::is_finalized() {
        return Ok(Err("the program has already finalised MPI".to_owned()));
    }

    let (expected, interface) = ((placement.rank, placement.size), settings.interface.clone());
    let arrange = move || arrange(expected, interface.as_deref(), &library);
    let mut owned = OWNED.lock();
    if owned.is_none() && environment::is_initialized() {
        return arrange().map(Ok);
    }
    let owned = match &mut *owned {
        Some(owned) => owned,
        none => none.insert(initialise()?),
    };
    let (reply, answer) = bounded(1);
    let _ = owned.calls.send(Box::new(move || drop(reply.send(arrange()))));
    let meeting =
        answer.recv().unwrap_or_else(|_| Err(error!(Startup, "MPI could not be initialised")));
    if meeting.is_err() {
        owned.hooks.push(Box::new(|| false));
    }
    meeting.map(Ok)
}

fn initialise() -> Result<OwnedMpi> {
    let (calls, inbox) = unbounded::<Box<dyn FnOnce() + Send>>();
    let serve = move || {
        // Multiple, so that the program and each job's courier may use MPI too.
        // `Universe` finalises when it is dropped, which a panic must not cause: it would hang.
        let universe = std::mem::ManuallyDrop::new(environment::initialize_with_threading(
            Threading::Multiple,
        ));
        inbox.into_iter().for_each(|call| call());
        drop(std::mem::ManuallyDrop::into_inner(universe));
    };
    let thread = std::thread::Builder::new()
        .name("ringfuse-mpi".to_owned())
        .stack_size(8 << 20)
        .spawn(serve);
    let thread = thread.map_err(|why| error!(System, "cannot start a thread for MPI: {why}"))?;
    // Exit handlers run in reverse order, and ours must run before any that MPI registers.
    let _ = calls.send(Box::new(register_exit_handler));
    Ok(OwnedMpi { calls, thread, hooks: Vec::new(), pid: std::process::id() })
}

#[allow(unsafe_code)]
fn register_exit_handler() {
    unsafe extern "C" {
        /// Like `atexit`, but the handler is told the exit status.
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    // SAFETY: the handler has the declared type and ignores its argument.
    unsafe { on_exit(finalise, std::ptr::null_mut()) };
}

/// Finalising waits for all ranks. A rank that has failed skips it, and mpirun then ends the job.
extern "C" fn finalise(status: c_int, _: *mut c_void) {
    let Some(OwnedMpi { calls, thread, hooks, pid }) =
        OWNED.try_lock().and_then(|mut owned| owned.take())
    else {
        return;
    };
    let healthy = status == 0
        && pid == std::process::id()
        && !environment::is_finalized()
        && hooks.into_iter().all(|hook| hook());
    if healthy {
        drop(calls);
        let _ = thread.join();
    } else {
        std::mem::forget((calls, thread));
    }
}

/// A collective call. `expected` is the rank and size that the launcher's variables give.
fn arrange(
    expected: (usize, Option<usize>),
    interface: Option<&str>,
    library: &str,
) -> Result<Meeting> {
    let world = SimpleCommunicator::world().duplicate();
    let (rank, size) = (world.rank() as usize, world.size() as usize);
    if rank != expected.0 || expected.1.is_some_and(|expected| expected != size) {
        return Err(error!(
            Startup,
            "MPI says that this process is rank {rank} of {size}, and its launcher says otherwise. \
             Start it with the launcher of the MPI that it was built for ({library})"
        ));
    }
    check_rank(rank, size)?;

    let mut beacon = None;
    let (job, secret) = share(&world, || {
        let (job, secret) =
            (format!("mpi {:x}", u128::from_le_bytes(linux::random()?)), linux::random::<32>()?);
        beacon = Some(UnixListener::bind_addr(&unix::address(&format!("beacon of {job}")))?);
        Ok((job, secret))
    })?;
    let is_near = u8::from(unix::connect(&unix::address(&format!("beacon of {job}"))).is_ok());
    let mut all_are_near = 0_u8;
    world.all_reduce_into(&is_near, &mut all_are_near, SystemOperation::min());
    drop(beacon);

    let venue = if all_are_near == 1 {
        Venue::Host { job }
    } else {
        let mut listener = None;
        let addresses = share(&world, || {
            let bound = TcpListener::bind(
                &[SocketAddr::from((Ipv6Addr::UNSPECIFIED, 0)), (Ipv4Addr::UNSPECIFIED, 0).into()]
                    [..],
            )?;
            let port = bound.local_addr()?.port();
            listener = Some(bound.into());
            Ok(network::addresses(interface)?
                .into_iter()
                .map(|ip| SocketAddr::new(ip, port).to_string())
                .collect())
        })?;
        Venue::Network { addresses, listener, secret: secret.into() }
    };
    Ok(Meeting {
        rank,
        size,
        venue,
        run: None,
        mpi: MpiWorld::new(world),
        may_be_pinned: true,
        company: Company::Processes,
    })
}

/// What `make` gives on rank 0, on all ranks, be it a value or an error.
fn share<T: Serialize + DeserializeOwned>(
    world: &SimpleCommunicator,
    make: impl FnOnce() -> Result<T, Box<dyn std::error::Error>>,
) -> Result<T> {
    let mut bytes = Vec::new();
    if world.rank() == 0 {
        bytes = postcard::to_stdvec(&make().map_err(|why| why.to_string()))
            .expect("a Vec takes any message");
    }
    let mut length = bytes.len() as u64;
    world.process_at_rank(0).broadcast_into(&mut length);
    bytes.resize(length as usize, 0);
    world.process_at_rank(0).broadcast_into(&mut bytes[..]);
    let shared = postcard::from_bytes::<Result<T, String>>(&bytes)
        .unwrap_or_else(|why| Err(why.to_string()));
    shared.map_err(|why| error!(Startup, "rank 0 cannot arrange the job's meeting: {why}"))
}
