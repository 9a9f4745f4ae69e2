//! A [`Bootstrap`] over an MPI library that the program itself has initialised, as mpi4py does.
//! That library holds the connection to the launcher's store, and may speak another version of its
//! protocol. ringfuse is not linked to the library, and finds it at run time.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_void};
use std::mem::ManuallyDrop;
use std::time::Duration;

use libloading::os::unix::{Library, RTLD_LAZY};
use proto::Rank;

use super::failure::Failure;
use super::libraries;
use crate::bootstrap::find_rank_0::Bootstrap;
use crate::bootstrap::wait::Deadline;

/// The value of `MPI_THREAD_SERIALIZED` in both families of libraries.
const THREAD_SERIALIZED: c_int = 2;
/// MPICH's `MPI_MAX_LIBRARY_VERSION_STRING`, which is the larger one.
const VERSION_BYTES: usize = 8192;

/// An initialised MPI library whose `MPI_COMM_WORLD` has the same ranks as the launcher's job.
pub(super) struct ProgramMpi {
    library: Library,
    handles: Handles,
    rank: Rank,
    size: usize,
    deadline: Deadline,
}

/// `MPI_COMM_WORLD` and `MPI_BYTE`. Their types differ between the two families of libraries.
#[derive(Clone, Copy)]
enum Handles {
    OpenMpi([*mut c_void; 2]),
    Mpich([c_int; 2]),
}

/// Returns `None` if the program has not initialised an MPI library of this launcher's job. An error
/// says why the library that it has initialised cannot be used.
pub(super) fn find(
    rank: Rank,
    size: usize,
    deadline: Deadline,
) -> Result<Option<ProgramMpi>, String> {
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
    let is_this_job = place == Some([rank, size]);
    Ok(is_this_job.then_some(ProgramMpi { library, handles, rank, size, deadline }))
}

impl Bootstrap for ProgramMpi {
    type Error = Failure;

    fn rank(&self) -> Rank {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn gather(&mut self, own: &[u8]) -> Result<Vec<u8>, Failure> {
        match self.handles {
            Handles::OpenMpi(handles) => self.gather_with(handles, own),
            Handles::Mpich(handles) => self.gather_with(handles, own),
        }
    }

    fn broadcast(&mut self, own: &[u8]) -> Result<Vec<u8>, Failure> {
        match self.handles {
            Handles::OpenMpi(handles) => self.broadcast_with(handles, own),
            Handles::Mpich(handles) => self.broadcast_with(handles, own),
        }
    }
}

/// In these methods, `H` is the type of this library's handles. After a failure MPI may still use
/// the buffers, so they are freed only after a success.
impl ProgramMpi {
    fn gather_with<H: Copy>(&self, [world, byte]: [H; 2], own: &[u8]) -> Result<Vec<u8>, Failure> {
        type Igather<H> =
            unsafe extern "C" fn(*const u8, c_int, H, *mut u8, c_int, H, c_int, H, *mut H) -> c_int;
        let count = own.len() as c_int;
        let gathered_bytes = if self.rank == 0 { own.len() * self.size } else { 0 };
        let own = ManuallyDrop::new(own.to_vec());
        let mut all = ManuallyDrop::new(vec![0; gathered_bytes]);
        let mut request = world;
        // SAFETY: the function has this type, this thread may use MPI, and on the root `all` has
        // room for `count` bytes of each rank.
        let status = unsafe {
            let start = self.library.get::<Igather<H>>("MPI_Igather").map_err(|_| failed())?;
            start(own.as_ptr(), count, byte, all.as_mut_ptr(), count, byte, 0, world, &mut request)
        };
        self.wait(status, request)?;
        drop(ManuallyDrop::into_inner(own));
        Ok(ManuallyDrop::into_inner(all))
    }

    fn broadcast_with<H: Copy>(
        &self,
        [world, byte]: [H; 2],
        own: &[u8],
    ) -> Result<Vec<u8>, Failure> {
        type Ibcast<H> = unsafe extern "C" fn(*mut u8, c_int, H, c_int, H, *mut H) -> c_int;
        let mut buffer = ManuallyDrop::new(own.to_vec());
        let mut request = world;
        // SAFETY: the function has this type, this thread may use MPI, and `buffer` has that length.
        let status = unsafe {
            let start = self.library.get::<Ibcast<H>>("MPI_Ibcast").map_err(|_| failed())?;
            start(buffer.as_mut_ptr(), own.len() as c_int, byte, 0, world, &mut request)
        };
        self.wait(status, request)?;
        Ok(ManuallyDrop::into_inner(buffer))
    }

    /// Waits for `request`. `status` is the result of the call that has made the request.
    fn wait<H: Copy>(&self, mut status: c_int, mut request: H) -> Result<(), Failure> {
        type Test<H> = unsafe extern "C" fn(*mut H, *mut c_int, *mut [u64; 8]) -> c_int;
        // SAFETY: the function has this type.
        let test = unsafe { self.library.get::<Test<H>>("MPI_Test") }.map_err(|_| failed())?;
        let mut is_done = 0;
        while status == 0 && is_done == 0 {
            if self.deadline.has_passed() {
                return Err(Failure::TimedOut);
            }
            std::thread::sleep(Duration::from_micros(200));
            // SAFETY: this thread may use MPI, and an `MPI_Status` is smaller than 64 bytes.
            status = unsafe { test(&mut request, &mut is_done, &mut [0; 8]) };
        }
        if status == 0 { Ok(()) } else { Err(failed()) }
    }
}

fn failed() -> Failure {
    Failure::Unusable("a call of the program's MPI has failed".to_owned())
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
    let mut version = vec![0_u8; VERSION_BYTES];
    let mut length = 0;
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
