//! Stands in for libcuda and libnccl, so that the product's real calls run without a GPU.
//!
//! It is as unkind as the documentation of CUDA and NCCL allows: streams run late and at random,
//! fresh and freed memory is poison, and whatever may block does. Where the real libraries would
//! hang or corrupt memory, it prints why and ends the process with status 86.
#![allow(non_snake_case, clippy::missing_safety_doc)]

mod arithmetic;
mod comm;
mod controls;
mod driver;
mod group;
mod hub;
mod kernels;
mod memory;
mod nccl;
mod stream;
