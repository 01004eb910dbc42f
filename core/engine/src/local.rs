//! What an operation does within its rank, wherever its bytes are. On the host none of it waits.

use bluefog_tensor::{Alias, DType, Operand, Region, Stores, Terms, mix};

use crate::{Call, Fault};

impl Call {
    /// Host memory with arbitrary contents.
    pub(crate) fn allocate(&self, len: usize) -> Result<Region, Fault> {
        let region = self.context().pool.allocate(len);
        region.map_err(|error| self.reject(format!("cannot allocate {len} bytes: {error}")))
    }

    /// Memory with arbitrary contents, in the same place as `model`.
    pub(crate) async fn allocate_like(&self, model: &Region, len: usize) -> Result<Region, Fault> {
        match model.device() {
            Some(device) => self.device(device)?.allocate(device, len, false).await,
            None => self.allocate(len),
        }
    }

    /// The region itself if it is on the host, and otherwise room there to [`copy`](Self::copy) it
    /// to or from.
    pub(crate) async fn host_side(&self, region: &Region) -> Result<Region, Fault> {
        match region.device() {
            Some(device) => self.device(device)?.allocate(device, region.len(), true).await,
            None => Ok(region.share()),
        }
    }

    /// The region itself if it is on the host, and otherwise a copy there.
    pub(crate) async fn fetch(&self, region: &Region) -> Result<Region, Fault> {
        let host = self.host_side(region).await?;
        self.copy(&host, region).await.map(|()| host)
    }

    /// `source` is the same bytes as `target`, or does not overlap it.
    pub(crate) async fn copy(&self, target: &Region, source: &Region) -> Result<(), Fault> {
        match target.device().or(source.device()) {
            None => target.copy_from(source),
            Some(_) if target.is_empty() || target.aliases(source) => {}
            Some(device) => {
                self.device(device)?.copy(device, target.share(), source.share()).await?
            }
        }
        Ok(())
    }

    /// Overwrites `output` with the weighted sum of terms that are in the same place.
    pub(crate) async fn mix(
        &self,
        dtype: DType,
        terms: impl Iterator<Item = (Region, f64)>,
        output: &Region,
    ) -> Result<(), Fault> {
        let Some(device) = output.device() else {
            let terms: Terms = terms.map(|(x, weight)| (Operand::Region(x), weight)).collect();
            mix(dtype, &terms, output, Stores::Cached);
            return Ok(());
        };
        let terms = terms.collect();
        self.device(device)?.mix(device, dtype, terms, output.share()).await
    }
}
