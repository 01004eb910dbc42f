//! What we ask of the CUDA driver. Nothing here waits for the device, and nothing panics.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::Arc;

use bluefog_tensor::{Device, Region, Stream};
use cudarc::driver::sys;

use crate::libcuda::{Failure, driver, explain};

/// The error names the call that failed, and a likely cause.
pub(crate) type Result<T> = std::result::Result<T, String>;

const NOT_READY: u32 = sys::CUresult::CUDA_ERROR_NOT_READY as u32;
const NOT_SUPPORTED: u32 = sys::CUresult::CUDA_ERROR_NOT_SUPPORTED as u32;

/// The work that an event follows, or that waits for one.
#[derive(Clone, Copy)]
pub(crate) enum Reach {
    Stream(Stream),
    /// That of all streams. A driver older than CUDA 12.5 cannot do this, and takes only this one.
    Device(Stream),
}

/// Where memory that a GPU can reach lies.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Space {
    Device,
    Pinned,
}

/// A device's primary context, which torch uses too.
pub(crate) struct Context {
    raw: usize,
    handle: sys::CUdevice,
    /// Its UUID and its PCI address. Ranks of one host with either in common share a GPU: MIG
    /// instances have only the address in common.
    pub names: [[u8; 16]; 2],
}

/// Proof that a context is current on this thread. The earlier one is restored afterwards.
pub(crate) struct Current(Arc<Context>, PhantomData<*const ()>);

impl Context {
    pub fn retain(device: Device) -> Result<Arc<Self>> {
        let (mut handle, mut raw, mut uuid) = (0, null_mut(), sys::CUuuid { bytes: [0; 16] });
        let mut bus = [0u8; 16];
        // SAFETY: the pointers are to locals.
        unsafe {
            driver!(cuInit(0))
                .and_then(|()| driver!(cuDeviceGet(&mut handle, device as i32)))
                .and_then(|()| driver!(cuDeviceGetUuid_v2(&mut uuid, handle)))
                .and_then(|()| driver!(cuDeviceGetPCIBusId(bus.as_mut_ptr().cast(), 16, handle)))
                .and_then(|()| driver!(cuDevicePrimaryCtxRetain(&mut raw, handle)))
                .map_err(explain)?;
        }
        Ok(Arc::new(Self { raw: raw as usize, handle, names: [bytemuck::cast(uuid.bytes), bus] }))
    }

    pub fn enter(self: &Arc<Self>) -> Result<Current> {
        // SAFETY: the context is retained.
        unsafe { driver!(cuCtxPushCurrent_v2(self.raw as _)) }.map_err(explain)?;
        Ok(Current(self.clone(), PhantomData))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: pairs with the retain.
        let _ = unsafe { driver!(cuDevicePrimaryCtxRelease_v2(self.handle)) };
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: pairs with the push, on the same thread.
        let _ = unsafe { driver!(cuCtxPopCurrent_v2(&mut null_mut())) };
    }
}

#[derive(Clone, Copy)]
enum Kind {
    Stream,
    Event,
    Module,
    Memory(Space),
}

/// Something of ours that the driver holds.
struct Resource {
    raw: usize,
    kind: Kind,
    context: Arc<Context>,
}

impl Drop for Resource {
    fn drop(&mut self) {
        let (Ok(_current), raw) = (self.context.enter(), self.raw) else { return };
        // SAFETY: the handle is of that kind, and its users have ended.
        let _ = unsafe {
            match self.kind {
                Kind::Stream => driver!(cuStreamDestroy_v2(raw as _)),
                Kind::Event => driver!(cuEventDestroy_v2(raw as _)),
                Kind::Module => driver!(cuModuleUnload(raw as _)),
                Kind::Memory(Space::Device) => driver!(cuMemFree_v2(raw as _)),
                Kind::Memory(Space::Pinned) => driver!(cuMemFreeHost(raw as _)),
            }
        };
    }
}

pub(crate) struct OwnStream(Resource);
pub(crate) struct Event(Resource);
pub(crate) struct Allocation(Resource);
pub(crate) struct Module(Resource);
/// It is valid while its module lives.
#[derive(Clone, Copy)]
pub(crate) struct Function(usize);

impl OwnStream {
    pub fn get(&self) -> Stream {
        // SAFETY: the worker that owns the stream uses the handle only while it lives.
        unsafe { Stream::from_raw(self.0.raw) }
    }
}

impl Allocation {
    pub fn address(&self) -> *mut u8 {
        self.0.raw as _
    }
}

impl Reach {
    fn apply(
        self,
        to_device: impl FnOnce() -> std::result::Result<(), Failure>,
        to_stream: impl FnOnce(sys::CUstream) -> std::result::Result<(), Failure>,
    ) -> Result<()> {
        let (Self::Stream(stream) | Self::Device(stream)) = self;
        match matches!(self, Self::Device(_)).then(to_device) {
            None | Some(Err((_, None | Some(NOT_SUPPORTED)))) => to_stream(stream.as_ptr().cast()),
            Some(result) => result,
        }
        .map_err(explain)
    }
}

impl Current {
    fn create<T>(
        &self,
        kind: Kind,
        make: impl FnOnce(*mut T) -> std::result::Result<(), Failure>,
    ) -> Result<Resource> {
        const { assert!(size_of::<T>() == size_of::<usize>()) };
        let mut raw = 0usize;
        make((&raw mut raw).cast()).map_err(explain)?;
        Ok(Resource { raw, kind, context: self.0.clone() })
    }

    /// Keeps this thread's calls from spoiling a graph that another thread is capturing.
    pub fn ignore_captures(&self) -> Result<()> {
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is to a local.
        unsafe { driver!(cuThreadExchangeStreamCaptureMode(&mut mode)) }.map_err(explain)
    }

    pub fn is_capturing(&self, stream: Stream) -> Result<bool> {
        let none = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let mut status = none;
        // SAFETY: the stream is valid, and the pointer is to a local.
        unsafe { driver!(cuStreamIsCapturing(stream.as_ptr().cast(), &mut status)) }
            .map_err(explain)?;
        Ok(status != none)
    }

    /// A stream that does not wait for the default one.
    pub fn new_stream(&self) -> Result<OwnStream> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: `create` gives room for the handle.
        let make = |raw| unsafe { driver!(cuStreamCreate(raw, flags)) };
        self.create(Kind::Stream, make).map(OwnStream)
    }

    pub fn new_event(&self) -> Result<Event> {
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: `create` gives room for the handle.
        self.create(Kind::Event, |raw| unsafe { driver!(cuEventCreate(raw, flags)) }).map(Event)
    }

    pub fn allocate(&self, space: Space, len: usize) -> Result<Allocation> {
        let (kind, flags) = (Kind::Memory(space), sys::CU_MEMHOSTALLOC_PORTABLE);
        // SAFETY: `create` gives room for the address.
        let made = unsafe {
            match space {
                Space::Device => self.create(kind, |raw| driver!(cuMemAlloc_v2(raw, len))),
                Space::Pinned => self.create(kind, |raw| driver!(cuMemHostAlloc(raw, len, flags))),
            }
        };
        made.map(Allocation)
    }

    pub fn load(&self, ptx: &str) -> Result<Module> {
        let text = [ptx.as_bytes(), &[0]].concat();
        // SAFETY: `create` gives room for the handle, and the text ends in a zero.
        let make = |raw| unsafe { driver!(cuModuleLoadData(raw, text.as_ptr().cast())) };
        self.create(Kind::Module, make).map(Module)
    }

    /// This loads the function too, where the driver would otherwise put that off.
    pub fn function(&self, module: &Module, name: &str) -> Result<Function> {
        let (mut raw, name) = (null_mut(), format!("{name}\0"));
        // SAFETY: the module lives, the pointer is to a local, and the name ends in a zero.
        unsafe { driver!(cuModuleGetFunction(&mut raw, module.0.raw as _, name.as_ptr().cast())) }
            .map_err(explain)?;
        Ok(Function(raw as usize))
    }

    pub fn record(&self, event: &Event, reach: Reach) -> Result<()> {
        let (context, event) = (self.0.raw as _, event.0.raw as _);
        // SAFETY: all handles are valid.
        unsafe {
            reach.apply(
                || driver!(cuCtxRecordEvent(context, event)),
                |stream| driver!(cuEventRecord(event, stream)),
            )
        }
    }

    /// Later work waits for the event's latest record.
    pub fn wait(&self, reach: Reach, event: &Event) -> Result<()> {
        let (context, event) = (self.0.raw as _, event.0.raw as _);
        // SAFETY: all handles are valid.
        unsafe {
            reach.apply(
                || driver!(cuCtxWaitEvent(context, event)),
                |stream| driver!(cuStreamWaitEvent(stream, event, 0)),
            )
        }
    }

    pub fn is_complete(&self, event: &Event) -> Result<bool> {
        // SAFETY: the handle is valid.
        match unsafe { driver!(cuEventQuery(event.0.raw as _)) } {
            Err((_, Some(NOT_READY))) => Ok(false),
            answer => answer.map(|()| true).map_err(explain),
        }
    }

    /// Queues a copy. At least one side is on the device, and the other should be pinned.
    ///
    /// # Safety
    /// Both regions must live until the stream has made the copy.
    pub unsafe fn copy(&self, target: &Region, source: &Region, stream: Stream) -> Result<()> {
        assert_eq!(target.len(), source.len());
        let (stream, mut offset) = (stream.as_ptr().cast(), 0);
        while offset < target.len() {
            let ((to, room), (from, run)) = (target.run_at(offset), source.run_at(offset));
            let len = room.min(run);
            // SAFETY: both runs hold `len` bytes, for as long as the caller has promised.
            let queued = unsafe {
                match (target.device(), source.device()) {
                    (None, _) => driver!(cuMemcpyDtoHAsync_v2(to.cast(), from as _, len, stream)),
                    (_, None) => driver!(cuMemcpyHtoDAsync_v2(to as _, from.cast(), len, stream)),
                    _ => driver!(cuMemcpyDtoDAsync_v2(to as _, from as _, len, stream)),
                }
            };
            queued.map_err(explain)?;
            offset += len;
        }
        Ok(())
    }

    /// Queues a kernel whose one argument is the address of `argument`.
    ///
    /// # Safety
    /// All that the kernel touches must live until the stream has run it.
    pub unsafe fn launch(
        &self,
        function: Function,
        [blocks, threads]: [u32; 2],
        argument: &Region,
        stream: Stream,
    ) -> Result<()> {
        let mut address = argument.run_at(0).0;
        let mut arguments = [(&raw mut address).cast::<c_void>()];
        let (code, on, list) = (function.0 as _, stream.as_ptr().cast(), arguments.as_mut_ptr());
        // SAFETY: the driver copies the arguments before it returns; the rest is the caller's.
        unsafe {
            driver!(cuLaunchKernel(code, blocks, 1, 1, threads, 1, 1, 0, on, list, null_mut()))
        }
        .map_err(explain)
    }
}
