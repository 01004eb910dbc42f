//! DLPack's C exchange API, which reads and makes a framework's tensors without running Python and
//! without linking against the framework. The layouts are those of `dlpack.h`, major version 1.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::slice;

use bluefog_core::{DType, Region, Shape};
use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;
use smallvec::SmallVec;

const MAJOR: u32 = 1;
const CPU: [i32; 2] = [1, 0];

#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
struct DataType {
    code: u8,
    bits: u8,
    lanes: u16,
}

/// The types that take this path, each with its code and bits.
const TYPES: [(DType, DataType); 4] = [
    (DType::Float32, DataType { code: 2, bits: 32, lanes: 1 }),
    (DType::Float64, DataType { code: 2, bits: 64, lanes: 1 }),
    (DType::Float16, DataType { code: 2, bits: 16, lanes: 1 }),
    (DType::BFloat16, DataType { code: 4, bits: 16, lanes: 1 }),
];

#[repr(C)]
struct Tensor {
    data: *mut u8,
    device: [i32; 2],
    ndim: i32,
    dtype: DataType,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
struct Managed {
    version: [u32; 2],
    context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut Managed),
    flags: u64,
    tensor: Tensor,
}

/// A [`Managed`], followed by what it points to.
#[repr(C)]
struct Export {
    managed: Managed,
    shape_and_strides: SmallVec<[i64; 8]>,
    _region: Region,
}

#[repr(C)]
struct Table {
    version: [u32; 2],
    previous: *const c_void,
    allocator: *const c_void,
    managed_from_object: *const c_void,
    managed_to_object: Option<ToObject>,
    tensor_from_object: Option<FromObject>,
}

type ToObject = unsafe extern "C" fn(*mut Managed, *mut *mut PyObject) -> c_int;
type FromObject = unsafe extern "C" fn(*mut PyObject, *mut Tensor) -> c_int;

/// Contiguous floats in host memory, at least one.
pub struct Floats {
    pub address: usize,
    pub len: usize,
    pub dtype: DType,
    pub shape: Shape,
}

impl Floats {
    fn of(tensor: &Tensor, extents: &[i64], strides: &[i64]) -> Option<Self> {
        let dtype = TYPES.iter().find(|entry| entry.1 == tensor.dtype)?.0;
        if tensor.device[0] != CPU[0] || tensor.data.is_null() {
            return None;
        }
        let mut count = 1;
        for (index, &extent) in extents.iter().enumerate().rev() {
            if extent > 1 && strides.get(index).is_some_and(|&stride| stride != count) {
                return None;
            }
            count *= extent;
        }
        (count > 0).then(|| Self {
            address: tensor.data as usize + tensor.byte_offset as usize,
            len: count as usize * dtype.size(),
            dtype,
            shape: extents.iter().map(|&extent| extent as usize).collect(),
        })
    }
}

/// A framework's functions.
pub struct Api {
    to_object: ToObject,
    from_object: FromObject,
}

impl Api {
    /// Those of a tensor class, if it has them in a version that we know.
    pub fn of(class: &Bound<'_, PyAny>) -> Option<Self> {
        let capsule = class.getattr("__dlpack_c_exchange_api__").ok()?;
        let name = c"dlpack_exchange_api".as_ptr();
        // SAFETY: a capsule of that name holds a table that lasts as long as the process, and whose
        // version comes first.
        unsafe {
            if ffi::PyCapsule_IsValid(capsule.as_ptr(), name) == 0 {
                return None;
            }
            let table = ffi::PyCapsule_GetPointer(capsule.as_ptr(), name).cast::<Table>();
            let table = ((*table).version[0] == MAJOR).then(|| &*table)?;
            Some(Self {
                to_object: table.managed_to_object?,
                from_object: table.tensor_from_object?,
            })
        }
    }

    /// Calls `visit` with a tensor's description, extents and strides, if DLPack can give those.
    ///
    /// # Safety
    /// `object` must be an instance of the class that gave this API.
    unsafe fn describe<T>(
        &self,
        object: &Bound<'_, PyAny>,
        visit: impl FnOnce(&Tensor, &[i64], &[i64]) -> Option<T>,
    ) -> Option<T> {
        let mut tensor = MaybeUninit::uninit();
        // SAFETY: we hold the GIL, and the caller vouches for the object.
        if unsafe { (self.from_object)(object.as_ptr(), tensor.as_mut_ptr()) } != 0 {
            drop(PyErr::take(object.py()));
            return None;
        }
        // SAFETY: success means that it has been filled in.
        let tensor = unsafe { tensor.assume_init() };
        let [extents, strides] = [tensor.shape, tensor.strides].map(|list| match list.is_null() {
            true => &[][..],
            // SAFETY: each list has `ndim` entries, and lasts until Python next runs.
            false => unsafe { slice::from_raw_parts(list, tensor.ndim as usize) },
        });
        visit(&tensor, extents, strides)
    }

    /// What a tensor holds, unless that is anything but [`Floats`].
    ///
    /// # Safety
    /// As for `describe`.
    pub unsafe fn read(&self, object: &Bound<'_, PyAny>) -> Option<Floats> {
        // SAFETY: the caller's promise.
        unsafe { self.describe(object, Floats::of) }
    }

    /// Appends numbers that tell the object, its address and its form.
    ///
    /// # Safety
    /// As for `describe`.
    pub unsafe fn identify(&self, object: &Bound<'_, PyAny>, words: &mut Vec<i64>) -> Option<()> {
        let append = |tensor: &Tensor, extents: &[i64], strides: &[i64]| {
            let (address, dtype) = (tensor.data as i64 + tensor.byte_offset as i64, tensor.dtype);
            words.extend([object.as_ptr() as i64, address, dtype.code.into(), dtype.bits.into()]);
            words.push(tensor.ndim.into());
            words.extend(extents.iter().chain(strides));
            Some(())
        };
        // SAFETY: the caller's promise.
        unsafe { self.describe(object, append) }
    }

    /// A tensor with the dtype and shape of `like`, which owns `region`.
    pub fn export<'py>(
        &self,
        py: Python<'py>,
        region: Region,
        like: &Floats,
    ) -> PyResult<Bound<'py, PyAny>> {
        unsafe extern "C" fn delete(managed: *mut Managed) {
            // SAFETY: it is the start of the box below, and the framework calls this once.
            drop(unsafe { Box::from_raw(managed.cast::<Export>()) });
        }
        let (data, len) = region.run_at(0);
        assert_eq!(len, like.len);
        let ndim = like.shape.len();
        let strides = (0..ndim).map(|index| like.shape[index + 1..].iter().product());
        let numbers = like.shape.iter().copied().chain(strides).map(|number: usize| number as i64);
        let dtype = TYPES.iter().find(|entry| entry.0 == like.dtype).expect("it was read").1;
        let (shape, strides) = (std::ptr::null(), std::ptr::null());
        let tensor =
            Tensor { data, device: CPU, ndim: ndim as i32, dtype, shape, strides, byte_offset: 0 };
        let context = std::ptr::null_mut();
        let managed = Managed { version: [MAJOR, 0], context, deleter: delete, flags: 0, tensor };
        let shape_and_strides = numbers.collect();
        let export = Box::leak(Box::new(Export { managed, shape_and_strides, _region: region }));
        export.managed.tensor.shape = export.shape_and_strides.as_ptr();
        export.managed.tensor.strides = export.shape_and_strides[ndim..].as_ptr();
        let mut object = std::ptr::null_mut();
        // SAFETY: the framework takes over the box, and gives a new reference or sets an error.
        unsafe {
            (self.to_object)(std::ptr::from_mut(export).cast(), &mut object);
            Bound::from_owned_ptr_or_err(py, object)
        }
    }
}
