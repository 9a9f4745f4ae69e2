//! The items at the root of the crate, except for `Communicator`.

use std::fmt::{Debug, Display};
use std::future::Future;
use std::hash::Hash;
use std::ops::{Deref, DerefMut};
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use ringfuse::{
    Buffer, BufferMut, Communicator, Compression, Config, Divisor, Element, Error, ErrorKind,
    Foreign, Gathered, Invitation, Joined, Pending, ReduceOp, ReduceOptions, Result, Shaped,
    Shared, Stats, Transport, UNNAMED, bf16, f16, init, launch,
};

const _: &str = UNNAMED;
function!(init => fn() -> Result<Communicator>);
function!(
    for[T: Send, E: From<Error> + Send, A1: Fn(Communicator) -> Result<T, E> + Sync]
    launch::<T, E> =>
    fn(usize, A1) -> Result<Vec<T>, E>
);

// Buffer
implements!(for[T: Buffer + ?Sized] T::Element: Element);
implements!(for[T: Buffer + ?Sized] T::Owned: Send + 'static);
implements!(for[T: Element] Foreign<T>: Buffer<Element = T, Owned = Vec<T>>);
implements!(for[B: Buffer] Shaped<B>: Buffer<Element = B::Element, Owned = B::Owned>);
implements!(for[T: Element] Shared<T>: Buffer<Element = T, Owned = Vec<T>>);
implements!(for[T: Element] [T]: Buffer<Element = T, Owned = Vec<T>>);
implements!(for[T: Element] Vec<T>: Buffer<Element = T, Owned = Vec<T>>);
implements!(for[T: Element] Box<[T]>: Buffer<Element = T, Owned = Vec<T>>);
implements!(for[T: Element, const N: usize] [T; N]: Buffer<Element = T, Owned = Vec<T>>);
implements!(for[B: Buffer + ?Sized] &B: Buffer<Element = B::Element, Owned = B::Owned>);
implements!(for[B: Buffer + ?Sized] &mut B: Buffer<Element = B::Element, Owned = B::Owned>);

// BufferMut
implements!(for[T: BufferMut + ?Sized] T: Buffer);
implements!(for[T: Element] [T]: BufferMut);
implements!(for[T: Element] Vec<T>: BufferMut);
implements!(for[T: Element] Box<[T]>: BufferMut);
implements!(for[T: Element, const N: usize] [T; N]: BufferMut);
implements!(for[T: Element] Foreign<T>: BufferMut);
implements!(for[T: Element] Shared<T>: BufferMut);
implements!(for[B: BufferMut] Shaped<B>: BufferMut);
implements!(for[B: BufferMut + ?Sized] &mut B: BufferMut);

// Compression
variants!(Compression: None, F16, Bf16);
implements!(
    Compression:
    Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + Default + PartialEq
        + Eq + Hash
);

// Config
function!(Config::new => fn() -> Config);
function!(Config::transport => fn(Config, Transport) -> Config);
function!(Config::fusion_threshold => fn(Config, usize) -> Config);
function!(Config::start_timeout => fn(Config, Duration) -> Config);
function!(Config::peer_timeout => fn(Config, Duration) -> Config);
function!(Config::stall_warning => fn(Config, Duration) -> Config);
function!(Config::stall_timeout => fn(Config, Duration) -> Config);
function!(for[A1: Into<String>] Config::coordinator => fn(Config, A1) -> Config);
function!(for[A1: Into<String>] Config::interface => fn(Config, A1) -> Config);
function!(for[A1: Into<String>] Config::secret => fn(Config, A1) -> Config);
function!(Config::rank => fn(Config, usize) -> Config);
function!(Config::size => fn(Config, usize) -> Config);
function!(for[A1: Into<String>] Config::job => fn(Config, A1) -> Config);
function!(Config::min_ranks => fn(Config, usize) -> Config);
function!(for[A1: Into<PathBuf>] Config::timeline => fn(Config, A1) -> Config);
function!(for[A1: Into<PathBuf>] Config::nccl_library => fn(Config, A1) -> Config);
function!(Config::send_buffer => fn(Config, usize) -> Config);
function!(Config::init_elastic => fn(&Config) -> Result<ringfuse::elastic::Job>);
function!(Config::invite => fn(&Config) -> Result<Invitation>);
function!(Config::init => fn(&Config) -> Result<Communicator>);
function!(
    for[T: Send, E: From<Error> + Send, A1: Fn(Communicator) -> Result<T, E> + Sync]
    Config::launch::<T, E> =>
    fn(&Config, usize, A1) -> Result<Vec<T>, E>
);
implements!(Config: Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Debug + Default);

// Divisor
variants!(Divisor: Size, Active);
implements!(
    Divisor:
    Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + Default + PartialEq
        + Eq + Hash
);

// Element
implements!(for[T: Element] T: Copy + Send + Sync + bytemuck::Pod + 'static);
same_type!(f16, half::f16);
same_type!(bf16, half::bf16);
implements!(f16: Element);
implements!(bf16: Element);
implements!(f32: Element);
implements!(f64: Element);
implements!(i8: Element);
implements!(i16: Element);
implements!(i32: Element);
implements!(i64: Element);
implements!(u8: Element);
implements!(u16: Element);
implements!(u32: Element);
implements!(u64: Element);

// Error
function!(Error::kind => fn(&Error) -> ErrorKind);
function!(Error::is_about_members => fn(&Error) -> bool);
implements!(
    Error:
    Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + PartialEq + Eq + Display + Debug
        + std::error::Error
);

// ErrorKind
variants!(
    ErrorKind:
    InvalidArgument, Mismatch, Joined, PeerExited, Closed, Config, Startup, PeerLost, Stalled,
        System, Device, Checkpoint, Superseded
);
implements!(
    ErrorKind:
    Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq + Eq + Hash
);

// Foreign
function!(
    for[T: Element, A1: Send + 'static]
    Foreign::<T>::new =>
    unsafe fn(*mut T, usize, A1) -> Foreign<T>
);
implements!(for[T] Foreign<T>: Unpin + Debug);
implements!(for[T: Element] Foreign<T>: Send);

// Gathered
function!(for[O] Gathered::<O>::counts => fn(&Gathered<O>) -> &[usize]);
function!(for[O] Gathered::<O>::shape => fn(&Gathered<O>) -> &[usize]);
function!(for[O] Gathered::<O>::get_ref => fn(&Gathered<O>) -> &O);
function!(for[O] Gathered::<O>::into_inner => fn(Gathered<O>) -> O);
function!(for[T] Gathered::<Vec<T>>::as_slice => fn(&Gathered<Vec<T>>) -> &[T]);
implements!(for[O: Send] Gathered<O>: Send);
implements!(for[O: Sync] Gathered<O>: Sync);
implements!(for[O: Unpin] Gathered<O>: Unpin);
implements!(for[O: UnwindSafe] Gathered<O>: UnwindSafe);
implements!(for[O: RefUnwindSafe] Gathered<O>: RefUnwindSafe);
implements!(for[O: Clone] Gathered<O>: Clone);
implements!(for[O: Debug] Gathered<O>: Debug);
implements!(for[O: PartialEq] Gathered<O>: PartialEq);

// Invitation
function!(Invitation::coordinator => fn(&Invitation) -> &str);
function!(Invitation::secret => fn(&Invitation) -> &str);
implements!(Invitation: Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Debug);

// Joined
function!(Joined::last_rank => fn(&Joined) -> usize);
implements!(
    Joined: Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Debug + PartialEq + Eq
);

// Pending
same_type!(Pending<u8>, Pending<u8, u8>);
function!(for[T, B] Pending::<T, B>::is_done => fn(&Pending<T, B>) -> bool);
function!(for[T, B] Pending::<T, B>::wait => fn(Pending<T, B>) -> Result<T>);
function!(for[T, B] Pending::<T, B>::wait_or_recover => fn(Pending<T, B>) -> Result<T, (Error, B)>);
function!(
    for[T, B]
    Pending::<T, B>::wait_timeout =>
    fn(Pending<T, B>, Duration) -> Result<Result<T>, Pending<T, B>>
);
implements!(for[T, B: Send] Pending<T, B>: Send + Sync);
implements!(
    for[T, B] Pending<T, B>: Unpin + Future<Output = std::result::Result<T, Error>> + Debug
);

// ReduceOp
variants!(ReduceOp: Sum, Average, Min, Max, Product, Adasum, BitAnd, BitOr, BitXor);
implements!(
    ReduceOp:
    Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq + Eq + Hash
);
implements!(ReduceOptions: From<ReduceOp>);

// ReduceOptions
const fn reduce_options_new(op: ReduceOp) -> ReduceOptions {
    ReduceOptions::new(op)
}

const fn reduce_options_prescale(this: ReduceOptions, prescale: f64) -> ReduceOptions {
    ReduceOptions::prescale(this, prescale)
}

const fn reduce_options_postscale(this: ReduceOptions, postscale: f64) -> ReduceOptions {
    ReduceOptions::postscale(this, postscale)
}

const fn reduce_options_compression(
    this: ReduceOptions,
    compression: Compression,
) -> ReduceOptions {
    ReduceOptions::compression(this, compression)
}

const fn reduce_options_divisor(this: ReduceOptions, divisor: Divisor) -> ReduceOptions {
    ReduceOptions::divisor(this, divisor)
}

implements!(
    ReduceOptions:
    Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq
);

// Result
same_type!(Result<u8>, std::result::Result<u8, Error>);
same_type!(Result<u8, u16>, std::result::Result<u8, u16>);

// Shaped
function!(for[B, A1: AsRef<[usize]>] Shaped::<B>::new => fn(B, A1) -> Shaped<B>);
function!(for[B] Shaped::<B>::shape => fn(&Shaped<B>) -> &[usize]);
function!(for[B] Shaped::<B>::get_ref => fn(&Shaped<B>) -> &B);
function!(for[B] Shaped::<B>::get_mut => fn(&mut Shaped<B>) -> &mut B);
function!(for[B] Shaped::<B>::into_inner => fn(Shaped<B>) -> B);
function!(for[T] Shaped::<Vec<T>>::as_slice => fn(&Shaped<Vec<T>>) -> &[T]);
implements!(for[B: Send] Shaped<B>: Send);
implements!(for[B: Sync] Shaped<B>: Sync);
implements!(for[B: Unpin] Shaped<B>: Unpin);
implements!(for[B: UnwindSafe] Shaped<B>: UnwindSafe);
implements!(for[B: RefUnwindSafe] Shaped<B>: RefUnwindSafe);
implements!(for[B: Clone] Shaped<B>: Clone);
implements!(for[B: Debug] Shaped<B>: Debug);
implements!(for[B: PartialEq] Shaped<B>: PartialEq);

// Shared
implements!(for[T: Send] Shared<T>: Send);
implements!(for[T: Sync] Shared<T>: Sync);
implements!(for[T: Unpin] Shared<T>: Unpin);
implements!(for[T: Element] Shared<T>: Deref<Target = [T]> + DerefMut);
implements!(for[T: Element + Debug] Shared<T>: Debug);

// Stats
function!(Stats::operations => fn(&Stats) -> u64);
function!(Stats::bytes => fn(&Stats) -> u64);
function!(Stats::batches => fn(&Stats) -> u64);
function!(Stats::batch_sizes => fn(&Stats) -> Vec<(u64, u64)>);
function!(Stats::transfer_time => fn(&Stats) -> Duration);
function!(Stats::fallbacks => fn(&Stats) -> u64);
function!(Stats::elapsed => fn(&Stats) -> Duration);
function!(Stats::compute_time => fn(&Stats) -> Duration);
function!(Stats::wait_time => fn(&Stats) -> Duration);
function!(Stats::waited_for => fn(&Stats) -> &[Duration]);
function!(Stats::since => fn(&Stats, &Stats) -> Stats);
implements!(
    Stats: Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Debug + PartialEq + Eq
);

// Transport
variants!(Transport: Auto, Shm, Tcp, Mpi);
implements!(
    Transport:
    Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + Default + PartialEq
        + Eq + Hash + FromStr<Err = Error> + Display
);
