//! The torch adapter's fast path for ordinary tensors. The adapter's Python code takes as long as a
//! small exchange. It is several times slower after a large one, which evicts the interpreter from
//! the CPU cache.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;

use bluefog_core::ops::{self, Operands};
use bluefog_core::{Operation, Pool, Region, Tensor};
use pyo3::exceptions::PyException;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::dlpack::{Api, Floats};
use crate::job::Job;
use crate::memory::View;
use crate::operation::Weights;

type Views = (View, Option<View>);

/// Recognizes contiguous floats of torch's own class. It declines all else, bad input included.
#[pyclass(frozen, module = "bluefog._native")]
pub struct PlainTensors {
    api: Option<Api>,
    class: Py<PyAny>,
    empty_like: Py<PyAny>,
    pin: Py<PyAny>,
    mark_changed: Py<PyAny>,
}

impl PlainTensors {
    fn read(&self, tensor: &Bound<'_, PyAny>) -> Option<Floats> {
        let api = self.api.as_ref().filter(|_| tensor.get_type().is(&self.class))?;
        // SAFETY: the API is that of the tensor's class.
        unsafe { api.read(tensor) }
    }

    fn accept(&self, tensor: &Bound<'_, PyAny>) -> PyResult<Option<Floats>> {
        let Some(floats) = self.read(tensor) else { return Ok(None) };
        Ok(is_as_it_seems(tensor, &floats)?.then_some(floats))
    }

    /// The tensor's floats; and a new tensor like it, with its floats.
    fn with_result<'py>(
        &self,
        tensor: &Bound<'py, PyAny>,
        job: &Job,
    ) -> PyResult<Option<(Floats, Bound<'py, PyAny>, Floats)>> {
        let (Some(api), Some(input)) = (&self.api, self.accept(tensor)?) else { return Ok(None) };
        let result = match input.len {
            ..Pool::THRESHOLD => self.empty_like.bind(tensor.py()).call1((tensor,))?,
            len => api.export(tensor.py(), job.region(len)?, &input)?,
        };
        Ok(self.read(&result).map(|output| (input, result, output)))
    }

    /// The operands of a blocking call, and the tensor that will hold its result.
    ///
    /// # Safety
    /// Both tensors must outlive the operands.
    unsafe fn borrow<'py>(
        &self,
        tensor: &Bound<'py, PyAny>,
        in_place: bool,
        job: &Job,
    ) -> PyResult<Option<(Operands, Bound<'py, PyAny>)>> {
        let borrow = |Floats { address, len, dtype, shape }| {
            // SAFETY: the caller's promise.
            Tensor::new(unsafe { Region::from_raw([(address as *mut u8, len)], ()) }, dtype, shape)
        };
        Ok(match in_place {
            true => self
                .accept(tensor)?
                .and_then(|it| Some((Operands::in_place(borrow(it)?), tensor.clone()))),
            false => self.with_result(tensor, job)?.and_then(|(input, result, output)| {
                Some((Operands::new(borrow(input)?, borrow(output)?)?, result))
            }),
        })
    }

    /// All of a blocking call, or else none of it.
    fn run<'py>(
        &self,
        tensor: &Bound<'py, PyAny>,
        in_place: bool,
        job: &Job,
        operation: impl FnOnce(Operands) -> Operation,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let py = tensor.py();
        // SAFETY: the operation has let go of the tensors when `run_now` returns.
        let (operands, result) = match unsafe { self.borrow(tensor, in_place, job) } {
            Ok(Some(borrowed)) => borrowed,
            Err(error) if !error.is_instance_of::<PyException>(py) => return Err(error),
            // The long way meets the error again, and tells the peers.
            _ => return Ok(None),
        };
        // A panic would leave the operation in the engine, so it must leak them.
        let held = ManuallyDrop::new((tensor.clone(), result));
        let ran = job.run_now(py, operation(operands));
        let (_, result) = ManuallyDrop::into_inner(held);
        ran?;
        if in_place && !tensor.call_method0(intern!(py, "is_inference"))?.is_truthy()? {
            self.mark_changed.call1(py, (tensor,))?;
        }
        Ok(Some(result))
    }
}

/// DLPack shows neither a pending negation, nor a storage that has been cut short.
fn is_as_it_seems(tensor: &Bound<'_, PyAny>, floats: &Floats) -> PyResult<bool> {
    let py = tensor.py();
    let storage = tensor.call_method0(intern!(py, "untyped_storage"))?;
    let room: usize = storage.call_method0(intern!(py, "nbytes"))?.extract()?;
    let offset: usize = tensor.call_method0(intern!(py, "storage_offset"))?.extract()?;
    let is_negated = tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()?;
    Ok(!is_negated && offset * floats.dtype.size() + floats.len <= room)
}

#[pymethods]
impl PlainTensors {
    #[new]
    fn new(
        kind: Bound<'_, PyAny>,
        empty_like: Py<PyAny>,
        pin: Py<PyAny>,
        mark_changed: Py<PyAny>,
    ) -> Self {
        Self { api: Api::of(&kind), class: kind.unbind(), empty_like, pin, mark_changed }
    }

    /// The views for a call, and the tensor that will hold its result.
    fn operands<'py>(
        &self,
        tensor: Bound<'py, PyAny>,
        in_place: bool,
        pin: bool,
        job: &Job,
    ) -> PyResult<Option<(Views, Bound<'py, PyAny>)>> {
        let view = |floats| {
            let owner =
                if pin { self.pin.bind(tensor.py()).call1((&tensor,))? } else { tensor.clone() };
            PyResult::Ok(View::of_floats(owner, floats))
        };
        if in_place {
            let Some(input) = self.accept(&tensor)? else { return Ok(None) };
            return Ok(Some(((view(input)?, None), tensor)));
        }
        let Some((input, result, output)) = self.with_result(&tensor, job)? else {
            return Ok(None);
        };
        Ok(Some(((view(input)?, Some(View::of_floats(result.clone(), output))), result)))
    }

    /// Bytes that change when a tensor is replaced, moves or changes its form. It takes any
    /// tensors that DLPack can describe.
    fn fingerprint<'py>(
        &self,
        py: Python<'py>,
        tensors: Vec<Bound<'py, PyAny>>,
    ) -> Option<Bound<'py, PyBytes>> {
        let (api, mut words) = (self.api.as_ref()?, Vec::new());
        for tensor in &tensors {
            tensor.get_type().is_subclass(self.class.bind(py)).ok()?.then_some(())?;
            // SAFETY: the API is that of a base of the tensor's class.
            unsafe { api.identify(tensor, &mut words) }?;
        }
        Some(PyBytes::new(py, bytemuck::cast_slice(&words)))
    }

    /// A blocking `neighbor_allreduce`, unless it declines.
    fn gossip<'py>(
        &self,
        tensor: &Bound<'py, PyAny>,
        weights: &Weights,
        in_place: bool,
        job: &Job,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        self.run(tensor, in_place, job, |it| ops::neighbor_allreduce(it, weights.0.clone()))
    }

    /// The same for `allreduce`.
    fn mean<'py>(
        &self,
        tensor: &Bound<'py, PyAny>,
        in_place: bool,
        job: &Job,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        self.run(tensor, in_place, job, |operands| ops::allreduce(operands, true))
    }
}
