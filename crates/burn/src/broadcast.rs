//! Makes a module, or some of its parameters, the same on all ranks.

use burn::module::Module;
use ringfuse::training::front::check_same_shapes;
use ringfuse::{Communicator, Result};

use crate::parameters::{self, Parameter, Values};
use crate::tensors::{start_broadcast, zeros};

/// Gives every rank the values that rank `root` has for all parameters of `module`, and for its
/// running statistics. All ranks must call this.
///
/// Parameters are matched by their paths, and keep their ids. If the ranks' modules differ in a
/// path, a shape or a type, all ranks get an error that names the parameter.
#[doc(alias = "broadcast_parameters")]
pub fn broadcast_module<M: Module>(comm: &Communicator, module: &mut M, root: usize) -> Result<()> {
    let parameters = parameters::list(module)?;
    let shapes = parameters.iter().map(|Parameter { plain, dtype, .. }| {
        (format!("{} ({})", plain.name, dtype.name()), plain.shape.clone())
    });
    check_same_shapes(comm, "the module", shapes.collect())?;
    parameters::flush_running_statistics(module);
    let roots = (0..parameters.len()).map(|index| (index, root));
    let values = from_roots(comm, "ringfuse.module", module, &parameters, roots)?;
    *module = parameters::replace(module.clone(), values);
    Ok(())
}

/// Broadcasts parameters, each from a root of its own. `roots` gives the index and the root of
/// each. Returns the values that this rank has received.
pub fn from_roots(
    comm: &Communicator,
    name: &str,
    module: &impl Module,
    parameters: &[Parameter],
    roots: impl Iterator<Item = (usize, usize)>,
) -> Result<Values> {
    let mut started = Vec::new();
    for (index, root) in roots {
        let (plain, is_root) = (&parameters[index].plain, root == comm.rank());
        let data = if is_root {
            parameters::read(module, index)?
        } else {
            zeros(plain.dtype, &plain.shape)
        };
        let name = format!("{name}/{}", plain.name);
        started.push((index, is_root, start_broadcast(comm, &name, data, root)?));
    }
    let mut received = Values::new();
    for (index, is_root, wait) in started {
        let data = wait()?;
        if !is_root {
            received.insert(index, data);
        }
    }
    Ok(received)
}
