//! Sends rank 0's message through an MPI library that the program itself has initialised, as
//! mpi4py does. That library holds the connection to the launcher's store, and may speak another
//! version of its protocol. ringfuse is not linked to the library, and finds it at run time.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_void};
use std::time::Duration;

use libloading::os::unix::{Library, RTLD_LAZY};
use proto::Rank;

use super::libraries;
use super::message::{Failure, MESSAGE_BYTES, Message};
use crate::bootstrap::wait::Deadline;

/// The value of `MPI_THREAD_SERIALIZED` in both families of libraries.
const THREAD_SERIALIZED: c_int = 2;
/// MPICH's `MPI_MAX_LIBRARY_VERSION_STRING`, which is the larger one.
const VERSION_BYTES: usize = 8192;

/// An initialised MPI library whose `MPI_COMM_WORLD` has the same ranks as the launcher's job.
pub(super) struct ProgramMpi {
    library: Library,
    handles: Handles,
}

/// `MPI_COMM_WORLD` and `MPI_BYTE`. Their types differ between the two families of libraries.
#[derive(Clone, Copy)]
enum Handles {
    OpenMpi([*mut c_void; 2]),
    Mpich([c_int; 2]),
}

/// Returns `None` if the program has not initialised an MPI library of this launcher's job. An error
/// says why the library that it has initialised cannot be used.
pub(super) fn find(rank: Rank, size: usize) -> Result<Option<ProgramMpi>, String> {
    let initialised = libraries::loaded("self", "libmpi").into_iter().find_map(|path| {
        // SAFETY: `RTLD_NOLOAD` only finds a library that is loaded, so no code of it runs.
        let library = unsafe { Library::open(Some(&path), RTLD_LAZY | libc::RTLD_NOLOAD) }.ok()?;
        (ask(&library, "MPI_Initialized")? != 0).then_some((path, library))
    });
    let Some((path, library)) = initialised else { return Ok(None) };
    if ask(&library, "MPI_Finalized") != Some(0) {
        return Err("the program has already finalised MPI".to_owned());
    } else if ask(&library, "MPI_Query_thread") < Some(THREAD_SERIALIZED)
        && ask(&library, "MPI_Is_thread_main") != Some(1)
    {
        return Err("the program has initialised MPI below MPI_THREAD_SERIALIZED".to_owned());
    }
    // `libmpi_abi` has the ABI of the MPI 5 standard, whose handles are of a third kind.
    let has_standard_abi = path.file_name().is_some_and(|it| it.to_string_lossy().contains("_abi"));
    let handles = handles(&library).filter(|_| !has_standard_abi);
    let handles = handles.ok_or("the program has initialised an unknown kind of MPI")?;
    let place = match handles {
        Handles::OpenMpi([world, _]) => place(&library, world),
        Handles::Mpich([world, _]) => place(&library, world),
    };
    // Under the launcher of another MPI, the library makes each process a job of its own.
    Ok((place == Some([rank, size])).then_some(ProgramMpi { library, handles }))
}

impl ProgramMpi {
    /// Returns rank 0's `message` on all ranks.
    pub fn broadcast(&self, message: Message, deadline: Deadline) -> Result<Message, Failure> {
        match self.handles {
            Handles::OpenMpi(handles) => broadcast(&self.library, handles, message, deadline),
            Handles::Mpich(handles) => broadcast(&self.library, handles, message, deadline),
        }
    }
}

/// Calls one of MPI's functions whose only argument receives an `int`.
fn ask(library: &Library, function: &str) -> Option<c_int> {
    let mut answer = 0;
    // SAFETY: all callers name functions of this type, which any thread may call.
    let status = unsafe {
        library.get::<unsafe extern "C" fn(*mut c_int) -> c_int>(function).ok()?(&mut answer)
    };
    (status == 0).then_some(answer)
}

/// Returns `None` for a library of neither family.
fn handles(library: &Library) -> Option<Handles> {
    // A program that is linked to Open MPI may hold its own copies of these two variables, and the
    // library then uses those copies. So the program's symbols come first.
    let address = |name| {
        // SAFETY: only the variable's address is taken.
        let find = |library: &Library| unsafe { library.get::<*mut c_void>(name) }.ok();
        find(&Library::this()).or_else(|| find(library)).map(|symbol| symbol.into_raw())
    };
    let (mut version, mut length) = (vec![0_u8; VERSION_BYTES], 0);
    // SAFETY: the function has this type, and writes at most `VERSION_BYTES`.
    unsafe {
        type GetVersion = unsafe extern "C" fn(*mut c_char, *mut c_int) -> c_int;
        let get_version = library.get::<GetVersion>("MPI_Get_library_version").ok()?;
        get_version(version.as_mut_ptr().cast(), &mut length);
    }
    let version = String::from_utf8_lossy(&version);
    if ["MPICH", "Intel(R) MPI", "MVAPICH"].iter().any(|name| version.contains(name)) {
        Some(Handles::Mpich([0x4400_0000, 0x4c00_010d]))
    } else {
        Some(Handles::OpenMpi([address("ompi_mpi_comm_world")?, address("ompi_mpi_byte")?]))
    }
}

fn place<H: Copy>(library: &Library, world: H) -> Option<[usize; 2]> {
    let call = |function| {
        let mut answer = 0;
        // SAFETY: `H` is the type of this library's handles, and this thread may use MPI.
        let status = unsafe {
            let function = library.get::<unsafe extern "C" fn(H, *mut c_int) -> c_int>(function);
            function.ok()?(world, &mut answer)
        };
        (status == 0).then_some(answer as usize)
    };
    Some([call("MPI_Comm_rank")?, call("MPI_Comm_size")?])
}

fn broadcast<H: Copy>(
    library: &Library,
    [world, byte]: [H; 2],
    message: Message,
    deadline: Deadline,
) -> Result<Message, Failure> {
    type Ibcast<H> = unsafe extern "C" fn(*mut Message, c_int, H, c_int, H, *mut H) -> c_int;
    type Test<H> = unsafe extern "C" fn(*mut H, *mut c_int, *mut [u64; 8]) -> c_int;
    let failed = || Failure::Unusable("a broadcast through the program's MPI has failed".into());
    // SAFETY: `H` is the type of this library's handles, and this thread may use MPI. A status is
    // smaller than 64 bytes. The buffer is freed only after MPI has finished with it.
    unsafe {
        let start = library.get::<Ibcast<H>>("MPI_Ibcast").map_err(|_| failed())?;
        let test = library.get::<Test<H>>("MPI_Test").map_err(|_| failed())?;
        let (buffer, mut request, mut is_done) = (Box::into_raw(Box::new(message)), world, 0);
        let mut status = start(buffer, MESSAGE_BYTES as c_int, byte, 0, world, &mut request);
        while status == 0 && is_done == 0 {
            if deadline.has_passed() {
                return Err(Failure::TimedOut);
            }
            std::thread::sleep(Duration::from_micros(200));
            status = test(&mut request, &mut is_done, &mut [0; 8]);
        }
        if status == 0 { Ok(*Box::from_raw(buffer)) } else { Err(failed()) }
    }
}
