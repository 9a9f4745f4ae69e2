//! A call's arguments, checked and turned into a request.

use smallvec::SmallVec;

use crate::buffer::Shape;
use crate::element::DType;
use crate::op::{Compression, ReduceOp};
use crate::protocol::{Extents, Kind, Signature, limits};

/// Everything about a call but its tensors.
#[derive(Clone, Copy)]
pub(super) struct Call<'a> {
    pub name: &'a str,
    pub kind: Kind,
    /// An alltoall's rows for each rank, unless they are even.
    pub splits: Option<&'a [usize]>,
}

/// What a call's tensors look like.
pub(super) struct Outline {
    dtype: DType,
    shapes: SmallVec<[Shape; 1]>,
    pub on_device: bool,
    /// What is wrong with the first tensor that has something wrong.
    fault: Option<String>,
}

impl Outline {
    pub fn new(dtype: DType) -> Self {
        Self { dtype, shapes: SmallVec::new(), on_device: false, fault: None }
    }

    /// `dimensions` is `None` for a one-dimensional tensor.
    pub fn add(&mut self, len: usize, dimensions: Option<&[usize]>) {
        let flat = [len];
        let shape = dimensions.unwrap_or(&flat);
        if self.fault.is_none() {
            self.fault = check_shape(shape, len, self.dtype).err();
        }
        self.shapes.push(shape.into());
    }
}

fn check_shape(shape: &[usize], len: usize, dtype: DType) -> Result<(), String> {
    if shape.len() > limits::DIMENSIONS {
        return Err(format!(
            "a shape has {} dimensions; the limit is {}",
            shape.len(),
            limits::DIMENSIONS
        ));
    }
    // An empty tensor's other dimensions are bounded too, since rows of that size may be gathered.
    let bytes =
        shape.iter().fold(dtype.size(), |bytes, &length| bytes.saturating_mul(length.max(1)));
    if bytes > limits::TENSOR_BYTES {
        return Err(format!("shape {shape:?} is over the limit of 256 TiB"));
    }
    match shape.iter().product::<usize>() {
        elements if elements == len => Ok(()),
        elements => {
            Err(format!("shape {shape:?} has {elements} elements but its buffer has {len}"))
        }
    }
}

fn check_adasum(kind: Kind, dtype: DType, on_device: bool) -> Result<(), &'static str> {
    match kind {
        Kind::Allreduce(options) if options.compression != Compression::None => {
            Err("Adasum takes no compression")
        }
        Kind::Allreduce(_) if !dtype.is_float() => Err("Adasum needs floats"),
        Kind::Allreduce(_) if on_device => Err("Adasum runs on the host. Copy the tensor there"),
        Kind::Allreduce(_) => Ok(()),
        _ => Err("Adasum is only for an allreduce"),
    }
}

impl<'a> Call<'a> {
    pub fn new(name: &'a str, kind: Kind) -> Self {
        Self { name, kind, splits: None }
    }

    /// What to tell the coordinator, or why the call is refused, on a communicator of `size` ranks.
    pub fn describe(&self, outline: Outline, size: usize) -> Result<(Signature, Extents), String> {
        let Outline { dtype, mut shapes, on_device, fault } = outline;
        fault.map_or(Ok(()), Err)?;
        if shapes.len() > limits::GROUP_TENSORS {
            return Err(format!(
                "the group has {} tensors; the limit is {}",
                shapes.len(),
                limits::GROUP_TENSORS
            ));
        }
        if let Some(options) = self.kind.options()
            && !(options.prescale.is_finite() && options.postscale.is_finite())
        {
            return Err(format!(
                "prescale {} and postscale {} must both be finite",
                options.prescale, options.postscale
            ));
        }
        if self.kind.options().is_some_and(|options| options.op == ReduceOp::Adasum) {
            check_adasum(self.kind, dtype, on_device)?;
        }
        let extents = match self.kind {
            Kind::Broadcast { root } if root >= size => {
                return Err(format!(
                    "root {root} is out of range for a communicator of size {size}"
                ));
            }
            Kind::Allreduce(_) | Kind::Broadcast { .. } => Extents::new(),
            _ if shapes.iter().any(Shape::is_empty) => {
                return Err("a scalar has no rows. Give it the shape [1]".to_owned());
            }
            Kind::Reducescatter(_) => Extents::new(),
            Kind::Allgather => shapes.iter_mut().map(|shape| shape.remove(0)).collect(),
            Kind::Alltoall => self.split(shapes[0].remove(0), size)?,
        };
        Ok((Signature::Tensors { kind: self.kind, dtype, shapes, on_device }, extents))
    }

    fn split(&self, rows: usize, size: usize) -> Result<Extents, String> {
        let Some(splits) = self.splits else {
            return match rows % size {
                0 => Ok(Extents::from_elem(rows / size, size)),
                _ => {
                    Err(format!("{rows} rows do not divide evenly among {size} ranks. Give splits"))
                }
            };
        };
        let total: u128 = splits.iter().map(|&rows| rows as u128).sum();
        if splits.len() != size {
            Err(format!("there are {} splits for {size} ranks", splits.len()))
        } else if total != rows as u128 {
            Err(format!("the splits add up to {total} rows but the tensor has {rows}"))
        } else {
            Ok(splits.into())
        }
    }
}
