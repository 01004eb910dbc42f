//! The torch adapter's short cut for ordinary tensors. Its Python takes as long as a small
//! exchange, and several times longer once a large one has flushed the cache.

use bluefog_core::Pool;
use pyo3::intern;
use pyo3::prelude::*;

use crate::dlpack::{Api, Floats};
use crate::job::Job;
use crate::memory::View;

type Operands<'py> = ((View, Option<View>), Bound<'py, PyAny>);

/// Recognizes contiguous floats of torch's own class. It declines all else, bad input included.
#[pyclass(frozen, module = "bluefog._native")]
pub struct PlainTensors {
    api: Option<Api>,
    class: Py<PyAny>,
    empty_like: Py<PyAny>,
}

impl PlainTensors {
    #[allow(unsafe_code)]
    fn read(&self, tensor: &Bound<'_, PyAny>) -> Option<Floats> {
        let api = self.api.as_ref().filter(|_| tensor.get_type().is(&self.class))?;
        // SAFETY: the API is that of the tensor's class.
        unsafe { api.read(tensor) }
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
    fn new(kind: Bound<'_, PyAny>, empty_like: Py<PyAny>) -> Self {
        Self { api: Api::of(&kind), class: kind.unbind(), empty_like }
    }

    /// The views for a blocking call, and the tensor that will hold its result.
    fn operands<'py>(
        &self,
        tensor: Bound<'py, PyAny>,
        in_place: bool,
        job: &Job,
    ) -> PyResult<Option<Operands<'py>>> {
        let (Some(api), Some(input)) = (&self.api, self.read(&tensor)) else { return Ok(None) };
        if !is_as_it_seems(&tensor, &input)? {
            return Ok(None);
        }
        if in_place {
            return Ok(Some(((View::of_floats(&tensor, input), None), tensor)));
        }
        let result = match input.len {
            ..Pool::THRESHOLD => self.empty_like.bind(tensor.py()).call1((&tensor,))?,
            len => api.export(tensor.py(), job.region(len)?, &input)?,
        };
        let Some(output) = self.read(&result) else { return Ok(None) };
        let views = (View::of_floats(&tensor, input), Some(View::of_floats(&result, output)));
        Ok(Some((views, result)))
    }
}
