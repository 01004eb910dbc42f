//! The weighted sum on a GPU: the kernels of `mix.cu`, and the plans that they follow.

use bluefog_tensor::{DType, Region, factored};

use crate::driver::{Current, Function, Module, Result};

const PTX: &str = include_str!("mix.ptx");
const NAMES: &str = "mix_f16 mix_bf16 mix_f32 mix_f64 mix_u8 mix_u16 mix_u32 mix_u64";
/// These two are as in `mix.cu`.
const THREADS: u32 = 256;
const TILE: usize = 16384;

/// All are loaded at once, since loading may wait for a NCCL kernel that waits for a peer.
pub(crate) struct Kernels {
    functions: Vec<Function>,
    _module: Module,
}

impl Kernels {
    pub fn load(current: &Current) -> Result<Self> {
        let module = current.load(PTX)?;
        let functions = NAMES.split(' ').map(|name| current.function(&module, name));
        Ok(Self { functions: functions.collect::<Result<_>>()?, _module: module })
    }

    pub fn get(&self, dtype: DType) -> Function {
        use DType::*;
        self.functions[match dtype {
            Float16 => 0,
            BFloat16 => 1,
            Float32 | Complex64 => 2,
            Float64 | Complex128 => 3,
            Int8 | UInt8 => 4,
            Int16 | UInt16 => 5,
            Int32 | UInt32 => 6,
            Int64 | UInt64 => 7,
            Bool | Opaque { .. } => unreachable!("operations reject sums of {dtype}"),
        }]
    }
}

/// One launch, however many terms there are and however their bytes are scattered.
pub(crate) struct Plan {
    pub(crate) dtype: DType,
    /// The `Plan` of `mix.cu`, with its weights and runs.
    pub(crate) words: Vec<u64>,
    tiles: usize,
    _operands: Vec<Region>,
}

impl Plan {
    /// Written over the first word, this makes the output a copy of the own term.
    pub(crate) const VOID: [u8; 8] = 1u64.to_ne_bytes();

    /// As [`bluefog_tensor::mix()`]. `own` is the index of this rank's term.
    pub fn new(dtype: DType, terms: Vec<(Region, f64)>, own: usize, output: Region) -> Self {
        let (scale, weights) = factored(terms.iter().map(|term| term.1));
        let mut words = vec![0, own as u64, terms.len() as u64, 0, scale.to_bits()];
        words.extend(weights.map(f64::to_bits));
        let total = output.len();
        let operands: Vec<_> = [output].into_iter().chain(terms.into_iter().map(|t| t.0)).collect();
        let (mut offset, mut tiles) = (0, 0);
        while offset < total {
            let runs = operands.iter().map(|operand| operand.run_at(offset));
            let len = runs.clone().fold(usize::MAX, |len, run| len.min(run.1));
            words.extend([tiles as u64, len as u64]);
            words.extend(runs.map(|run| run.0 as u64));
            words[3] += 1;
            tiles += len.div_ceil(TILE);
            offset += len;
        }
        Self { dtype, words, tiles, _operands: operands }
    }

    /// The blocks, and the threads of each; `None` if there is nothing to sum.
    pub(crate) fn grid(&self) -> Option<[u32; 2]> {
        (self.tiles > 0).then_some([self.tiles as u32, THREADS])
    }
}
