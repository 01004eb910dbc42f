//! Compression. On the host the work is done at once, without the GIL. For a GPU it is returned as
//! an operation, which the caller must run.

use bluefog_core::{CodecError, ops};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::device::following;
use crate::memory::View;
use crate::operation::Operation;

/// A way to write a tensor in fewer bytes.
#[pyclass(frozen, module = "bluefog._native")]
pub struct Codec(bluefog_core::Codec);

pub fn exception(error: CodecError) -> PyErr {
    PyValueError::new_err(error.to_string())
}

fn on_gpu(
    values: &Bound<'_, View>,
    operation: Result<bluefog_core::Operation, CodecError>,
) -> PyResult<Option<Operation>> {
    let operation = following(values.py(), operation.map_err(exception)?, &values.get().device)?;
    Ok(Some(operation.into()))
}

#[pymethods]
impl Codec {
    #[staticmethod]
    fn bfloat16() -> Self {
        Self(bluefog_core::Codec::BFloat16)
    }

    #[staticmethod]
    fn float16() -> Self {
        Self(bluefog_core::Codec::Float16)
    }

    #[staticmethod]
    fn quantized(levels: u8) -> Self {
        Self(bluefog_core::Codec::Quantized { levels })
    }

    #[staticmethod]
    fn sign(block: u16) -> Self {
        Self(bluefog_core::Codec::Sign { block })
    }

    #[staticmethod]
    fn four_bits() -> Self {
        Self(bluefog_core::Codec::FourBits)
    }

    #[staticmethod]
    fn top_k(fraction: f64) -> Self {
        Self(bluefog_core::Codec::TopK { fraction })
    }

    fn message_len(&self, like: &Bound<'_, View>) -> PyResult<usize> {
        self.0.message_len(&View::tensor(like)?).map_err(exception)
    }

    fn encode(
        &self,
        values: &Bound<'_, View>,
        message: &Bound<'_, View>,
        seed: u64,
    ) -> PyResult<Option<Operation>> {
        let (numbers, mut message) = (View::tensor(values)?, View::tensor(message)?);
        if numbers.device().is_some() {
            return on_gpu(values, ops::encode_on_gpu(self.0, numbers, message, seed));
        }
        values.py().detach(|| self.0.encode(&numbers, &mut message, seed)).map_err(exception)?;
        Ok(None)
    }

    /// Adds `weight * (message - base)` to `target` for each term.
    fn add(
        &self,
        target: &Bound<'_, View>,
        terms: Vec<(Bound<'_, View>, f64)>,
        base: Option<&Bound<'_, View>>,
    ) -> PyResult<Option<Operation>> {
        let terms = View::weighted(&terms)?;
        let (mut sum, base) = (View::tensor(target)?, base.map(View::tensor).transpose()?);
        if sum.device().is_some() {
            return on_gpu(target, ops::add_on_gpu(self.0, sum, terms, base));
        }
        target.py().detach(|| self.0.add(&mut sum, &terms, base.as_ref())).map_err(exception)?;
        Ok(None)
    }
}
