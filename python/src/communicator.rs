//! The operations. Each starts on a group of tensors of one type on one device, and returns a handle.

use std::path::PathBuf;
use std::sync::Arc;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use ringfuse::{Element, Gathered, ReduceOp, ReduceOptions, Shaped, bf16, f16};

use crate::dlpack::Bytes;
use crate::error::raise;
use crate::handle::{Handle, SLICE};
use crate::memory::{Gpu, Host, Lent, Memory};

#[pyclass(frozen)]
pub struct Communicator(pub Arc<ringfuse::Communicator>);

/// The tensors, the name of their type, and their GPU and its stream if they are on one.
#[derive(FromPyObject)]
struct Group(Vec<Lent>, PyBackedStr, Option<(usize, usize)>);

enum Kind {
    Allreduce { how: ReduceOptions, waits: bool },
    Reducescatter(ReduceOptions),
    Broadcast { root: usize },
    Allgather,
    Alltoall { splits: Vec<usize> },
}

/// A new tensor's memory, its shape, and the rows that came from each rank.
type Output = (Bytes, Vec<usize>, Vec<usize>);

#[pymethods]
impl Communicator {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    /// A number for each rank's host.
    fn hosts(&self) -> Vec<usize> {
        (0..self.0.size()).filter_map(|rank| self.0.host_of(rank)).collect()
    }

    /// `waits` says that the caller is about to wait, which this then begins.
    fn allreduce(
        &self,
        py: Python<'_>,
        name: &str,
        group: Group,
        how: Reduction,
        waits: bool,
    ) -> PyResult<Handle> {
        self.start(py, name, group, Kind::Allreduce { how: how.options()?, waits })
    }

    fn reducescatter(
        &self,
        py: Python<'_>,
        name: &str,
        group: Group,
        how: Reduction,
    ) -> PyResult<Handle> {
        self.start(py, name, group, Kind::Reducescatter(how.options()?))
    }

    fn broadcast(&self, py: Python<'_>, name: &str, group: Group, root: usize) -> PyResult<Handle> {
        self.start(py, name, group, Kind::Broadcast { root })
    }

    fn allgather(&self, py: Python<'_>, name: &str, group: Group) -> PyResult<Handle> {
        self.start(py, name, group, Kind::Allgather)
    }

    fn alltoall(
        &self,
        py: Python<'_>,
        name: &str,
        group: Group,
        splits: Vec<usize>,
    ) -> PyResult<Handle> {
        self.start(py, name, group, Kind::Alltoall { splits })
    }

    fn barrier(&self) -> Handle {
        Handle::new(self.0.barrier_async(), |()| ())
    }

    fn join(&self) -> Handle {
        Handle::new(self.0.join_async(), |joined| joined.last_rank())
    }

    fn process_set(&self, ranks: Vec<usize>) -> Handle {
        Handle::new(self.0.process_set_async(ranks), |set| Self(set.into()))
    }

    /// If the job has failed, the others need not be told.
    fn refuse(&self, name: &str, reason: &str) {
        let _ = self.0.refuse(name, reason);
    }

    fn start_timeline(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        py.detach(|| self.0.start_timeline(path)).map_err(|why| raise(py, why))
    }

    fn stop_timeline(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.0.stop_timeline()).map_err(|why| raise(py, why))
    }
}

impl Communicator {
    fn start(&self, py: Python<'_>, name: &str, group: Group, kind: Kind) -> PyResult<Handle> {
        let Group(tensors, dtype, gpu) = group;
        let gpu = gpu.map(|(device, stream)| Gpu::new(py, device, stream)).transpose()?;
        macro_rules! by_type {
            ($($type:ident)+) => {
                match (&*dtype, gpu) {
                    $(
                        (stringify!($type), None) => self.submit::<$type>(py, name, Host, tensors, kind),
                        (stringify!($type), Some(gpu)) => self.submit::<$type>(py, name, gpu, tensors, kind),
                    )+
                    _ => return Err(PyValueError::new_err(format!("there is no type {dtype}"))),
                }
            };
        }
        Ok(by_type!(f32 f16 bf16 f64 i8 i16 i32 i64 u8 u16 u32 u64))
    }

    fn submit<T: Element>(
        &self,
        py: Python<'_>,
        name: &str,
        memory: impl Memory,
        tensors: Vec<Lent>,
        kind: Kind,
    ) -> Handle {
        let mut buffers: Vec<_> =
            tensors.into_iter().map(|lent| memory.borrow::<T>(lent)).collect();
        let comm = &self.0;
        match kind {
            Kind::Allreduce { how, waits } => {
                let start = |comm: &ringfuse::Communicator| {
                    comm.grouped_allreduce_async(name, buffers, how)
                };
                Handle::new(
                    if waits { py.detach(|| comm.run_for(SLICE, start)) } else { start(comm) },
                    drop,
                )
            }
            Kind::Broadcast { root } => {
                Handle::new(comm.grouped_broadcast_async(name, buffers, root), drop)
            }
            Kind::Reducescatter(how) => {
                Handle::new(comm.grouped_reducescatter_async(name, buffers, how), |all| {
                    all.into_iter().map(share).collect::<Vec<_>>()
                })
            }
            Kind::Allgather => Handle::new(comm.grouped_allgather_async(name, buffers), |all| {
                all.into_iter().map(rows).collect::<Vec<_>>()
            }),
            Kind::Alltoall { splits } => {
                Handle::new(comm.alltoall_async(name, buffers.remove(0), Some(&splits)), |one| {
                    [rows(one)]
                })
            }
        }
    }
}

/// Horovod's number for the function, the prescale and the postscale.
#[derive(FromPyObject)]
struct Reduction(usize, f64, f64);

impl Reduction {
    fn options(self) -> PyResult<ReduceOptions> {
        use ReduceOp::*;
        let op = [Average, Sum, Adasum, Min, Max, Product].get(self.0).copied();
        let op = op.ok_or_else(|| PyValueError::new_err(format!("there is no op {}", self.0)))?;
        Ok(ReduceOptions::new(op).prescale(self.1).postscale(self.2))
    }
}

fn share(share: Shaped<impl Into<Bytes>>) -> Output {
    let shape = share.shape().into();
    (share.into_inner().into(), shape, Vec::new())
}

fn rows(rows: Gathered<impl Into<Bytes>>) -> Output {
    let (shape, counts) = (rows.shape().into(), rows.counts().into());
    (rows.into_inner().into(), shape, counts)
}
