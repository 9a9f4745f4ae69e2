//! Builds the double, and gives access to its settings and counters. `tests/double/src/controls.rs`
//! lists them.

use std::ffi::{CString, c_char};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

/// The status with which the double ends a process that breaks a rule.
pub const VIOLATION: i32 = 86;

/// The directory in which the double is installed, under the file names of the driver and of NCCL.
pub fn directory() -> &'static Path {
    static DIRECTORY: LazyLock<PathBuf> =
        LazyLock::new(|| std::env::var_os("TEST_GPU_DOUBLE").map_or_else(build, PathBuf::from));
    &DIRECTORY
}

fn build() -> PathBuf {
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join("double");
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/double/install");
    assert!(Command::new(script).arg(&directory).status().unwrap().success());
    directory
}

fn function<F: Copy>(name: &str) -> F {
    static LIBRARY: LazyLock<libloading::Library> =
        LazyLock::new(|| unsafe { libloading::Library::new("libcuda.so.1") }.unwrap());
    *unsafe { LIBRARY.get(name) }.unwrap()
}

pub fn get(name: &str) -> u64 {
    function::<extern "C" fn(*const c_char) -> u64>("double_get")(
        CString::new(name).unwrap().as_ptr(),
    )
}

pub fn set(name: &str, value: u64) {
    function::<extern "C" fn(*const c_char, u64)>("double_set")(
        CString::new(name).unwrap().as_ptr(),
        value,
    );
}

/// Makes the double call `hook` each time it has launched an NCCL group's kernel on one device.
pub fn set_hook(hook: extern "C" fn()) {
    function::<extern "C" fn(extern "C" fn())>("double_set_hook")(hook);
}

/// Waits until the value `name` is at least `least`.
pub fn wait_until(name: &str, least: u64) {
    while get(name) < least {
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
}
