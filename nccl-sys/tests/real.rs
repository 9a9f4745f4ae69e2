//! Checks the declarations against a real NCCL, which needs no GPU. `TEST_NCCL` is a directory with
//! `include/nccl.h` and `lib/libnccl.so.2`, as in NVIDIA's wheel.

#![allow(clippy::undocumented_unsafe_blocks)]

use std::ffi::CStr;
use std::fmt::Write;
use std::mem::offset_of;
use std::path::PathBuf;
use std::process::Command;

use nccl_sys::*;

fn directory() -> Option<PathBuf> {
    let directory = std::env::var_os("TEST_NCCL").map(PathBuf::from);
    if directory.is_none() {
        assert!(std::env::var_os("TEST_NO_SKIPS").is_none(), "TEST_NCCL is not set");
        // The harness hides what a passing test prints with `eprintln!`, but not a direct write.
        let test = std::thread::current().name().unwrap_or_default().to_owned();
        let line = format!("{test}: skipped: TEST_NCCL is not set\n");
        std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes()).unwrap();
    }
    directory
}

/// A Rust type as C++ spells it.
fn spell(rust: &str) -> String {
    match rust.rsplit("::").next().unwrap() {
        _ if rust.starts_with('*') => "Pointer".to_owned(),
        "usize" => "size_t".to_owned(),
        "i32" => "int".to_owned(),
        name => name.to_owned(),
    }
}

/// An assertion that the header's function has the same arguments and result. It does not compare
/// what pointers point to.
fn signature<F>(name: &str, _: F) -> String {
    let (arguments, result) =
        std::any::type_name::<F>().split_once('(').unwrap().1.split_once(") -> ").unwrap();
    let arguments: Vec<_> =
        arguments.split(", ").filter(|argument| !argument.is_empty()).map(spell).collect();
    format!(
        "std::is_same_v<decltype(erase({name})), {} (*)({})>",
        spell(result),
        arguments.join(", ")
    )
}

#[test]
fn constants_layouts_and_signatures_are_those_of_the_header() {
    let Some(directory) = directory() else { return };
    let nccl = unsafe { Library::open(directory.join("lib/libnccl.so.2")) }.unwrap();
    let mut facts = vec![
        format!("NCCL_VERSION_CODE == {}", nccl.version().0),
        format!("sizeof(ncclUniqueId) == {}", size_of::<ncclUniqueId>()),
        format!("sizeof(ncclResult_t) == {}", size_of::<ncclResult_t>()),
        format!(
            "offsetof(ncclConfig_t, trafficClass) + sizeof(int) == {}",
            size_of::<ncclConfig_t>()
        ),
    ];
    macro_rules! each {
        ($($name:ident)+ => $fact:ident) => { $(facts.push($fact!($name));)+ };
    }
    macro_rules! constant {
        ($name:ident) => {
            format!("{} == {}", stringify!($name), $name.0)
        };
    }
    macro_rules! offset {
        ($name:ident) => {
            format!(
                "offsetof(ncclConfig_t, {}) == {}",
                stringify!($name),
                offset_of!(ncclConfig_t, $name)
            )
        };
    }
    macro_rules! default {
        ($name:ident) => {
            format!("initial.{} == {}LL", stringify!($name), ncclConfig_t::default().$name)
        };
    }
    macro_rules! function {
        ($name:ident) => {
            signature(stringify!($name), nccl.$name)
        };
    }
    each!(ncclSuccess ncclUnhandledCudaError ncclSystemError ncclInternalError ncclInvalidArgument
        ncclInvalidUsage ncclRemoteError ncclInProgress ncclInt8 ncclUint8 ncclInt32 ncclUint32 ncclInt64
        ncclUint64 ncclFloat16 ncclFloat32 ncclFloat64 ncclBfloat16 ncclSum ncclProd ncclMax ncclMin
        ncclAvg => constant);
    each!(size magic version blocking cgaClusterSize minCTAs maxCTAs netName splitShare trafficClass => offset);
    each!(magic blocking cgaClusterSize minCTAs maxCTAs splitShare trafficClass => default);
    each!(ncclGetErrorString ncclGetLastError ncclGetUniqueId ncclCommInitRankConfig ncclCommGetAsyncError
        ncclCommCount ncclCommFinalize ncclCommDestroy ncclCommAbort ncclGroupStart ncclGroupEnd ncclAllReduce
        ncclReduceScatter ncclReduce ncclAllGather ncclBroadcast ncclSend ncclRecv => function);

    let mut source = "#include <cstddef>
        #include <type_traits>
        typedef struct CUstream_st* cudaStream_t;
        typedef struct CUevent_st* cudaEvent_t;
        #include <nccl.h>
        struct Pointer;
        template <class T> using Erased = std::conditional_t<std::is_pointer_v<T>, Pointer, T>;
        template <class R, class... A> auto erase(R (*)(A...)) -> Erased<R> (*)(Erased<A>...);
        constexpr ncclConfig_t initial = NCCL_CONFIG_INITIALIZER;\n"
        .to_owned();
    facts.iter().for_each(|fact| writeln!(source, "static_assert({fact});").unwrap());

    // Of CUDA's headers, NCCL's needs only the types of a stream and an event.
    let scratch = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join("nccl-header");
    std::fs::create_dir_all(&scratch).unwrap();
    for header in ["cuda_runtime.h", "cuda_fp16.h"] {
        std::fs::write(scratch.join(header), "").unwrap();
    }
    std::fs::write(scratch.join("facts.cpp"), source).unwrap();
    let mut compiler = Command::new("c++");
    compiler
        .args(["-std=c++17", "-fsyntax-only", "-I.", "facts.cpp", "-I"])
        .arg(directory.join("include"));
    assert!(compiler.current_dir(&scratch).status().unwrap().success());
}

#[test]
fn the_library_loads_and_answers_without_a_driver() {
    let Some(directory) = directory() else { return };
    unsafe {
        let nccl = Library::open(directory.join("lib/libnccl.so.2")).unwrap();
        assert!(nccl.version() >= Version::OLDEST);
        assert_eq!([(nccl.ncclGroupStart)(), (nccl.ncclGroupEnd)()], [ncclSuccess; 2]);
        assert_eq!((nccl.ncclGroupEnd)(), ncclInvalidUsage);
        let text = CStr::from_ptr((nccl.ncclGetErrorString)(ncclRemoteError));
        assert!(text.to_str().unwrap().contains("remote process"));
    }
}

#[test]
fn another_library_is_refused() {
    let error = unsafe { Library::open("libm.so.6") }.unwrap_err();
    assert!(error.to_string().contains("ncclGetVersion"), "{error}");
}
