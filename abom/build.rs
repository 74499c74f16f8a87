//! Compiles the C core, which the guest kernel compiles too.

fn main() {
    println!("cargo::rerun-if-changed=core");
    let mut build = cc::Build::new();
    build.files(["core/decode.c", "core/site.c"]);
    if std::env::var_os("CARGO_CFG_DEBUG_ASSERTIONS").is_some() {
        // Undefined behaviour then fails the tests.
        build.flag("-fsanitize=undefined");
        build.flag("-fsanitize-undefined-trap-on-error");
    }
    // xtask sets this when it builds the fuzz targets.
    if std::env::var_os("RUNXC_INSTRUMENT").is_some() {
        build.flag("-fsanitize-coverage=trace-pc");
        let mut counters = cc::Build::new();
        let objects = counters.file("tests/coverage.c").compile_intermediates();
        build.objects(objects);
    }
    build.compile("abom_core");
}
