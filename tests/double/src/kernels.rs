//! Modules and launches. A kernel is the product's CUDA source, compiled in `kernels.cpp`.

use std::ffi::{CStr, c_char, c_void};

use half::f16;

use crate::controls::{count, require};
use crate::memory;
use crate::stream::{
    Stream, count_call, current_device, lock_driver, synchronise_device, synchronise_peers,
};

unsafe extern "C" {
    fn find_kernel(name: *const c_char) -> usize;
    safe fn parameter_bytes() -> usize;
    fn run_kernel(kernel: usize, parameter: *const u8, blocks: u32, threads: u32, device: i32);
}

struct Module {
    ptx: String,
    device: usize,
}

struct Function {
    kernel: usize,
    device: usize,
}

#[unsafe(no_mangle)]
extern "C" fn f16_to_float(bits: u16) -> f32 {
    f16::from_bits(bits).to_f32()
}

#[unsafe(no_mangle)]
extern "C" fn float_to_f16(value: f32) -> u16 {
    f16::from_f32(value).to_bits()
}

#[unsafe(no_mangle)]
extern "C" fn check_kernel_access(address: usize, bytes: usize, device: i32) {
    memory::access(address, bytes, device as usize);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleLoadData(module: *mut *mut Module, image: *const c_char) -> u32 {
    synchronise_device("cuModuleLoadData");
    let ptx = unsafe { CStr::from_ptr(image) }.to_str().unwrap().to_owned();
    unsafe { *module = Box::into_raw(Box::new(Module { ptx, device: current_device() })) };
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleUnload(module: *mut Module) -> u32 {
    synchronise_peers("cuModuleUnload");
    drop(unsafe { Box::from_raw(module) });
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleGetFunction(
    function: *mut &Function,
    module: &Module,
    name: *const c_char,
) -> u32 {
    const NOT_FOUND: u32 = 500;
    synchronise_peers("cuModuleGetFunction");
    let entry = format!(".entry {}(", unsafe { CStr::from_ptr(name) }.to_str().unwrap());
    let kernel = unsafe { find_kernel(name) };
    if kernel == 0 || !module.ptx.contains(&entry) {
        return NOT_FOUND;
    }
    unsafe { *function = Box::leak(Box::new(Function { kernel, device: module.device })) };
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuLaunchKernel(
    &Function { kernel, device }: &Function,
    blocks: u32,
    grid_y: u32,
    grid_z: u32,
    threads: u32,
    block_y: u32,
    block_z: u32,
    _shared_bytes: u32,
    stream: usize,
    parameters: *const *const u8,
    _extra: *const c_void,
) -> u32 {
    let stream = Stream::of(stream);
    require(
        stream.device == device && current_device() == device,
        "a kernel is launched on another device",
    );
    require(blocks > 0 && [grid_y, grid_z, block_y, block_z] == [1; 4], "a launch has a bad shape");
    let parameter = unsafe { std::slice::from_raw_parts(*parameters, parameter_bytes()) }.to_vec();
    count_call();
    stream.queue_or_capture(move |stream| {
        let (_driver, parameter) = (lock_driver(), parameter.clone());
        count("kernels");
        let has_run = stream.count_kernel();
        stream.push(move || {
            unsafe { run_kernel(kernel, parameter.as_ptr(), blocks, threads, device as i32) };
            has_run();
        });
    });
    0
}
