//! cri-tools' validation suite. docs/kubernetes.md gives the reason for each known failure.

use std::fs;
use std::time::Duration;

use runxc_tests::{Containerd, Run, Runtime, Value, missing, on_both, prepared};

use super::registry;

const LIMIT: Duration = Duration::from_secs(7200);
/// The first two never reach the runtime, and this containerd has AppArmor turned off.
const LEFT_OUT: &str = "benchmark|Image Manager|AppArmor";
const KNOWN_FAILURES: &str = include_str!("critest.failures");

on_both!(
    #[ignore = "long"]
    only_the_known_tests_fail
);

fn only_the_known_tests_fail(runtime: Runtime) {
    let is_new = Containerd::is_version_2();
    let program = prepared("kubernetes").join(if is_new {
        "critest-v1.34.0"
    } else {
        "critest-v1.26.1"
    });
    if !program.exists() {
        missing!("critest is built with Go, which is not installed");
    }
    let name = runtime.name();
    let mut node = Containerd::start_with(|settings| {
        let [cri, images] = Containerd::cri_tables();
        let (mirror, table) = (
            registry::MIRROR,
            if is_new {
                format!("[{images}]\n")
            } else {
                String::new()
            },
        );
        format!("{settings}{table}{mirror}\n[{cri}.containerd]\ndefault_runtime_name = {name:?}")
    });
    node.set_runxc_settings("seccomp = 'on'");
    registry::serve(&node);
    let report = prepared("kubernetes").join(format!("critest-{name}.json"));
    let _ = fs::remove_file(&report);
    let mut critest = node.network.command(program.to_str().unwrap());
    critest.arg(format!(
        "--runtime-endpoint=unix://{}",
        node.path("socket").display()
    ));
    critest.args([
        "--ginkgo.no-color",
        "--ginkgo.timeout=2h",
        "--ginkgo.skip",
        LEFT_OUT,
    ]);
    critest.args([
        "--ginkgo.focus",
        &std::env::var("RUNXC_CRITEST_FOCUS").unwrap_or_default(),
    ]);
    let output = critest
        .arg("--ginkgo.json-report")
        .arg(&report)
        .run_within(LIMIT);
    let report = fs::read(report).unwrap_or_else(|_| panic!("{output}"));
    let report: Value = serde_json::from_slice(&report).unwrap();

    let specs = report[0]["SpecReports"].as_array().unwrap().iter();
    let specs = specs.filter(|spec| spec["LeafNodeType"] == "It" && spec["State"] != "skipped");
    let (passed, failed): (Vec<_>, Vec<_>) = specs.partition(|spec| spec["State"] == "passed");
    println!(
        "critest on {name}: {} of {}",
        passed.len(),
        passed.len() + failed.len()
    );
    let is_known = |spec: &&Value| {
        let text = spec["LeafNodeText"].as_str().unwrap();
        runtime == Runtime::Runxc && KNOWN_FAILURES.lines().any(|part| text.contains(part))
    };
    let unknown = failed.into_iter().filter(|spec| !is_known(spec));
    let unknown =
        unknown.map(|spec| format!("{}: {}", spec["LeafNodeText"], spec["Failure"]["Message"]));
    let unknown = Vec::from_iter(unknown).join("\n");
    assert!(unknown.is_empty(), "{unknown}\n{output}");
    let least = match runtime {
        _ if std::env::var_os("RUNXC_CRITEST_FOCUS").is_some() => 1,
        Runtime::Runxc if is_new => 85,
        Runtime::Runxc => 64,
        Runtime::Runc => 72,
    };
    assert!(passed.len() >= least, "{} pass\n{output}", passed.len());
}
