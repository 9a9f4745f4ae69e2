//! One array that a caller has lent.

use parking_lot::Mutex;
use pyo3::exceptions::{PyMemoryError, PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyCapsule};
use ringfuse::erased::{Location, RawTensor, Shape, Storage};
use twox_hash::XxHash3_64;

use super::buffer::Buffer;
use super::dlpack::Imported;
use super::footprint::Footprint;
use super::layout::Layout;
use super::shared;

/// Memory with its type and shape, which stays where it is while this object lives.
///
/// The engine's threads hold an array only by a `Py`, so it is always dropped under the GIL.
#[pyclass(frozen, module = "ringfuse._native")]
pub struct Array {
    pub layout: Layout,
    /// Any object that the caller wants kept alive with the memory, and given back with it.
    pub owner: Option<Py<PyAny>>,
    _loan: Loan,
}

enum Loan {
    DLPack { _tensor: Imported },
    Buffer { _view: Buffer },
    Own { _storage: Mutex<Storage> },
}

#[pymethods]
impl Array {
    /// `source` is a DLPack capsule, or an object with a buffer or with `__dlpack__`.
    ///
    /// A contiguous array may be given another `shape`. The last two parameters are for types that the
    /// source cannot express: `alias` is the name of a type that travels as the source's integers, and
    /// with `has_pairs` the last dimension holds the two parts of complex numbers.
    #[new]
    #[pyo3(signature = (source, owner = None, shape = None, alias = None, has_pairs = false))]
    fn new(
        source: &Bound<'_, PyAny>,
        owner: Option<Py<PyAny>>,
        shape: Option<Vec<usize>>,
        alias: Option<&str>,
        has_pairs: bool,
    ) -> PyResult<Self> {
        let mut array = Self::borrow(source)?;
        array.owner = owner;
        let layout = &mut array.layout;
        if let Some(alias) = alias {
            layout.element.alias = Some(alias.into());
        }
        // Of any other array, only the footprint can be used.
        if !layout.is_contiguous() {
            return Ok(array);
        }
        if has_pairs {
            if layout.shape.pop() != Some(2) || layout.element.is_complex {
                return Err(PyValueError::new_err("the last dimension does not hold pairs"));
            }
            layout.element.is_complex = true;
        }
        shape.map_or(Ok(()), |shape| array.reshape(shape.into()))?;
        Ok(array)
    }

    /// Whether a call can use the memory as it is.
    #[getter]
    fn is_contiguous(&self) -> bool {
        self.layout.is_contiguous()
    }

    /// A copy of the memory of a contiguous array on the host.
    fn to_bytes<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        Ok(PyBytes::new(py, self.bytes()?))
    }

    /// A hash of that memory, which is the same in every process.
    fn digest(&self) -> PyResult<u64> {
        Ok(XxHash3_64::oneshot(self.bytes()?))
    }

    /// Whether the two arrays have a byte in common.
    fn overlaps(&self, other: &Self) -> bool {
        self.footprint().zip(other.footprint()).is_some_and(|(ours, theirs)| ours.overlaps(&theirs))
    }
}

impl Array {
    /// Whether it is contiguous, and holds real numbers that the engine computes with.
    pub fn is_plain(&self) -> bool {
        let element = &self.layout.element;
        self.is_contiguous() && element.alias.is_none() && !element.is_complex
    }

    pub fn reshape(&mut self, shape: Shape) -> PyResult<()> {
        let elements = self.layout.elements();
        self.layout.shape = shape;
        if self.layout.elements() == elements {
            return Ok(());
        }
        let why = format!("{elements} elements do not fit the shape {:?}", self.layout.shape);
        Err(PyValueError::new_err(why))
    }

    /// New memory on the host for the elements of plain `parts` of one type. It has their values if it `is_read`.
    pub fn joined(parts: &[Py<Self>], shape: Shape, is_read: bool) -> PyResult<Self> {
        let element = parts[0].get().layout.element.clone();
        let elements = parts.iter().map(|part| part.get().layout.elements()).sum();
        let mut storage = Storage::unfilled(element.dtype, elements).ok_or_else(|| {
            PyMemoryError::new_err("there is no memory for a copy of the tensors")
        })?;
        let mut rest = storage.bytes_mut();
        for part in parts.iter().filter(|_| is_read) {
            let part = part.get().bytes()?;
            rest.split_off_mut(..part.len()).expect("it has room for all").copy_from_slice(part);
        }
        let address = storage.bytes_mut().as_mut_ptr().expose_provenance();
        let layout = Layout::new(address, element, [elements][..].into(), None);
        let mut whole = Self { layout, owner: None, _loan: Loan::Own { _storage: storage.into() } };
        whole.reshape(shape).map(|()| whole)
    }

    /// Copies the elements of an array that was [`joined`](Self::joined) from `parts` back to them.
    pub fn split_into(&self, parts: &[Py<Self>]) -> PyResult<()> {
        let mut rest = self.bytes()?;
        for part in parts.iter().map(Py::get) {
            let own = rest.split_off(..part.bytes()?.len()).expect("it has the elements of all");
            if !own.is_empty() {
                let start = std::ptr::with_exposed_provenance_mut(part.layout.address);
                // SAFETY: a plain array is writable, and has so many bytes, none of which are in this array.
                unsafe { std::ptr::copy_nonoverlapping(own.as_ptr(), start, own.len()) };
            }
        }
        Ok(())
    }

    fn bytes(&self) -> PyResult<&[u8]> {
        let Layout { address, element, gpu, .. } = &self.layout;
        let len = self.layout.elements() * element.size();
        if !self.is_contiguous() || gpu.is_some() {
            return Err(PyValueError::new_err("the array is not contiguous, or not on the host"));
        } else if len == 0 {
            return Ok(&[]);
        }
        // SAFETY: the source has vouched for so many bytes, which lie on the host.
        Ok(unsafe { std::slice::from_raw_parts(std::ptr::with_exposed_provenance(*address), len) })
    }

    pub fn borrow(source: &Bound<'_, PyAny>) -> PyResult<Self> {
        let from_capsule = |capsule| {
            let tensor = Imported::take(capsule)?;
            Ok(Self {
                layout: tensor.layout()?,
                owner: None,
                _loan: Loan::DLPack { _tensor: tensor },
            })
        };
        if let Ok(capsule) = source.cast::<PyCapsule>() {
            return from_capsule(capsule);
        }
        if let Some(view) = Buffer::of(source)? {
            return Ok(Self {
                layout: view.layout()?,
                owner: None,
                _loan: Loan::Buffer { _view: view },
            });
        }
        let Some(export) = source.getattr_opt(intern!(source.py(), "__dlpack__"))? else {
            let class = source.get_type().name()?;
            return Err(PyTypeError::new_err(format!("expected DLPack or a buffer, not {class}")));
        };
        let capsule = export.call0()?;
        from_capsule(capsule.cast()?)
    }

    pub fn footprint(&self) -> Option<Footprint> {
        Footprint::of(&self.layout)
    }

    /// The array as the engine takes it. `gpu` is the call's device with its location, if it has one. A
    /// scalar stays one if the operation `needs_rows`, so that the engine refuses it even if it is complex.
    ///
    /// # Safety
    ///
    /// The array must live until the end of the call that gets the result.
    pub unsafe fn raw(
        &self,
        gpu: Option<&(usize, Location)>,
        is_written: bool,
        needs_rows: bool,
    ) -> Result<RawTensor<'static>, &'static str> {
        let Layout { address, element, shape, .. } = &self.layout;
        if !self.layout.is_contiguous() {
            return Err("an array is not contiguous");
        }
        if self.layout.gpu != gpu.map(|(device, _)| *device) {
            return Err("an array is not on the device of the call's stream");
        }
        let location = gpu.map_or_else(|| shared::location_of(*address), |(_, it)| it.clone());
        let mut shape = shape.clone();
        if element.is_complex && !(needs_rows && shape.is_empty()) {
            shape.push(2);
        }
        let start = std::ptr::with_exposed_provenance_mut(*address);
        let is_writable = is_written && self.layout.is_writable;
        // SAFETY: the source has vouched for the memory, which is contiguous, aligned and on that
        // device. Users are told to leave an array alone while it is in flight.
        let tensor = unsafe { RawTensor::new(element.dtype, &shape, start, location, is_writable) };
        Ok(match &element.alias {
            Some(alias) => tensor.with_alias(alias),
            None => tensor,
        })
    }
}
