//! `include_dir!` does not notice a file that is added to the directory.

fn main() {
    println!("cargo::rerun-if-changed=../../xlibos-patches");
    println!("cargo::rerun-if-changed=../../abom/core");
}
