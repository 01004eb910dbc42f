//! Counts GPUs by asking the driver, which alone knows what `CUDA_VISIBLE_DEVICES` and MIG leave.
//!
//! That happens in a process of its own, since a broken driver can hang or crash its caller.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::fs;
use std::process::Command;
use std::time::Duration;

use libloading::{Library, Symbol};
use serde::{Deserialize, Serialize};

use super::{Answer, software};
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

pub fn print() -> crate::error::Result<()> {
    // SAFETY: the driver's initialisers ask nothing of their caller.
    let driver = unsafe { Library::new("libcuda.so.1") };
    let gpus = match &driver {
        Ok(driver) => ask_driver(driver).unwrap_or_else(|reason| Gpus::Broken { reason }),
        Err(_) => Gpus::NoDriver,
    };
    std::mem::forget(driver); // Its threads may still be running.
    crate::output::print_text(format!("\n{}\n", serde_json::json!(gpus)))
}

fn ask_driver(driver: &Library) -> Answer<Gpus> {
    type Init = unsafe extern "C" fn(u32) -> c_int;
    type Get = unsafe extern "C" fn(*mut c_int) -> c_int;
    type GetOf<T> = unsafe extern "C" fn(*mut T, c_int) -> c_int;
    let (mut version, mut count, mut uuids) = (0, 0, Vec::new());
    // SAFETY: the types are those of cuda.h, and each pointer is to a local that outlives its call.
    unsafe {
        match function::<Init>(driver, "cuInit")?(0) {
            STUB_LIBRARY => return Ok(Gpus::NoDriver),
            NO_DEVICE => {}
            code => {
                check("cuInit", code)?;
                let get_count = function::<Get>(driver, "cuDeviceGetCount")?;
                check("cuDeviceGetCount", get_count(&mut count))?;
            }
        }
        let get_version = function::<Get>(driver, "cuDriverGetVersion")?;
        check("cuDriverGetVersion", get_version(&mut version))?;
        for ordinal in 0..count {
            let (mut device, mut uuid) = (0, [0; 16]);
            let get_device = function::<GetOf<c_int>>(driver, "cuDeviceGet")?;
            check("cuDeviceGet", get_device(&mut device, ordinal))?;
            let get_uuid = function::<GetOf<[u8; 16]>>(driver, "cuDeviceGetUuid_v2")?;
            check("cuDeviceGetUuid_v2", get_uuid(&mut uuid, device))?;
            uuids.push(format!("{:032x}", u128::from_be_bytes(uuid)));
        }
    }
    let module = fs::read_to_string("/sys/module/nvidia/version").ok();
    let cuda = format!("{}.{}", version / 1000, version % 1000 / 10);
    Ok(Gpus::Working { driver: module.map(|version| version.trim().into()), cuda, uuids })
}

/// # Safety
///
/// `T` must be the function's type.
unsafe fn function<'a, T>(driver: &'a Library, name: &str) -> Answer<Symbol<'a, T>> {
    // SAFETY: the caller vouches for the type.
    unsafe { driver.get(name.as_bytes()) }.map_err(|_| format!("it has no {name}"))
}

fn check(call: &str, code: c_int) -> Answer<()> {
    if code == 0 { Ok(()) } else { Err(format!("{call} returned error {code}")) }
}
