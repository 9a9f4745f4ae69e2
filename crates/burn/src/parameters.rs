//! Lists, reads and replaces the parameters of a module.
//!
//! A parameter's id is random, so it differs from process to process. Ranks and checkpoints match
//! parameters by their path, such as `layers.0.weight`. Within a process, a parameter's *index* is
//! its place in the order in which burn visits the module.

use std::collections::{BTreeMap, HashSet};

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::optim::GradientsParams;
use burn::tensor::kind::Basic;
use burn::tensor::{Bool, DType, Device, Int, Tensor, TensorData};
use ringfuse::Result;
use ringfuse::training::front;

use crate::tensors::{from_host, plain_type, to_host};

/// The description of a parameter. The running statistics of a batch norm count as parameters too.
pub struct Parameter {
    /// What the toolkit sees. The name is the parameter's path.
    pub plain: front::Parameter,
    pub id: ParamId,
    pub dtype: DType,
    /// The device of the parameter's gradient.
    pub device: Device,
    // burn has the number of dimensions in a tensor's type. These two functions are made for that
    // number, so that all other code can work on flat tensors.
    take: fn(&mut GradientsParams, ParamId) -> Option<Tensor<1>>,
    put: fn(&mut GradientsParams, &Self, Tensor<1>),
}

impl Parameter {
    /// Removes this parameter's gradient from `gradients`, and flattens it.
    pub fn take_gradient(&self, gradients: &mut GradientsParams) -> Option<Tensor<1>> {
        if self.plain.is_trained { (self.take)(gradients, self.id) } else { None }
    }

    /// Adds `flat` to `gradients`, in the shape of this parameter.
    pub fn put_gradient(&self, gradients: &mut GradientsParams, flat: Tensor<1>) {
        (self.put)(gradients, self, flat);
    }
}

/// Returns the parameters of `module`, by index.
pub fn list(module: &impl Module) -> Result<Vec<Parameter>> {
    let mut lister = Lister::default();
    module.visit(&mut lister);
    lister.parameters.into_iter().collect()
}

#[derive(Default)]
struct Lister {
    path: Vec<String>,
    /// If several parameters have one id, burn's optimizers update only the first.
    ids: HashSet<ParamId>,
    parameters: Vec<Result<Parameter>>,
}

impl Lister {
    fn push<const D: usize, K: Basic>(
        &mut self,
        id: ParamId,
        tensor: Tensor<D, K>,
        is_trained: bool,
    ) {
        let (name, dtype, device) = (self.path.join("."), tensor.dtype(), tensor.device().inner());
        let is_trained = self.ids.insert(id) && is_trained;
        let shape = match dtype {
            DType::QFloat(_) => to_host(tensor).map(|bytes| vec![bytes.num_elements()]),
            _ => Ok(tensor.dims().into()),
        };
        self.parameters.push(shape.map(|shape| Parameter {
            plain: front::Parameter { name, shape, dtype: plain_type(dtype), is_trained },
            id,
            dtype,
            device,
            take: |gradients, id| {
                let gradient = gradients.remove::<D>(id)?;
                let len = gradient.shape().num_elements();
                Some(gradient.reshape([len]))
            },
            put: |gradients, parameter, flat| {
                let shape: [usize; D] = std::array::from_fn(|at| parameter.plain.shape[at]);
                gradients.register::<D>(parameter.id, flat.reshape(shape));
            },
        }));
    }
}

impl ModuleVisitor for Lister {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.path.push(name.into());
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.push(param.id, param.val(), param.is_require_grad());
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.push(param.id, param.val(), false);
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        self.push(param.id, param.val(), false);
    }
}

/// A batch norm holds back its latest update of the running statistics. [`read`] would miss that
/// update, and it would later overwrite what [`replace`] has written. This applies it.
pub fn flush_running_statistics(module: &impl Module) {
    // burn has no method for this, but `valid` does it to the module that it copies.
    drop(module.valid());
}

/// Copies the parameter at `index` to the host.
pub fn read(module: &impl Module, index: usize) -> Result<TensorData> {
    let mut reader = Reader { wanted: index, next: 0, data: None };
    module.visit(&mut reader);
    reader.data.expect("the index comes from the list of this module's parameters")
}

struct Reader {
    wanted: usize,
    next: usize,
    data: Option<Result<TensorData>>,
}

impl Reader {
    fn visit<const D: usize, K: Basic>(&mut self, tensor: &Tensor<D, K>) {
        if self.next == self.wanted {
            self.data = Some(to_host(tensor.clone()));
        }
        self.next += 1;
    }
}

impl ModuleVisitor for Reader {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.visit(param);
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.visit(param);
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        self.visit(param);
    }
}

/// New values for some parameters, by index.
pub type Values = BTreeMap<usize, TensorData>;

/// Returns `module` with new values. Each parameter keeps its id, its device and its autodiff
/// settings.
pub fn replace<M: Module>(module: M, values: Values) -> M {
    module.map(&mut Replacer { values, next: 0 })
}

struct Replacer {
    values: Values,
    next: usize,
}

impl Replacer {
    fn next_value(&mut self) -> Option<TensorData> {
        self.next += 1;
        self.values.remove(&(self.next - 1))
    }
}

impl ModuleMapper for Replacer {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let Some(data) = self.next_value() else { return param };
        param.map(|old| {
            let new = from_host(data, &old);
            if old.is_require_grad() { new.require_grad() } else { new }
        })
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        let Some(data) = self.next_value() else { return param };
        param.map(|old| from_host(data, &old))
    }

    fn map_bool<const D: usize>(
        &mut self,
        param: Param<Tensor<D, Bool>>,
    ) -> Param<Tensor<D, Bool>> {
        let Some(data) = self.next_value() else { return param };
        param.map(|old| from_host(data, &old))
    }
}
