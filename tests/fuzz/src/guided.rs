//! Hands a target to libFuzzer, which keeps and mutates the inputs that reach new code.

use std::cell::Cell;
use std::ffi::{CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{env, process, slice};

use libfuzzer_sys as _;

use crate::{Input, setting};

/// With fewer, coverage would have little to guide.
const MIN_RUNS: u64 = 300;

type Case<'a> = &'a mut dyn FnMut(&mut Input);

thread_local! {
    static CASE: Cell<*mut ()> = const { Cell::new(std::ptr::null_mut()) };
}

unsafe extern "C" {
    fn LLVMFuzzerRunDriver(
        count: *mut c_int,
        arguments: *mut *const *const c_char,
        callback: extern "C" fn(*const u8, usize) -> c_int,
    ) -> c_int;
}

/// It ends the process. The corpus, and any input that fails, go in the directory RUNXC_FUZZ_CORPUS.
pub fn run(cases: u64, mut case: Case) {
    let corpus = env::var("RUNXC_FUZZ_CORPUS").expect("RUNXC_FUZZ_CORPUS");
    let seconds = setting("RUNXC_FUZZ_SECONDS");
    let arguments = [
        "fuzz".to_owned(),
        // To libFuzzer, 0 means any.
        format!("-seed={}", setting("RUNXC_FUZZ_SEED").unwrap_or(0) + 1),
        match seconds {
            Some(seconds) => format!("-max_total_time={seconds}"),
            None => format!("-runs={}", cases.max(MIN_RUNS)),
        },
        // Compared values include addresses, which differ between runs with the same seed.
        format!("-use_cmp={}", u8::from(seconds.is_some())),
        format!("-use_memmem={}", u8::from(seconds.is_some())),
        "-reload=0".into(),
        // A case makes many choices, so inputs may be long from the start.
        "-len_control=0".into(),
        // Its timer's signal would interrupt the target's system calls.
        "-timeout=0".into(),
        format!("-artifact_prefix={corpus}/"),
        corpus,
    ];
    let arguments = arguments.map(|word| CString::new(word).unwrap());
    let pointers = arguments.each_ref().map(|word| word.as_ptr());
    CASE.set((&raw mut case).cast());
    // SAFETY: the count and the strings describe `arguments`, which outlives the call.
    let status =
        unsafe { LLVMFuzzerRunDriver(&mut (pointers.len() as c_int), &mut pointers.as_ptr(), one) };
    assert_eq!(status, 0);
}

extern "C" fn one(bytes: *const u8, len: usize) -> c_int {
    // SAFETY: libFuzzer passes that many bytes, on the thread where `run` has a live case.
    let (bytes, case) = unsafe {
        (
            slice::from_raw_parts(bytes, len),
            &mut *CASE.get().cast::<Case>(),
        )
    };
    if catch_unwind(AssertUnwindSafe(|| case(&mut Input::from_bytes(bytes)))).is_err() {
        // libFuzzer saves the input on this signal.
        process::abort();
    }
    0
}
