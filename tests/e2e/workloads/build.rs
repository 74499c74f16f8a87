//! A compiler's products are the same, byte for byte, as outside.

use runxc_tests::workloads::GccBuild;
use runxc_tests::{Container, Runtime, on_both};

on_both!(
    #[ignore = "long"]
    gcc
);

fn gcc(runtime: Runtime) {
    let script = format!(
        "{}\nprintf '#ifdef A\\nkept\\n#else\\ncut\\n#endif\\n' | /build/unifdef -DA || [ $? = 1 ]",
        GccBuild::COMMAND
    );
    let build = GccBuild::new(Container::system().runtime(runtime).cpus(2).sh(&script));
    assert_eq!(build.0.run().ok(), "kept");
    build.check();
}
