//! Reduces values as NCCL does. Each step rounds to the element type, and a minimum or maximum ignores NaN.

use bytemuck::{Pod, bytes_of, pod_read_unaligned};
use half::{bf16, f16};

use crate::controls::violation;

pub fn size_of_type(dtype: u32) -> usize {
    let size = [1, 1, 4, 4, 8, 8, 2, 4, 8, 2].get(dtype as usize).copied();
    size.unwrap_or_else(|| violation("NCCL has no such type"))
}

pub fn reduce(total: &mut [u8], values: &[u8], dtype: u32, op: u32) {
    macro_rules! typed {
        ($type:ty, $add:expr, $multiply:expr) => {
            match op {
                0 => combine::<$type>(total, values, $add),
                1 => combine::<$type>(total, values, $multiply),
                2 => combine(total, values, <$type>::max),
                3 => combine(total, values, <$type>::min),
                _ => violation("the double lacks this reduction"),
            }
        };
        (integer $type:ty) => {
            typed!($type, <$type>::wrapping_add, <$type>::wrapping_mul)
        };
        (float $type:ty) => {
            typed!($type, |a, b| a + b, |a, b| a * b)
        };
    }
    match dtype {
        0 => typed!(integer i8),
        1 => typed!(integer u8),
        2 => typed!(integer i32),
        3 => typed!(integer u32),
        4 => typed!(integer i64),
        5 => typed!(integer u64),
        6 => typed!(float f16),
        7 => typed!(float f32),
        8 => typed!(float f64),
        _ => typed!(float bf16),
    }
}

fn combine<T: Pod>(total: &mut [u8], values: &[u8], f: impl Fn(T, T) -> T) {
    for (a, b) in total.chunks_exact_mut(size_of::<T>()).zip(values.chunks_exact(size_of::<T>())) {
        a.copy_from_slice(bytes_of(&f(pod_read_unaligned(a), pod_read_unaligned(b))));
    }
}
