//! Tensors cross the binding as addresses, so nothing links against a framework.
#![allow(unsafe_code)]

use bluefog_core::{Region, Shape, Tensor};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use smallvec::SmallVec;

use crate::device::Device;
use crate::dlpack::Floats;

/// An element type, by the name that numpy and torch give it.
#[pyclass(frozen, module = "bluefog._native")]
pub struct DType(bluefog_core::DType);

#[pymethods]
impl DType {
    #[new]
    fn new(name: &str, size: u32) -> Self {
        Self(bluefog_core::DType::named(name, size))
    }
}

/// A framework's memory. The adapter that makes a view vouches that `owner` keeps it in place.
#[pyclass(frozen, module = "bluefog._native")]
pub struct View {
    _owner: Py<PyAny>,
    /// Addresses and lengths in bytes.
    spans: SmallVec<[(usize, usize); 1]>,
    dtype: bluefog_core::DType,
    shape: Shape,
    layout: u64,
    /// `None` for the host.
    #[pyo3(get)]
    pub device: Option<Py<Device>>,
}

#[pymethods]
impl View {
    /// A contiguous tensor.
    #[new]
    #[pyo3(signature = (owner, address, dtype, shape, device=None))]
    fn new(
        owner: Py<PyAny>,
        address: usize,
        dtype: &DType,
        shape: &Bound<'_, PyTuple>,
        device: Option<Py<Device>>,
    ) -> PyResult<Self> {
        let shape: Shape =
            shape.iter_borrowed().map(|extent| extent.extract()).collect::<PyResult<_>>()?;
        let len = shape.iter().fold(dtype.0.size(), |len, &extent| len.saturating_mul(extent));
        let spans = [(address, len)].into();
        Self { _owner: owner, spans, dtype: dtype.0, shape, layout: 0, device }.checked()
    }

    /// Whether both view the same bytes in the same way.
    fn coincides(&self, other: &Self) -> bool {
        (&self.spans, self.dtype, &self.shape) == (&other.spans, other.dtype, &other.shape)
    }

    /// Whether it views any of `len` bytes at `address`.
    fn overlaps(&self, address: usize, len: usize) -> bool {
        self.spans.iter().any(|span| span.0.max(address) < (span.0 + span.1).min(address + len))
    }

    /// `None` unless it views floats in the host's memory.
    fn is_finite(view: &Bound<'_, Self>) -> PyResult<Option<bool>> {
        let tensor = Self::tensor(view)?;
        Ok(view.py().detach(|| tensor.is_finite()))
    }

    /// Several dense tensors as one flat one. A span is an address and a number of elements.
    #[staticmethod]
    fn bucket(
        owner: Py<PyAny>,
        spans: Vec<(usize, usize)>,
        dtype: &DType,
        layout: u64,
        device: Option<Py<Device>>,
    ) -> PyResult<Self> {
        let shape = Shape::from_slice(&[spans.iter().map(|span| span.1).sum()]);
        let spans =
            spans.iter().map(|&(address, count)| (address, count * dtype.0.size())).collect();
        Self { _owner: owner, spans, dtype: dtype.0, shape, layout, device }.checked()
    }
}

impl View {
    pub fn of_floats(owner: Bound<'_, PyAny>, floats: Floats) -> Self {
        let Floats { address, len, dtype, shape } = floats;
        let spans = [(address, len)].into();
        Self { _owner: owner.unbind(), spans, dtype, shape, layout: 0, device: None }
    }

    fn checked(self) -> PyResult<Self> {
        if self.spans.iter().any(|&(address, len)| address == 0 && len > 0) {
            return Err(PyValueError::new_err("the tensor has no memory of its own"));
        }
        // A GPU that read such an address would be lost to the process.
        let alignment = if self.device.is_some() { self.dtype.alignment() } else { 1 };
        if self.spans.iter().any(|&(address, len)| address % alignment != 0 && len > 0) {
            return Err(PyValueError::new_err("the tensor's elements are misaligned; clone() it"));
        }
        Ok(self)
    }

    pub fn weighted(terms: &[(Bound<'_, Self>, f64)]) -> PyResult<Vec<(Tensor, f64)>> {
        terms.iter().map(|(view, weight)| Ok((Self::tensor(view)?, *weight))).collect()
    }

    pub fn tensor(view: &Bound<'_, Self>) -> PyResult<Tensor> {
        let Self { spans, dtype, shape, layout, device, .. } = view.get();
        let device = device.as_ref().map(|device| device.get().index);
        let spans = spans.iter().map(|&(address, len)| (address as *mut u8, len));
        // SAFETY: the region holds the view, which holds the owner. A reference dropped without the
        // GIL is released later by a Python thread, so no Rust thread ever takes the GIL. Users are
        // told not to touch a tensor in flight.
        let region = unsafe { Region::from_raw_on(device, spans, view.clone().unbind()) };
        let tensor = Tensor::new(region, *dtype, shape.clone());
        Ok(tensor
            .ok_or_else(|| PyValueError::new_err("the tensor is too large"))?
            .with_layout(*layout))
    }
}

/// Bytes that the engine allocated. On the host, `numpy.asarray` views them and keeps them alive.
#[pyclass(frozen, module = "bluefog._native")]
pub struct Memory {
    region: Region,
    shape: Shape,
}

impl Memory {
    pub fn of_bytes(region: Region) -> Self {
        Self { shape: Shape::from_slice(&[region.len()]), region }
    }

    pub fn of_tensor(tensor: Tensor) -> Self {
        Self { shape: tensor.shape().into(), region: tensor.into_region() }
    }
}

#[pymethods]
impl Memory {
    /// The shape of the result that the bytes hold.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.shape)
    }

    #[getter]
    fn address(&self) -> usize {
        if self.region.is_empty() { align_of::<u128>() } else { self.region.run_at(0).0 as usize }
    }

    #[getter]
    fn __array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        if self.region.device().is_some() {
            return Err(PyValueError::new_err("this memory is on a GPU"));
        }
        let interface = PyDict::new(py);
        interface.set_item(pyo3::intern!(py, "version"), 3)?;
        interface.set_item(pyo3::intern!(py, "typestr"), pyo3::intern!(py, "|u1"))?;
        interface.set_item(pyo3::intern!(py, "shape"), (self.region.len(),))?;
        interface.set_item(pyo3::intern!(py, "data"), (self.address(), false))?;
        Ok(interface)
    }
}
