//! Counts GPUs by asking the driver, which alone knows what `CUDA_VISIBLE_DEVICES` and MIG leave.
//!
//! That happens in a process of its own, since a broken driver can hang or crash its caller.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::fs;
use std::process::Command;
use std::time::Duration;

use libloading::Library;
use serde::{Deserialize, Serialize};

use super::software;
use crate::variables::Environment;

/// The argument that makes the executable print the [`Gpus`].
pub const MODE: &str = "__gpus";

const STUB_LIBRARY: c_int = 34;
const NO_DEVICE: c_int = 100;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "state", rename_all = "snake_case")]
pub enum Gpus {
    NoDriver,
    Broken {
        reason: String,
    },
    Working {
        /// The kernel module's version.
        driver: Option<String>,
        /// The newest CUDA that the driver runs.
        cuda: String,
        uuids: Vec<String>,
    },
}

pub fn count(environment: &Environment, limit: Duration) -> Gpus {
    let answer = software::ask(Command::new("/proc/self/exe").arg(MODE), environment, limit);
    answer.unwrap_or_else(|reason| Gpus::Broken { reason: format!("asking it failed: {reason}") })
}

/// Loads the driver into this process, and asks it.
pub fn query() -> Gpus {
    // SAFETY: the driver's initialisers ask nothing of their caller.
    let driver = unsafe { Library::new("libcuda.so.1") };
    let gpus = match &driver {
        Ok(driver) => ask_driver(driver).unwrap_or_else(|reason| Gpus::Broken { reason }),
        Err(_) => Gpus::NoDriver,
    };
    std::mem::forget(driver); // Its threads may still be running.
    gpus
}

fn ask_driver(driver: &Library) -> Result<Gpus, String> {
    /// Calls a function of the driver, and returns early unless its result matches the pattern.
    macro_rules! call {
        ($name:ident($($value:expr => $type:ty),*), $accepted:pat) => {{
            let name = stringify!($name);
            let function = driver.get::<unsafe extern "C" fn($($type),*) -> c_int>(name.as_bytes());
            match function.map_err(|_| format!("it has no {name}"))?($($value),*) {
                code @ $accepted => code,
                code => return Err(format!("{name} returned error {code}")),
            }
        }};
    }
    let (mut version, mut count, mut uuids) = (0, 0, Vec::new());
    // SAFETY: the types are those of cuda.h, and each pointer is to a local that outlives its call.
    unsafe {
        match call!(cuInit(0 => u32), 0 | STUB_LIBRARY | NO_DEVICE) {
            STUB_LIBRARY => return Ok(Gpus::NoDriver),
            NO_DEVICE => {}
            _ => _ = call!(cuDeviceGetCount(&mut count => *mut c_int), 0),
        }
        call!(cuDriverGetVersion(&mut version => *mut c_int), 0);
        for ordinal in 0..count {
            let (mut device, mut uuid) = (0, [0; 16]);
            call!(cuDeviceGet(&mut device => *mut c_int, ordinal => c_int), 0);
            call!(cuDeviceGetUuid_v2(&mut uuid => *mut [u8; 16], device => c_int), 0);
            uuids.push(format!("{:032x}", u128::from_be_bytes(uuid)));
        }
    }
    let module = fs::read_to_string("/sys/module/nvidia/version").ok();
    let cuda = format!("{}.{}", version / 1000, version % 1000 / 10);
    Ok(Gpus::Working { driver: module.map(|version| version.trim().into()), cuda, uuids })
}
