//! Stands in for libcuda and libnccl, so that the product's real calls run without a GPU.
//!
//! The double behaves as badly as the documentation of CUDA and NCCL allows. Streams run after random
//! delays, new and freed memory is filled with a poison byte, and every call that may block does block.
//! Where the real libraries would hang or corrupt memory, the double prints the reason and ends the
//! process with status 86.
#![allow(non_snake_case, clippy::missing_safety_doc)]

mod arithmetic;
mod capture;
mod comm;
mod controls;
mod driver;
mod group;
mod kernels;
mod memory;
mod nccl;
mod releases;
mod server;
mod stream;
