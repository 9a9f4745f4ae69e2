//! Takes the state out of one of burn's optimizers, and puts it back.
//!
//! burn shows an optimizer's state only as a record in its burnpack format. There each tensor and
//! each scalar is named `ID.FIELD`, after the id of its parameter. Ids are random, so this module
//! sorts the fields by parameter and drops the ids.

use std::collections::{BTreeMap, HashMap};
use std::sync::Mutex;

use burn::module::ParamId;
use burn::optim::{ModuleOptimizer, OptimizerRecord};
use burn::tensor::{Bytes, DType, TensorData};
use burn_pack::{Reader, Scalar, Writer};
use ringfuse::Result;

use crate::parameters::Parameter;
use crate::tensors::from_burn;

/// The state of one parameter, by the name of each field. A scalar is a tensor with no dimensions.
pub type Fields = BTreeMap<String, TensorData>;

/// Tensors or scalars of a record, by their full names.
pub type Named<T> = Vec<(String, T)>;

/// The state that is on its way to or from a checkpoint. It is empty outside `save` and `load`.
#[derive(Default)]
pub struct StagedState {
    /// The state that the toolkit has not taken yet, from its first request on.
    pub saving: Mutex<Option<HashMap<ParamId, Fields>>>,
    /// The state that the toolkit has given so far, with the index of each parameter.
    pub loading: Vec<(usize, Fields)>,
}

/// The field in which burn records the number of dimensions of a parameter. This module leaves it out,
/// and puts it back from the parameter's shape.
pub const RANK: &str = "__rank";

/// Copies the state to the host. A parameter that has never had a gradient has none.
pub fn export(optimizer: &ModuleOptimizer) -> Result<HashMap<ParamId, Fields>> {
    from_record(optimizer.to_record())
}

/// Sorts the fields of a record by parameter.
pub fn from_record(record: OptimizerRecord) -> Result<HashMap<ParamId, Fields>> {
    let (tensors, scalars) = unpack(record.into_bytes().map_err(from_burn)?)?;
    let all = scalars.into_iter().map(|(name, scalar)| (name, from_scalar(scalar))).chain(tensors);
    let mut states = HashMap::<_, Fields>::new();
    for (name, data) in all {
        let (id, field) = name.split_once('.').unwrap_or((&name, ""));
        let id = ParamId::from(id.parse::<u64>().map_err(from_burn)?);
        if field != RANK {
            states.entry(id).or_default().insert(field.into(), data);
        }
    }
    Ok(states)
}

/// Returns the tensors and the scalars of a record in burnpack format.
pub fn unpack(record: Bytes) -> Result<(Named<TensorData>, Named<Scalar>)> {
    let reader = Reader::from_bytes(record).map_err(from_burn)?;
    let (mut tensors, scalars) = (Vec::new(), Vec::from_iter(reader.scalars().clone()));
    for tensor in reader.into_tensors().map_err(from_burn)? {
        let (name, dtype, shape, _, bytes) = tensor.into_parts().map_err(from_burn)?;
        tensors.push((name, TensorData::from_bytes(bytes, shape, dtype)));
    }
    Ok((tensors, scalars))
}

/// Returns an optimizer with the settings of `like`, which has these states and no others.
pub fn import<'a>(
    like: &ModuleOptimizer,
    states: impl IntoIterator<Item = (&'a Parameter, Fields)>,
) -> Result<ModuleOptimizer> {
    let (mut tensors, mut scalars, mut paths) = (Vec::new(), Vec::new(), Vec::new());
    for (parameter, fields) in states.into_iter().filter(|(_, fields)| !fields.is_empty()) {
        let id = parameter.id.val();
        // burn needs the path to find the parameter's group.
        paths.push((id.to_string(), &parameter.plain.name));
        scalars.push((format!("{id}.{RANK}"), parameter.plain.shape.len().into()));
        for (field, data) in fields {
            let name = if field.is_empty() { id.to_string() } else { format!("{id}.{field}") };
            if let Some(scalar) = to_scalar(&data) {
                scalars.push((name, scalar));
            } else {
                let (bytes, shape, dtype) = data.into_parts();
                tensors.push(burn_pack::Tensor::new(name, dtype, shape, Some(id), bytes));
            }
        }
    }
    let writer = Writer::new(tensors);
    let writer = scalars.iter().fold(writer, |it, (name, scalar)| it.with_scalar(name, *scalar));
    let writer = paths.iter().fold(writer, |it, (id, path)| it.with_metadata(id, path));
    let record = OptimizerRecord::from_bytes(writer.into_bytes().map_err(from_burn)?);
    Ok(like.clone().load_record(record.map_err(from_burn)?))
}

fn from_scalar(scalar: Scalar) -> TensorData {
    const NO_DIMENSIONS: [usize; 0] = [];
    match scalar {
        Scalar::Int(value) => TensorData::new(vec![value], NO_DIMENSIONS),
        Scalar::UInt(value) => TensorData::new(vec![value], NO_DIMENSIONS),
        Scalar::Float(value) => TensorData::new(vec![value], NO_DIMENSIONS),
        Scalar::Bool(value) => TensorData::new(vec![u8::from(value)], NO_DIMENSIONS),
    }
}

fn to_scalar(data: &TensorData) -> Option<Scalar> {
    match (data.rank(), data.dtype()) {
        (0, DType::I64) => data.iter().next().map(Scalar::Int),
        (0, DType::U64) => data.iter().next().map(Scalar::UInt),
        (0, DType::F64) => data.iter().next().map(Scalar::Float),
        (0, DType::U8) => data.iter().next().map(|byte: u8| Scalar::Bool(byte != 0)),
        _ => None,
    }
}
