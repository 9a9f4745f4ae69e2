//! DLPack, the format in which array libraries pass memory to each other without a copy.
//!
//! A caller's array comes in as a capsule of any type and shape. A result in host memory, or a shared
//! buffer, goes out as a capsule of bytes with one dimension, unless it has been given a type and a shape.

use std::ffi::{CStr, c_void};
use std::ptr::NonNull;

use pyo3::exceptions::PyValueError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use ringfuse::erased::{DType, Storage};
use smallvec::{SmallVec, smallvec};

use super::element::{Class, Element};
use super::layout::Layout;

/// The name of a capsule before and after a consumer has taken its tensor over.
const UNUSED: &CStr = c"dltensor";
const USED: &CStr = c"used_dltensor";

const CPU: i32 = 1;
const CUDA: i32 = 2;
const PINNED: i32 = 3;
const SIGNED: u8 = 0;
const UNSIGNED: u8 = 1;
const FLOAT: u8 = 2;
const BRAIN_FLOAT: u8 = 4;

/// DLPack's `DLManagedTensor`, with its nested structs written out.
#[repr(C)]
struct Managed {
    data: *mut c_void,
    device_type: i32,
    device_index: i32,
    dimensions: i32,
    type_code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    /// In elements. Null stands for row-major order.
    strides: *const i64,
    byte_offset: u64,
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Managed)>,
}

/// A tensor that has been taken out of its capsule. Drop it under the GIL, which its deleter may need.
pub(super) struct Imported(NonNull<Managed>);

// SAFETY: the description is never changed, and DLPack lets any thread call the deleter.
unsafe impl Send for Imported {}
// SAFETY: as above.
unsafe impl Sync for Imported {}

impl Imported {
    pub fn take(capsule: &Bound<'_, PyCapsule>) -> PyResult<Self> {
        // SAFETY: this is a capsule, and the new name is static. After the renaming, the capsule's
        // destructor leaves the tensor to us.
        unsafe {
            let pointer = ffi::PyCapsule_GetPointer(capsule.as_ptr(), UNUSED.as_ptr());
            let managed = NonNull::new(pointer.cast()).ok_or_else(|| PyErr::fetch(capsule.py()))?;
            ffi::PyCapsule_SetName(capsule.as_ptr(), USED.as_ptr());
            Ok(Self(managed))
        }
    }

    pub fn layout(&self) -> PyResult<Layout> {
        // SAFETY: a capsule of that name holds this struct, which lives until its deleter runs.
        let tensor = unsafe { self.0.as_ref() };
        let per_dimension = |start: *const i64| {
            let len = usize::try_from(tensor.dimensions).ok().filter(|_| !start.is_null())?;
            // SAFETY: DLPack has one value for each dimension there.
            Some(unsafe { std::slice::from_raw_parts(start, len) })
        };
        let class = match tensor.type_code {
            SIGNED => Some(Class::Signed),
            UNSIGNED => Some(Class::Unsigned),
            FLOAT => Some(Class::Float),
            BRAIN_FLOAT => Some(Class::BrainFloat),
            5 => Some(Class::Complex),
            6 => Some(Class::Bool),
            _ => None,
        };
        let size = usize::from(tensor.bits / 8);
        let element = class.and_then(|class| Element::new(class, size));
        let Some(element) = element.filter(|_| tensor.lanes == 1 && tensor.bits % 8 == 0) else {
            let Managed { type_code, bits, .. } = tensor;
            let why = format!("DLPack's type {type_code} with {bits} bits is not supported");
            return Err(PyValueError::new_err(why));
        };
        let gpu = match tensor.device_type {
            CPU | PINNED => None,
            CUDA => Some(tensor.device_index as usize),
            _ => return Err(PyValueError::new_err("only the CPU and CUDA devices are supported")),
        };
        let address = tensor.data.expose_provenance() + tensor.byte_offset as usize;
        let shape = per_dimension(tensor.shape).unwrap_or(&[]).iter().map(|&it| it as usize);
        let in_bytes = |&stride: &i64| (stride as isize).saturating_mul(size as isize);
        let strides = per_dimension(tensor.strides).map(|it| it.iter().map(in_bytes).collect());
        Ok(Layout { gpu, ..Layout::new(address, element, shape.collect(), strides) })
    }
}

impl Drop for Imported {
    fn drop(&mut self) {
        // SAFETY: we own the tensor, and call its deleter once.
        unsafe {
            if let Some(deleter) = self.0.as_ref().deleter {
                deleter(self.0.as_ptr());
            }
        }
    }
}

/// Memory, and what keeps it alive.
pub struct Bytes {
    address: *mut c_void,
    dtype: DType,
    shape: SmallVec<[i64; 4]>,
    _owner: Box<dyn Send>,
}

impl Bytes {
    pub fn new(mut storage: Storage) -> Self {
        let bytes = storage.bytes_mut();
        let (start, len) = (bytes.as_mut_ptr(), bytes.len());
        Self::owned_by(storage, start, len)
    }

    pub fn owned_by(owner: impl Send + 'static, start: *mut u8, len: usize) -> Self {
        let shape = smallvec![len as i64];
        Self { address: start.cast(), dtype: DType::U8, shape, _owner: Box::new(owner) }
    }

    /// The type and the shape must describe exactly these bytes.
    pub fn typed(self, dtype: DType, shape: &[usize]) -> Self {
        assert_eq!(self.shape[..], [(shape.iter().product::<usize>() * dtype.size()) as i64]);
        Self { dtype, shape: shape.iter().map(|&length| length as i64).collect(), ..self }
    }
}

/// A pointer to this is also one to its first field.
#[repr(C)]
struct Exported {
    managed: Managed,
    bytes: Bytes,
}

impl<'py> IntoPyObject<'py> for Bytes {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        let managed = Managed {
            data: self.address,
            device_type: CPU,
            device_index: 0,
            dimensions: self.shape.len() as i32,
            type_code: match self.dtype {
                DType::I8 | DType::I16 | DType::I32 | DType::I64 => SIGNED,
                DType::Bf16 => BRAIN_FLOAT,
                dtype if dtype.is_float() => FLOAT,
                _ => UNSIGNED,
            },
            bits: 8 * self.dtype.size() as u8,
            lanes: 1,
            shape: std::ptr::null(),
            strides: std::ptr::null(),
            byte_offset: 0,
            context: std::ptr::null_mut(),
            deleter: Some(delete),
        };
        let exported = Box::into_raw(Box::new(Exported { managed, bytes: self }));
        // SAFETY: the box stays where it is until the capsule or its consumer deletes it.
        unsafe {
            (*exported).managed.shape = (*exported).bytes.shape.as_ptr();
            let capsule =
                ffi::PyCapsule_New(exported.cast(), UNUSED.as_ptr(), Some(delete_if_unused));
            Bound::from_owned_ptr_or_err(py, capsule)
        }
    }
}

unsafe extern "C" fn delete(managed: *mut Managed) {
    // SAFETY: the pointer came from a box, and DLPack has the tensor's owner call this once.
    drop(unsafe { Box::from_raw(managed.cast::<Exported>()) });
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
