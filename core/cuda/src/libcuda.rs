//! Finds the driver's functions, and calls them with the types that cudarc declares.
//!
//! cudarc's own loader tries `libcuda.so` first, which is often a toolkit's stub that can do nothing.
//! It also panics if a function is missing, and its error codes are a closed enum.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_uint};
use std::sync::LazyLock;

use cudarc::driver::sys::CUresult;
use libloading::Library;

// SAFETY: the driver's initialisers ask nothing of their caller.
static LIBRARY: LazyLock<Option<Library>> =
    LazyLock::new(|| unsafe { Library::new("libcuda.so.1") }.ok());

/// A function, and its error code unless it is missing.
pub(crate) type Failure = (&'static str, Option<c_uint>);

/// The type of a function of cudarc's, and of the driver's function that it stands for.
pub(crate) trait Declaration {
    type Function: Copy;
}

macro_rules! declarations {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<$first, $($rest),*> Declaration for unsafe fn($first, $($rest),*) -> CUresult {
            type Function = unsafe extern "C" fn($first, $($rest),*) -> c_uint;
        }
        declarations!($($rest)*);
    };
}

declarations!(A B C D E F G H I J K);

/// # Safety
/// `T` must be the type of that function.
unsafe fn find<T: Copy>(name: &str) -> Option<T> {
    // SAFETY: the caller's promise. The library is never unloaded.
    unsafe { LIBRARY.as_ref()?.get(name.as_bytes()).ok().map(|symbol| *symbol) }
}

/// The address of a function, if the driver has it.
pub(crate) fn address_of(name: &str) -> Option<usize> {
    // SAFETY: any function's address is a `usize`.
    unsafe { find(name) }
}

/// # Safety
/// `address` must be that of the function that the declaration stands for.
pub(crate) unsafe fn typed<D: Declaration>(_: D, address: usize) -> D::Function {
    // SAFETY: the caller's promise.
    unsafe { std::mem::transmute_copy(&address) }
}

/// Calls a function of the driver, in an `unsafe` block. It gives `Result<(), Failure>`.
macro_rules! driver {
    (@inferred $argument:expr) => { _ };
    ($function:ident($($argument:expr),*)) => {{
        static ADDRESS: std::sync::OnceLock<Option<usize>> = std::sync::OnceLock::new();
        let name = stringify!($function);
        let declaration: unsafe fn($(driver!(@inferred $argument)),*) -> _ =
            cudarc::driver::sys::$function;
        let address = ADDRESS.get_or_init(|| $crate::libcuda::address_of(name));
        let code = match *address {
            Some(address) => Some($crate::libcuda::typed(declaration, address)($($argument),*)),
            None => None,
        };
        if code == Some(0) { Ok(()) } else { Err((name, code)) }
    }};
}

pub(crate) use driver;

/// Names the call that has failed, and a likely cause.
pub(crate) fn explain((function, code): Failure) -> String {
    let Some(code) = code else {
        return match *LIBRARY {
            None => "libcuda.so.1 cannot be loaded. Likely cause: this host or container has no \
                     NVIDIA driver"
                .into(),
            _ => format!("the NVIDIA driver has no {function}. Likely cause: it predates CUDA 12"),
        };
    };
    let mut text: *const c_char = std::ptr::null();
    // SAFETY: that is its type in cuda.h, and the text that it gives is static.
    let text = unsafe {
        let describe = find::<unsafe extern "C" fn(c_uint, *mut *const c_char) -> c_uint>;
        let is_found = describe("cuGetErrorString").is_some_and(|it| it(code, &mut text) == 0);
        if is_found && !text.is_null() { CStr::from_ptr(text) } else { c"unknown error" }
    };
    let text = text.to_string_lossy();
    format!("{function} returned {code} ({text}). Likely cause: {}", likely_cause(code))
}

fn likely_cause(code: u32) -> &'static str {
    match code {
        2 => {
            "memory is full; leave room for a copy of the largest tensor or bucket from each neighbour, \
             or call torch.cuda.empty_cache()"
        }
        3 | 4 => "the process is a forked child, or is exiting",
        34 => "LD_LIBRARY_PATH leads to a CUDA toolkit's stub of libcuda",
        100 | 101 => "CUDA_VISIBLE_DEVICES hides this device",
        209 | 218 | 222 => "the GPU is older than Pascal, or its driver older than CUDA 12",
        221 | 223 => "the driver's PTX compiler is missing, or off by CUDA_DISABLE_JIT",
        214 | 700 | 710 | 714..=719 => {
            "an earlier kernel of this process has crashed, after which CUDA needs a new process; \
             CUDA_LAUNCH_BLOCKING=1 finds it"
        }
        35 | 802..=804 => "the driver's library and its kernel module do not match",
        _ => "the driver or the GPU has failed; see nvidia-smi and dmesg",
    }
}
