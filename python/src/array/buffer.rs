//! Python's buffer protocol, by which `bytearray`, `array`, NumPy and others lend their memory.
//!
//! The protocol joined the stable ABI only in Python 3.11, so PyO3 hides it from a build that also serves
//! 3.9. Its struct and functions are the same in both, and are declared here.

use std::ffi::{CStr, c_char, c_int, c_void};

use pyo3::exceptions::PyValueError;
use pyo3::ffi::PyObject;
use pyo3::prelude::*;

use super::element::{Class, Element};
use super::layout::Layout;

/// `PyBUF_RECORDS_RO`: give the format, the shape and the strides, whether or not the memory is writable.
const RECORDS: c_int = 0x1c;

/// `Py_buffer`.
#[repr(C)]
struct View {
    data: *mut c_void,
    exporter: *mut PyObject,
    len: isize,
    item_size: isize,
    is_read_only: c_int,
    dimensions: c_int,
    format: *const c_char,
    shape: *const isize,
    strides: *const isize,
    suboffsets: *const isize,
    internal: *mut c_void,
}

unsafe extern "C" {
    fn PyObject_CheckBuffer(object: *mut PyObject) -> c_int;
    fn PyObject_GetBuffer(object: *mut PyObject, view: *mut View, flags: c_int) -> c_int;
    fn PyBuffer_Release(view: *mut View);
}

/// While this exists, the object can neither free nor resize its memory. Drop it under the GIL.
///
/// The view may point into itself, so it must never move. That is why it is boxed by a raw pointer.
pub(super) struct Buffer(*mut View);

// SAFETY: the view is only read, until it is released under the GIL.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// `None` if the object has no buffer.
    pub fn of(object: &Bound<'_, PyAny>) -> PyResult<Option<Self>> {
        // SAFETY: the thread holds the GIL. Zeros are a valid view, whose release does nothing, and a
        // failed call leaves it so.
        unsafe {
            if PyObject_CheckBuffer(object.as_ptr()) == 0 {
                return Ok(None);
            }
            let buffer = Self(Box::into_raw(Box::new(std::mem::zeroed())));
            if PyObject_GetBuffer(object.as_ptr(), buffer.0, RECORDS) != 0 {
                return Err(PyErr::fetch(object.py()));
            }
            Ok(Some(buffer))
        }
    }

    pub fn layout(&self) -> PyResult<Layout> {
        // SAFETY: the view has been filled, and is not released before `self` is dropped.
        let view = unsafe { &*self.0 };
        let per_dimension = |start: *const isize| {
            // SAFETY: a pointer that is not null has one value for each dimension.
            (!start.is_null())
                .then(|| unsafe { std::slice::from_raw_parts(start, view.dimensions as usize) })
        };
        let mut format = c"B";
        if !view.format.is_null() {
            // SAFETY: a format that is not null is a C string.
            format = unsafe { CStr::from_ptr(view.format) };
        }
        let element = class_of(format).and_then(|it| Element::new(it, view.item_size as usize));
        let Some(element) = element else {
            let why = format!("a buffer of the format {format:?} is not supported");
            return Err(PyValueError::new_err(why));
        };
        let shape = per_dimension(view.shape).unwrap_or(&[]).iter().map(|&it| it as usize);
        let strides = per_dimension(view.strides).map(Into::into);
        let layout = Layout::new(view.data.expose_provenance(), element, shape.collect(), strides);
        Ok(Layout { is_writable: view.is_read_only == 0, ..layout })
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: the view came from a box, and is released once.
        unsafe {
            PyBuffer_Release(self.0);
            drop(Box::from_raw(self.0));
        }
    }
}

/// Reads a format of Python's `struct` module. Only this machine's byte order is taken.
fn class_of(format: &CStr) -> Option<Class> {
    let code = match format.to_bytes() {
        [b'@' | b'=', code @ ..] => code,
        [b'<', code @ ..] if cfg!(target_endian = "little") => code,
        code => code,
    };
    match code {
        [b'b' | b'h' | b'i' | b'l' | b'q' | b'n'] => Some(Class::Signed),
        [b'B' | b'H' | b'I' | b'L' | b'Q' | b'N' | b'c'] => Some(Class::Unsigned),
        [b'e' | b'f' | b'd'] => Some(Class::Float),
        b"Zf" | b"Zd" => Some(Class::Complex),
        b"?" => Some(Class::Bool),
        _ => None,
    }
}
