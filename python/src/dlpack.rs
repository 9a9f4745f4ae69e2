//! Hands a result in host memory, or a shared buffer, to Python without a copy.
//!
//! DLPack is the format in which array libraries exchange memory. A result goes out as a DLPack tensor
//! of bytes with one dimension, and Python gives it its type and shape.

use std::ffi::{CStr, c_void};

use pyo3::ffi;
use pyo3::prelude::*;
use ringfuse::erased::Storage;

/// The name of the capsule until a consumer takes the tensor over and renames it.
const UNUSED: &CStr = c"dltensor";
const CPU: i32 = 1;
const UNSIGNED: u8 = 1;

/// Memory, and what keeps it alive.
pub struct Bytes {
    address: *mut c_void,
    len: i64,
    _owner: Box<dyn Send>,
}

impl Bytes {
    pub fn new(mut storage: Storage) -> Self {
        let bytes = storage.bytes_mut();
        let (start, len) = (bytes.as_mut_ptr(), bytes.len());
        Self::owned_by(storage, start, len)
    }

    pub fn owned_by(owner: impl Send + 'static, start: *mut u8, len: usize) -> Self {
        Self { address: start.cast(), len: len as i64, _owner: Box::new(owner) }
    }
}

/// DLPack's `DLManagedTensor` with its nested structs written out, followed by the memory's owner.
#[repr(C)]
struct Managed {
    data: *mut c_void,
    device: [i32; 2],
    dimensions: i32,
    code_and_bits: [u8; 2],
    lanes: u16,
    shape: *mut i64,
    strides: *mut i64,
    byte_offset: u64,
    context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut Managed),
    bytes: Bytes,
}

impl<'py> IntoPyObject<'py> for Bytes {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        let managed = Box::into_raw(Box::new(Managed {
            data: self.address,
            device: [CPU, 0],
            dimensions: 1,
            code_and_bits: [UNSIGNED, 8],
            lanes: 1,
            shape: std::ptr::null_mut(),
            strides: std::ptr::null_mut(),
            byte_offset: 0,
            context: std::ptr::null_mut(),
            deleter: delete,
            bytes: self,
        }));
        // SAFETY: the box stays where it is until the capsule or its consumer deletes it.
        unsafe {
            (*managed).shape = &raw mut (*managed).bytes.len;
            let capsule =
                ffi::PyCapsule_New(managed.cast(), UNUSED.as_ptr(), Some(delete_if_unused));
            Bound::from_owned_ptr_or_err(py, capsule)
        }
    }
}

unsafe extern "C" fn delete(managed: *mut Managed) {
    // SAFETY: the pointer came from a box, and DLPack has the tensor's owner call this once.
    drop(unsafe { Box::from_raw(managed) });
}

unsafe extern "C" fn delete_if_unused(capsule: *mut ffi::PyObject) {
    // SAFETY: Python passes the capsule that it is destroying. A capsule that still has this name owns
    // the tensor.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, UNUSED.as_ptr()) == 1 {
            delete(ffi::PyCapsule_GetPointer(capsule, UNUSED.as_ptr()).cast());
        }
    }
}
