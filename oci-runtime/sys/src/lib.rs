//! Thin, safe layers over Linux.

pub mod beneath;
mod file_id;
pub mod fork;
mod id_map;
pub mod mount;
pub mod privileges;
pub mod process;
pub mod report;
pub mod signals;
pub mod tmpfs;
pub mod trace;

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

pub use file_id::FileId;
pub use id_map::IdMap;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};

/// How long a server waits after an error such as a lack of descriptors, which lasts a while.
pub const BACK_OFF: Duration = Duration::from_millis(100);

/// Turns the result of a libc call that sets errno into a `Result`.
pub fn checked(result: impl Into<i64>) -> io::Result<i64> {
    match result.into() {
        -1 => Err(io::Error::last_os_error()),
        value => Ok(value),
    }
}

/// /run for the machine's root, and `XDG_RUNTIME_DIR` for anyone else who has one.
pub fn runtime_dir() -> PathBuf {
    let own = std::env::var_os("XDG_RUNTIME_DIR").filter(|dir| !dir.is_empty());
    let own = own.filter(|_| !privileges::is_host_root());
    own.unwrap_or("/run".into()).into()
}

pub fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    let flags = rustix::rand::GetRandomFlags::empty();
    rustix::rand::getrandom(&mut bytes, flags)?;
    Ok(bytes)
}

/// Memory to share with a monitor, which cannot make it grow.
pub fn sealed_memory(name: &str, size: usize) -> io::Result<File> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = File::from(memfd_create(name, flags)?);
    file.set_len(size as u64)?;
    fcntl_add_seals(&file, SealFlags::GROW | SealFlags::SHRINK | SealFlags::SEAL)?;
    Ok(file)
}

/// Ignores poisoning: the threads that clean up after a panic still need their locks.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// For a program that is linked statically. It cannot load the host's name service modules safely,
/// so it keeps to the two that glibc has built in. Call it before starting a thread.
pub fn use_built_in_name_services() {
    unsafe extern "C" {
        fn __nss_configure_lookup(
            database: *const libc::c_char,
            services: *const libc::c_char,
        ) -> i32;
    }
    for (database, services) in [(c"hosts", c"files dns"), (c"passwd", c"files")] {
        // SAFETY: both are C strings. It fails only for a database that glibc does not know.
        unsafe { __nss_configure_lookup(database.as_ptr(), services.as_ptr()) };
    }
}
