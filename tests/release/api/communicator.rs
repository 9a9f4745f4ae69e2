//! `ringfuse::Communicator`.

use std::fmt::Debug;
use std::path::Path;
use std::time::Duration;

use ringfuse::{
    Buffer, BufferMut, Communicator, Element, Gathered, Joined, Pending, ReduceOptions, Result,
    Shaped, Shared, Stats, Transport,
};

function!(Communicator::stats => fn(&Communicator) -> Stats);
function!(for[A1: AsRef<Path>] Communicator::start_timeline => fn(&Communicator, A1) -> Result<()>);
function!(Communicator::stop_timeline => fn(&Communicator) -> Result<()>);
function!(Communicator::refuse => fn(&Communicator, &str, &str) -> Result<()>);
function!(
    for[B: BufferMut + ?Sized]
    Communicator::broadcast::<B> =>
    fn(&Communicator, &str, &mut B, usize) -> Result<()>
);
function!(
    for[B: BufferMut + Send + 'static]
    Communicator::broadcast_async::<B> =>
    fn(&Communicator, &str, B, usize) -> Pending<B>
);
function!(
    for[B: BufferMut]
    Communicator::grouped_broadcast::<B> =>
    fn(&Communicator, &str, &mut [B], usize) -> Result<()>
);
function!(
    for[B: BufferMut + Send + 'static]
    Communicator::grouped_broadcast_async::<B> =>
    fn(&Communicator, &str, Vec<B>, usize) -> Pending<Vec<B>>
);
function!(
    for[B: Buffer + ?Sized]
    Communicator::allgather::<B> =>
    fn(&Communicator, &str, &B) -> Result<Gathered<B::Owned>>
);
function!(
    for[B: Buffer + Send + 'static]
    Communicator::allgather_async::<B> =>
    fn(&Communicator, &str, B) -> Pending<Gathered<B::Owned>, B>
);
function!(
    for[B: Buffer]
    Communicator::grouped_allgather::<B> =>
    fn(&Communicator, &str, &[B]) -> Result<Vec<Gathered<B::Owned>>>
);
function!(
    for[B: Buffer + Send + 'static]
    Communicator::grouped_allgather_async::<B> =>
    fn(&Communicator, &str, Vec<B>) -> Pending<Vec<Gathered<B::Owned>>, Vec<B>>
);
function!(
    for[B: Buffer + ?Sized]
    Communicator::alltoall::<B> =>
    fn(&Communicator, &str, &B, Option<&[usize]>) -> Result<Gathered<B::Owned>>
);
function!(
    for[B: Buffer + Send + 'static]
    Communicator::alltoall_async::<B> =>
    fn(&Communicator, &str, B, Option<&[usize]>) -> Pending<Gathered<B::Owned>, B>
);
function!(
    for[B: BufferMut + ?Sized, A1: Into<ReduceOptions>]
    Communicator::allreduce::<B> =>
    fn(&Communicator, &str, &mut B, A1) -> Result<()>
);
function!(
    for[B: BufferMut + Send + 'static, A1: Into<ReduceOptions>]
    Communicator::allreduce_async::<B> =>
    fn(&Communicator, &str, B, A1) -> Pending<B>
);
function!(
    for[B: BufferMut, A1: Into<ReduceOptions>]
    Communicator::grouped_allreduce::<B> =>
    fn(&Communicator, &str, &mut [B], A1) -> Result<()>
);
function!(
    for[B: BufferMut + Send + 'static, A1: Into<ReduceOptions>]
    Communicator::grouped_allreduce_async::<B> =>
    fn(&Communicator, &str, Vec<B>, A1) -> Pending<Vec<B>>
);
function!(
    for[B: Buffer + ?Sized, A1: Into<ReduceOptions>]
    Communicator::reducescatter::<B> =>
    fn(&Communicator, &str, &B, A1) -> Result<Shaped<B::Owned>>
);
function!(
    for[B: Buffer + Send + 'static, A1: Into<ReduceOptions>]
    Communicator::reducescatter_async::<B> =>
    fn(&Communicator, &str, B, A1) -> Pending<Shaped<B::Owned>, B>
);
function!(
    for[B: Buffer, A1: Into<ReduceOptions>]
    Communicator::grouped_reducescatter::<B> =>
    fn(&Communicator, &str, &[B], A1) -> Result<Vec<Shaped<B::Owned>>>
);
function!(
    for[B: Buffer + Send + 'static, A1: Into<ReduceOptions>]
    Communicator::grouped_reducescatter_async::<B> =>
    fn(&Communicator, &str, Vec<B>, A1) -> Pending<Vec<Shaped<B::Owned>>, Vec<B>>
);
function!(
    for[I: Buffer + ?Sized, O: BufferMut<Element = I::Element> + ?Sized]
    Communicator::allgather_into::<I, O> =>
    fn(&Communicator, &str, &I, &mut O) -> Result<Vec<usize>>
);
function!(
    for[I: Buffer + Send + 'static, O: BufferMut<Element = I::Element> + Send + 'static]
    Communicator::allgather_into_async::<I, O> =>
    fn(&Communicator, &str, I, O) -> Pending<((I, O), Vec<usize>), (I, O)>
);
function!(
    for[I: Buffer + ?Sized, O: BufferMut<Element = I::Element> + ?Sized]
    Communicator::alltoall_into::<I, O> =>
    fn(&Communicator, &str, &I, &mut O, Option<&[usize]>) -> Result<Vec<usize>>
);
function!(
    for[I: Buffer + Send + 'static, O: BufferMut<Element = I::Element> + Send + 'static]
    Communicator::alltoall_into_async::<I, O> =>
    fn(&Communicator, &str, I, O, Option<&[usize]>) -> Pending<((I, O), Vec<usize>), (I, O)>
);
function!(
    for[I: Buffer + ?Sized, O: BufferMut<Element = I::Element> + ?Sized, A1: Into<ReduceOptions>]
    Communicator::allreduce_into::<I, O> =>
    fn(&Communicator, &str, &I, &mut O, A1) -> Result<()>
);
function!(
    for[I: Buffer + Send + 'static, O: BufferMut<Element = I::Element> + Send + 'static,
        A1: Into<ReduceOptions>]
    Communicator::allreduce_into_async::<I, O> =>
    fn(&Communicator, &str, I, O, A1) -> Pending<(I, O)>
);
function!(
    for[I: Buffer + ?Sized, O: BufferMut<Element = I::Element> + ?Sized, A1: Into<ReduceOptions>]
    Communicator::reducescatter_into::<I, O> =>
    fn(&Communicator, &str, &I, &mut O, A1) -> Result<()>
);
function!(
    for[I: Buffer + Send + 'static, O: BufferMut<Element = I::Element> + Send + 'static,
        A1: Into<ReduceOptions>]
    Communicator::reducescatter_into_async::<I, O> =>
    fn(&Communicator, &str, I, O, A1) -> Pending<(I, O)>
);
function!(
    for[I: Buffer + ?Sized, O: BufferMut<Element = I::Element> + ?Sized]
    Communicator::gather_into::<I, O> =>
    fn(&Communicator, &str, &I, &mut O, usize) -> Result<Option<Vec<usize>>>
);
function!(
    for[I: Buffer + Send + 'static, O: BufferMut<Element = I::Element> + Send + 'static]
    Communicator::gather_into_async::<I, O> =>
    fn(&Communicator, &str, I, O, usize) -> Pending<((I, O), Option<Vec<usize>>), (I, O)>
);
function!(
    for[I: Buffer + ?Sized, O: BufferMut<Element = I::Element> + ?Sized]
    Communicator::scatter::<I, O> =>
    fn(&Communicator, &str, &I, &mut O, usize) -> Result<()>
);
function!(
    for[I: Buffer + Send + 'static, O: BufferMut<Element = I::Element> + Send + 'static]
    Communicator::scatter_async::<I, O> =>
    fn(&Communicator, &str, I, O, usize) -> Pending<(I, O)>
);
function!(
    for[B: Buffer + ?Sized]
    Communicator::gather::<B> =>
    fn(&Communicator, &str, &B, usize) -> Result<Option<Gathered<B::Owned>>>
);
function!(
    for[B: Buffer + Send + 'static]
    Communicator::gather_async::<B> =>
    fn(&Communicator, &str, B, usize) -> Pending<Option<Gathered<B::Owned>>, B>
);
function!(
    for[B: BufferMut + ?Sized, A1: Into<ReduceOptions>]
    Communicator::reduce::<B> =>
    fn(&Communicator, &str, &mut B, A1, usize) -> Result<()>
);
function!(
    for[B: BufferMut + Send + 'static, A1: Into<ReduceOptions>]
    Communicator::reduce_async::<B> =>
    fn(&Communicator, &str, B, A1, usize) -> Pending<B>
);
function!(
    for[B: BufferMut, A1: Into<ReduceOptions>]
    Communicator::grouped_reduce::<B> =>
    fn(&Communicator, &str, &mut [B], A1, usize) -> Result<()>
);
function!(
    for[B: BufferMut + Send + 'static, A1: Into<ReduceOptions>]
    Communicator::grouped_reduce_async::<B> =>
    fn(&Communicator, &str, Vec<B>, A1, usize) -> Pending<Vec<B>>
);
function!(
    for[B: Buffer + ?Sized]
    Communicator::send::<B> =>
    fn(&Communicator, &B, usize, u64) -> Result<()>
);
function!(
    for[B: Buffer + Send + 'static]
    Communicator::send_async::<B> =>
    fn(&Communicator, B, usize, u64) -> Pending<B>
);
function!(
    for[B: BufferMut + ?Sized, A1: Into<Option<usize>>]
    Communicator::receive::<B> =>
    fn(&Communicator, &mut B, A1, u64) -> Result<usize>
);
function!(
    for[B: BufferMut + Send + 'static, A1: Into<Option<usize>>]
    Communicator::receive_async::<B> =>
    fn(&Communicator, B, A1, u64) -> Pending<(B, usize), B>
);
function!(Communicator::barrier => fn(&Communicator) -> Result<()>);
function!(Communicator::barrier_async => fn(&Communicator) -> Pending<()>);
function!(Communicator::join => fn(&Communicator) -> Result<Joined>);
function!(Communicator::join_async => fn(&Communicator) -> Pending<Joined, ()>);
function!(
    for[A1: IntoIterator<Item = usize>]
    Communicator::process_set =>
    fn(&Communicator, A1) -> Result<Communicator>
);
function!(
    for[A1: IntoIterator<Item = usize>]
    Communicator::process_set_async =>
    fn(&Communicator, A1) -> Pending<Communicator, ()>
);
function!(Communicator::rank => fn(&Communicator) -> usize);
function!(Communicator::size => fn(&Communicator) -> usize);
function!(Communicator::local_rank => fn(&Communicator) -> usize);
function!(Communicator::local_size => fn(&Communicator) -> usize);
function!(Communicator::host_of => fn(&Communicator, usize) -> Option<usize>);
function!(
    for[T, B, A1: FnOnce(&Communicator) -> Pending<T, B>]
    Communicator::run_for::<T, B> =>
    fn(&Communicator, Duration, A1) -> Pending<T, B>
);
function!(Communicator::transport_to => fn(&Communicator, usize) -> Option<Transport>);
function!(
    for[T: Element]
    Communicator::shared_buffer::<T> =>
    fn(&Communicator, usize) -> Result<Shared<T>>
);
function!(Communicator::close => fn(&Communicator) -> Result<()>);
function!(Communicator::abort => fn(&Communicator, &str));
implements!(Communicator: Send + Sync + Unpin + Debug);
