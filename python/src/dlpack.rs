//! Handing memory to Python without a copy, as a one-dimensional DLPack tensor of bytes.

use std::ffi::{CStr, c_void};

use pyo3::ffi;
use pyo3::prelude::*;

/// A consumer renames the capsule when it takes the tensor over.
const UNUSED: &CStr = c"dltensor";
const CPU: i32 = 1;
const CUDA: i32 = 2;
const UNSIGNED: u8 = 1;

pub struct Bytes {
    pub address: *mut c_void,
    pub len: usize,
    pub device: Option<usize>,
    pub _owner: Box<dyn Send>,
}

/// DLPack's `DLManagedTensor` with its members written out, and then what it points to.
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
    len: i64,
    bytes: Bytes,
}

impl<'py> IntoPyObject<'py> for Bytes {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        let managed = Box::into_raw(Box::new(Managed {
            data: self.address,
            device: self.device.map_or([CPU, 0], |device| [CUDA, device as i32]),
            dimensions: 1,
            code_and_bits: [UNSIGNED, 8],
            lanes: 1,
            shape: std::ptr::null_mut(),
            strides: std::ptr::null_mut(),
            byte_offset: 0,
            context: std::ptr::null_mut(),
            deleter: delete,
            len: self.len as i64,
            bytes: self,
        }));
        // SAFETY: the box stays where it is until the capsule or its consumer deletes it.
        unsafe {
            (*managed).shape = &raw mut (*managed).len;
            let capsule =
                ffi::PyCapsule_New(managed.cast(), UNUSED.as_ptr(), Some(delete_if_unused));
            Bound::from_owned_ptr_or_err(py, capsule)
        }
    }
}

unsafe extern "C" fn delete(managed: *mut Managed) {
    // SAFETY: it came from a box, and DLPack has its owner call this once.
    drop(unsafe { Box::from_raw(managed) });
}

unsafe extern "C" fn delete_if_unused(capsule: *mut ffi::PyObject) {
    // SAFETY: Python passes the capsule that it is destroying. Under this name it owns the tensor.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, UNUSED.as_ptr()) == 1 {
            delete(ffi::PyCapsule_GetPointer(capsule, UNUSED.as_ptr()).cast());
        }
    }
}
