//! A client of PMIx, which Open MPI's mpirun and `srun --mpi=pmix` offer. The library is loaded at
//! run time. The few types that are declared here have had the same layout since PMIx 3.
//!
//! The library counts calls of `PMIx_Init` and `PMIx_Finalize`. This module finalises only at exit,
//! so an MPI library that the program starts meanwhile shares the connection.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use libloading::Library;
use proto::Rank;

use super::failure::Failure;
use super::libraries;
use super::round::{Round, key};
use crate::bootstrap::wait::Deadline;
use crate::sys::fork::ForkGuard;

const SUCCESS: c_int = 0;
const RANK_WILDCARD: u32 = u32::MAX - 1;
const SCOPE_GLOBAL: u8 = 3;
const TYPE_BOOL: u16 = 1;
const TYPE_STRING: u16 = 3;
const TYPE_UINT32: u16 = 14;

/// This is a static because the connection belongs to the process, however many jobs it runs.
static CLIENT: OnceLock<Result<Client, String>> = OnceLock::new();

/// `pmix_proc_t`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Proc {
    namespace: [u8; 256],
    rank: u32,
}

/// `pmix_value_t`.
#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
union Data {
    flag: bool,
    number: u32,
    text: *mut c_char,
    /// As large as the largest member, `pmix_envar_t`.
    whole: [usize; 3],
}

/// `pmix_info_t`.
#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

struct Client {
    me: Proc,
    put: unsafe extern "C" fn(u8, *const c_char, *mut Value) -> c_int,
    commit: unsafe extern "C" fn() -> c_int,
    fence: unsafe extern "C" fn(*const Proc, usize, *const Info, usize) -> c_int,
    get: unsafe extern "C" fn(
        *const Proc,
        *const c_char,
        *const Info,
        usize,
        *mut *mut Value,
    ) -> c_int,
    finalize: unsafe extern "C" fn(*const Info, usize) -> c_int,
    rounds: AtomicUsize,
    /// Whether a thread is in a round. After a timeout it stays there.
    is_busy: AtomicBool,
    fork_guard: ForkGuard,
}

pub(super) fn job_size() -> Result<usize, String> {
    let value = client()?.get(RANK_WILDCARD, c"pmix.job.size", TYPE_UINT32)?;
    // SAFETY: `get` has checked the type.
    Ok(unsafe { value.number } as usize)
}

/// Returns the values of the round's sources.
pub(super) fn run(round: Round, deadline: Deadline) -> Result<Vec<String>, Failure> {
    let unusable = |why: &str| Failure::Unusable(why.to_owned());
    let client = client().map_err(Failure::Unusable)?;
    if client.me.rank as usize != round.rank {
        return Err(unusable("PMIx gives this process another rank than the launcher does"));
    } else if client.is_busy.swap(true, Relaxed) {
        return Err(unusable("an earlier use of PMIx has not ended"));
    }
    // Not every launcher supports a timeout for a fence, so another thread waits in it.
    let (sender, receiver) = crossbeam::channel::bounded(1);
    let body = move || {
        let values = client.run(round);
        client.is_busy.store(false, Relaxed);
        drop(sender.send(values));
    };
    let thread = std::thread::Builder::new().name("ringfuse-pmix".to_owned()).spawn(body);
    thread.map_err(|why| unusable(&format!("no thread for PMIx can be started: {why}")))?;
    let values = receiver.recv_timeout(deadline.remaining()).map_err(|_| Failure::TimedOut)?;
    values.map_err(Failure::Unusable)
}

fn client() -> Result<&'static Client, String> {
    match CLIENT.get_or_init(Client::connect) {
        Ok(client) if client.fork_guard.is_in_child() => {
            Err("its PMIx connection is that of a parent process".to_owned())
        }
        Ok(client) => Ok(client),
        Err(why) => Err(why.clone()),
    }
}

/// Many installations of Open MPI keep the library in a folder of their own. So this prefers the
/// copy that this process has loaded, and then the copy of the launcher, to that of the system.
fn load() -> Result<Library, libloading::Error> {
    let processes = std::iter::once("self".to_owned()).chain(libraries::ancestors());
    let mut copies = processes.flat_map(|pid| libraries::loaded(&pid, "libpmix.so"));
    // SAFETY: loading the library runs no code that needs anything of this process.
    let open = |path: &std::path::Path| unsafe { Library::new(path) };
    match copies.find_map(|path| open(&path).ok()) {
        Some(library) => Ok(library),
        None => open("libpmix.so.2".as_ref()),
    }
}

impl Client {
    fn connect() -> Result<Self, String> {
        let missing = |why: libloading::Error| {
            let why = std::error::Error::source(&why).unwrap_or(&why);
            format!("PMIx's library, which is in the package libpmix2 or pmix, is missing ({why})")
        };
        // The library starts a thread, so it is never unloaded.
        let library = Box::leak(Box::new(load().map_err(missing)?));
        // SAFETY: the types are those in `pmix.h`, and `PMIx_Init` writes one `Proc`.
        unsafe {
            let init: unsafe extern "C" fn(*mut Proc, *mut Info, usize) -> c_int =
                *library.get("PMIx_Init").map_err(missing)?;
            let mut client = Self {
                me: Proc { namespace: [0; _], rank: 0 },
                put: *library.get("PMIx_Put").map_err(missing)?,
                commit: *library.get("PMIx_Commit").map_err(missing)?,
                fence: *library.get("PMIx_Fence").map_err(missing)?,
                get: *library.get("PMIx_Get").map_err(missing)?,
                finalize: *library.get("PMIx_Finalize").map_err(missing)?,
                rounds: AtomicUsize::new(0),
                is_busy: AtomicBool::new(false),
                fork_guard: ForkGuard::here(),
            };
            check("PMIx_Init", init(&mut client.me, null_mut(), 0))?;
            crate::sys::at_exit(finalize);
            Ok(client)
        }
    }

    fn run(&self, round: Round) -> Result<Vec<String>, String> {
        let c_string = |text| CString::new(text).expect("the text has no zero byte");
        let count = self.rounds.fetch_add(1, Relaxed);
        let own_key = c_string(key(count, round.rank));
        let mut collect = Info { key: [0; _], flags: 0, value: Value::empty(TYPE_BOOL) };
        collect.key[..12].copy_from_slice(b"pmix.collect");
        collect.value.data.flag = true;
        let everyone = Proc { rank: RANK_WILDCARD, ..self.me };
        // SAFETY: the library copies what the pointers lead to, and changes none of it.
        unsafe {
            if let Some(text) = round.value.map(c_string) {
                let mut value = Value::empty(TYPE_STRING);
                value.data.text = text.as_ptr().cast_mut();
                check("PMIx_Put", (self.put)(SCOPE_GLOBAL, own_key.as_ptr(), &mut value))?;
            }
            check("PMIx_Commit", (self.commit)())?;
            check("PMIx_Fence", (self.fence)(&everyone, 1, &collect, 1))?;
        }
        round.sources.map(|rank| self.get_text(rank, &c_string(key(count, rank)))).collect()
    }

    fn get_text(&self, rank: Rank, key: &CStr) -> Result<String, String> {
        let value = self.get(rank as u32, key, TYPE_STRING)?;
        // SAFETY: `get` has checked the type. The text ends in a zero byte, and is ours to free.
        unsafe {
            if value.text.is_null() {
                return Err(format!("PMIx has lost a value of rank {rank}"));
            }
            let text = CStr::from_ptr(value.text).to_string_lossy().into_owned();
            libc::free(value.text.cast());
            Ok(text)
        }
    }

    /// Returns the value that `rank` has stored for `key`, which must be of the type `kind`.
    fn get(&self, rank: u32, key: &CStr, kind: u16) -> Result<Data, String> {
        let owner = Proc { rank, ..self.me };
        let mut found = null_mut();
        // SAFETY: on success, the library gives the caller a value that it has made with `malloc`.
        unsafe {
            check("PMIx_Get", (self.get)(&owner, key.as_ptr(), null(), 0, &mut found))?;
            let value = (!found.is_null()).then(|| found.read());
            libc::free(found.cast());
            let value = value.filter(|value| value.kind == kind);
            value.map(|value| value.data).ok_or_else(|| format!("PMIx has a bad value for {key:?}"))
        }
    }
}

impl Value {
    fn empty(kind: u16) -> Self {
        Self { kind, data: Data { whole: [0; 3] } }
    }
}

fn check(function: &str, status: c_int) -> Result<(), String> {
    if status == SUCCESS { Ok(()) } else { Err(format!("{function} has failed with {status}")) }
}

/// mpirun fails the job if a process exits without this. It does not wait for the other ranks.
extern "C" fn finalize() {
    if let Some(Ok(client)) = CLIENT.get()
        && !client.fork_guard.is_in_child()
        && !client.is_busy.swap(true, Relaxed)
    {
        // SAFETY: this matches the one `PMIx_Init`, and `is_busy` keeps any later round out.
        unsafe { (client.finalize)(null(), 0) };
    }
}
