//! Every public Rust item of the release. Nothing here runs: the check is that it compiles.
//!
//! The listing names items only by their public paths, so an item may move to another module or
//! crate as long as it is re-exported. All public traits are sealed and no struct has a public
//! field, so there are no implementations or fields to list.
//!
//! A `const fn`, and a function that returns `impl Trait`, is listed as a function that calls it.
#![allow(dead_code, reason = "the items only have to compile")]
#![allow(
    clippy::extra_unused_lifetimes,
    clippy::implied_bounds_in_impls,
    clippy::type_complexity,
    reason = "the listing spells out all that the release has"
)]

/// `function!(for[GENERICS] PATH => fn(ARGUMENTS) -> RESULT)` checks that the function has exactly
/// this signature for all types within these bounds. `A1` and `A2` stand for `impl Trait` arguments.
macro_rules! function {
    (for[$($generics:tt)*] $function:expr => $signature:ty) => {
        const _: () = {
            fn check<$($generics)*>() {
                let _: $signature = $function;
            }
        };
    };
    ($($rest:tt)+) => { function!(for[] $($rest)+); };
}

/// `implements!(for[GENERICS] TYPE: TRAITS)` checks that the type implements the traits.
macro_rules! implements {
    (for[$($generics:tt)*] $type:ty: $($traits:tt)+) => {
        const _: () = {
            fn check<$($generics)*>(value: Box<$type>) -> Box<impl ?Sized + $($traits)+> {
                value
            }
        };
    };
    ($($rest:tt)+) => { implements!(for[] $($rest)+); };
}

/// Checks that an enum has these variants, and that `as usize` numbers them in this order.
macro_rules! variants {
    ($enum:ident: $($variant:ident),+) => {
        const _: () = {
            let (variants, mut index) = ([$($enum::$variant),+], 0);
            while index < variants.len() {
                assert!(variants[index] as usize == index, "add new variants at the end");
                index += 1;
            }
        };
    };
}

macro_rules! same_type {
    ($first:ty, $second:ty) => {
        const _: fn($first) -> $second = |value| value;
    };
}

#[cfg(feature = "candle")]
mod candle;
mod communicator;
#[cfg(feature = "cuda")]
mod cuda;
mod elastic;
mod root;
mod training;
