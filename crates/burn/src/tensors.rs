//! Moves the values of burn's tensors between their device, the host and a collective.

use std::fmt::Display;

use burn::tensor::kind::Basic;
use burn::tensor::{DType, Tensor, TensorData};
use ringfuse::training::front::{self, Source, Wait};
use ringfuse::{Communicator, Error, ErrorKind, Result};

/// Runs `$body` with `$T` as the element type that ringfuse's `$dtype` names.
macro_rules! with_type {
    ($dtype:expr, $T:ident => $body:expr) => {
        with_type!($dtype, $T => $body;
            F16 ringfuse::f16, Bf16 ringfuse::bf16, F32 f32, F64 f64,
            I8 i8, I16 i16, I32 i32, I64 i64, U8 u8, U16 u16, U32 u32, U64 u64)
    };
    ($dtype:expr, $T:ident => $body:expr; $($name:ident $type:ty),+) => {
        match $dtype {
            $(ringfuse::training::front::DType::$name => {
                type $T = $type;
                $body
            })+
        }
    };
}
pub(crate) use with_type;

/// The type in which ringfuse sends and saves burn's `dtype`. A boolean becomes a byte. A quantized
/// tensor becomes the bytes of its values and its scales.
pub fn plain_type(dtype: DType) -> front::DType {
    match dtype {
        DType::F16 => front::DType::F16,
        DType::BF16 => front::DType::Bf16,
        DType::F32 | DType::Flex32 => front::DType::F32,
        DType::F64 => front::DType::F64,
        DType::I8 => front::DType::I8,
        DType::I16 => front::DType::I16,
        DType::I32 => front::DType::I32,
        DType::I64 => front::DType::I64,
        DType::U8 | DType::Bool(_) | DType::QFloat(_) => front::DType::U8,
        DType::U16 => front::DType::U16,
        DType::U32 => front::DType::U32,
        DType::U64 => front::DType::U64,
    }
}

/// Returns the values of `tensor` in their [`plain_type`]. On a CPU backend they are copied only if
/// another tensor shares them, or if they are not contiguous.
pub fn to_host<const D: usize, K: Basic>(tensor: Tensor<D, K>) -> Result<TensorData> {
    let data = tensor.try_into_data().map_err(from_burn)?;
    match data.dtype() {
        DType::Bool(_) => data.try_cast(DType::U8).map_err(from_burn),
        DType::Flex32 => {
            let (bytes, shape, _) = data.into_parts();
            Ok(TensorData::from_bytes(bytes, shape, DType::F32))
        }
        DType::QFloat(_) => {
            let bytes = data.into_bytes();
            let len = bytes.len();
            Ok(TensorData::from_bytes(bytes, [len], DType::U8))
        }
        _ => Ok(data),
    }
}

/// Makes a tensor with the type, the shape and the device of `like`, from values in the form that
/// [`to_host`] gives.
pub fn from_host<const D: usize, K: Basic>(data: TensorData, like: &Tensor<D, K>) -> Tensor<D, K> {
    let data = match like.dtype() {
        dtype @ DType::QFloat(_) => TensorData::from_bytes(data.into_bytes(), like.shape(), dtype),
        _ => data,
    };
    Tensor::from_data(data, (&like.device(), like.dtype()))
}

pub fn zeros(dtype: front::DType, shape: &[usize]) -> TensorData {
    with_type!(dtype, T => TensorData::new(vec![T::default(); shape.iter().product()], shape))
}

/// Reads a tensor from a checkpoint, or from the outer optimizer of local SGD.
pub fn from_source(source: Source<'_>, dtype: front::DType, shape: &[usize]) -> Result<TensorData> {
    with_type!(dtype, T => {
        let mut values = vec![T::default(); shape.iter().product()];
        front::fill(&mut values, &source)?;
        Ok(TensorData::new(values, shape))
    })
}

/// Starts a broadcast of the values that rank `root` has.
pub fn start_broadcast(
    comm: &Communicator,
    name: &str,
    data: TensorData,
    root: usize,
) -> Result<Wait<TensorData>> {
    let shape = data.shape().clone();
    with_type!(plain_type(data.dtype()), T => {
        let pending = comm.broadcast_async(name, data.try_into_vec::<T>().map_err(from_burn)?, root);
        Ok(Box::new(move || Ok(TensorData::new(pending.wait()?, shape))))
    })
}

/// Turns an error of burn into an error of ringfuse.
pub fn from_burn(why: impl Display) -> Error {
    front::error(ErrorKind::InvalidArgument, &format!("burn has failed: {why}"))
}
