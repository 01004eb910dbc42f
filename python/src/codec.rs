//! Compression. The work is done without the GIL.

use bluefog_core::CodecError;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::memory::View;

/// A way to write a tensor in fewer bytes.
#[pyclass(frozen, module = "bluefog._native")]
pub struct Codec(bluefog_core::Codec);

fn exception(error: CodecError) -> PyErr {
    PyValueError::new_err(error.to_string())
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
    fn sign() -> Self {
        Self(bluefog_core::Codec::Sign)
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
    ) -> PyResult<()> {
        let (py, values, mut message) =
            (values.py(), View::tensor(values)?, View::tensor(message)?);
        py.detach(|| self.0.encode(&values, &mut message, seed)).map_err(exception)
    }

    /// Adds `weight * (message - base)` to `target` for each term.
    fn add(
        &self,
        target: &Bound<'_, View>,
        terms: Vec<(Bound<'_, View>, f64)>,
        base: Option<&Bound<'_, View>>,
    ) -> PyResult<()> {
        let terms = terms.iter().map(|(message, weight)| Ok((View::tensor(message)?, *weight)));
        let terms: Vec<_> = terms.collect::<PyResult<_>>()?;
        let (mut sum, base) = (View::tensor(target)?, base.map(View::tensor).transpose()?);
        target.py().detach(|| self.0.add(&mut sum, &terms, base.as_ref())).map_err(exception)
    }
}
