fn main() {
    println!("cargo::rerun-if-changed=kernels.cpp");
    println!("cargo::rerun-if-changed=kernels.cu");
    cc::Build::new()
        .cpp(true)
        .cpp_link_stdlib(None)
        .std("c++17")
        .opt_level(2)
        .file("kernels.cpp")
        .flags(["-fno-exceptions", "-fno-strict-aliasing", "-ffp-contract=off"])
        .flags(["-Wno-unknown-pragmas", "-Wno-maybe-uninitialized"])
        // A GPU faults on a misaligned access, and a processor would not.
        .flags(["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"])
        .compile("kernels");
}
