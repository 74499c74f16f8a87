//! `abom scan`

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

const CODE_ADDRESS: u64 = 0x40_0fd0;
const READ_EXECUTE: u32 = 5;
const GETPID: &[u8] = b"\xb8\x27\0\0\0\x0f\x05\xc3\x90\x90";

/// A program of one segment, with these `p_flags`.
pub fn elf_with(code: &[u8], flags: u32) -> Vec<u8> {
    let len = code.len() as u64;
    let header = [0x1_003e_0002, CODE_ADDRESS, 64, 0, 0x38_0040_0000_0000, 1];
    let segment = [
        1 | u64::from(flags) << 32,
        120,
        CODE_ADDRESS,
        0,
        len,
        len,
        1,
    ];
    let words = header.iter().chain(&segment);
    let words: Vec<_> = words.flat_map(|word| word.to_le_bytes()).collect();
    [b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0", &words[..], code].concat()
}

/// Whether it succeeded, its output and its errors.
fn scan(path: &Path, flags: &[&str]) -> (bool, String, String) {
    let mut abom = Command::new(env!("CARGO_BIN_EXE_abom"));
    let output = abom.arg("scan").arg(path).args(flags).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    let succeeded = output.status.success();
    (succeeded, text(output.stdout), text(output.stderr))
}

fn scan_bytes(bytes: &[u8], flags: &[&str]) -> (bool, String, String) {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    scan(file.path(), flags)
}

#[test]
fn gives_a_verdict_on_each_site() {
    let mut code = GETPID.to_vec();
    code.extend(b"\x48\xc7\xc0\x0f\0\0\0\x0f\x05\x90\x90\x90");
    code.extend(b"\x31\xc0\x0f\x05\x90\xf4");
    code.resize(0x2d, 0x90);
    code.extend(b"\x0f\x05\x90\x90\x90\x0f\x05");
    let file = elf_with(&code, READ_EXECUTE);

    let report: Value = serde_json::from_str(&scan_bytes(&file, &["--json"]).1).unwrap();
    let sites = report["files"][0]["sites"].as_array().unwrap().iter();
    let sites = sites.map(|site| json!([site["number"], site["reason"], site["instruction"]]));
    let expected = json!([
        [39, null, null],
        [15, "never_returns", null],
        [0, "unmovable_instruction", "hlt"],
        [null, "crosses_page", null],
        [null, "end_of_code", null],
    ]);
    assert_eq!(Value::from_iter(sites), expected);

    let (succeeded, text, _) = scan_bytes(&file, &[]);
    assert!(succeeded && text.contains("0x00400fd5  call 39   patchable\n"));
    assert!(text.contains("cannot be moved: hlt\n"), "{text}");
    assert!(text.ends_with("1 of 5 sites patchable, in 1 file\n"));
}

#[test]
fn writable_code_is_left_alone() {
    let (_, text, _) = scan_bytes(&elf_with(GETPID, 7), &[]);
    assert!(text.contains("the segment is writable"), "{text}");
}

#[test]
fn bad_files_get_a_clear_error() {
    let file = elf_with(GETPID, READ_EXECUTE);
    let libc = crate::real_binaries().pop().unwrap();
    let mut for_arm = file.clone();
    for_arm[18] = 183;
    let cases: [(&[u8], &str); 7] = [
        (b"", "not an ELF file"),
        (b"#!/bin/sh\n", "not an ELF file"),
        (&for_arm, "not an x86-64 program"),
        (&file[..4], "cut short"),
        (&file[..100], "cut short"),
        (&file[..file.len() - 1], "cut short"),
        (&libc[..libc.len() - 1], "cut short"),
    ];
    for (bytes, message) in cases {
        let (succeeded, out, error) = scan_bytes(bytes, &[]);
        assert!(
            !succeeded && out.is_empty() && error.contains(message),
            "{error}"
        );
    }
    let missing = scan(Path::new("/no/such"), &[]).2;
    assert!(missing.starts_with("abom: /no/such: No such file"));
    assert!(
        scan(Path::new("/dev/zero"), &[])
            .2
            .contains("not a regular")
    );
}

#[test]
fn a_directory_is_searched_past_other_and_damaged_files() {
    let dir = tempfile::tempdir().unwrap();
    let at = |name| dir.path().join(name);
    let file = elf_with(GETPID, READ_EXECUTE);
    fs::create_dir(at("sub")).unwrap();
    fs::write(at("sub/program"), &file).unwrap();
    fs::write(at("notes"), "text").unwrap();
    std::os::unix::fs::symlink(".", at("loop")).unwrap();
    let (succeeded, text, _) = scan(dir.path(), &[]);
    assert!(succeeded && text.ends_with("1 of 1 sites patchable, in 1 file\n"));

    fs::write(at("damaged"), &file[..100]).unwrap();
    let (succeeded, text, error) = scan(dir.path(), &["--json"]);
    let report: Value = serde_json::from_str(&text).unwrap();
    assert!(!succeeded && error.contains("damaged: the file is cut short"));
    assert_eq!(report["patchable"], 1);
    assert_eq!(report["errors"][0]["path"], json!(at("damaged")));
}
